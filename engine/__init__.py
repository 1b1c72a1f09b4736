"""Pinion, an LLM inference engine."""

from contextlib import suppress
from importlib import import_module, metadata
from typing import TYPE_CHECKING, Any

from engine.common.imports import importing
from engine.common.inputs import LoRARequest, TextPrompt, TokensPrompt
from engine.common.outputs import CompletionOutput, Logprob, RequestOutput, ToolCall
from engine.common.sampling_params import RequestOutputKind, SamplingParams
from engine.common.structured_outputs import StructuredOutputsParams
from engine.errors import EngineError, GenerationError, RequestError

if TYPE_CHECKING:
    from engine.api.async_llm import AsyncLLM
    from engine.api.llm import LLM
    from engine.cli.flags import AsyncEngineArgs, EngineArgs

__all__ = [
    "LLM",
    "AsyncEngineArgs",
    "AsyncLLM",
    "CompletionOutput",
    "EngineArgs",
    "EngineError",
    "GenerationError",
    "LoRARequest",
    "Logprob",
    "RequestError",
    "RequestOutput",
    "RequestOutputKind",
    "SamplingParams",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
    "ToolCall",
]
_LATE = {"LLM": "api.llm", "AsyncLLM": "api.async_llm", "EngineArgs": "cli.flags", "AsyncEngineArgs": "cli.flags"}


def __getattr__(name: str) -> Any:
    # torch is imported on first use, so that `engine doctor` runs where torch is the problem.
    if name in _LATE:
        with importing():
            return getattr(import_module(f"engine.{_LATE[name]}"), name)
    if name == "__version__":
        with suppress(metadata.PackageNotFoundError):
            return metadata.version("pinion-engine")
        raise AttributeError("engine has no __version__, because it is not installed")
    raise AttributeError(f"module 'engine' has no attribute {name!r}")
