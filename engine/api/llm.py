"""Offline generation."""

import os
import threading
import weakref
import zlib
from array import array
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, closing, nullcontext
from dataclasses import replace
from typing import Any, TypeVar, cast

from tqdm.auto import tqdm

from engine.common.inputs import LoRARequest
from engine.common.outputs import RequestOutput
from engine.common.sampling_params import SamplingParams, check
from engine.config import EngineConfig, own_options
from engine.errors import EngineError, GenerationError, RequestError
from engine.executor.torchrun import TorchrunExecutor
from engine.loop.core import Engine
from engine.loop.intake import Prompt
from engine.loop.request import Request
from engine.loop.turns import Turns
from engine.scheduling.scheduler import Counters
from engine.text.chat import Chat, Conversation, Messages
from engine.text.tools import Offer

Params = SamplingParams | Sequence[SamplingParams] | None
Adapters = LoRARequest | Sequence[LoRARequest | None] | None
Prompts = str | Mapping[str, Any] | Sequence[Prompt]
Given = TypeVar("Given")
Kind = TypeVar("Kind", bound="Loaded")


class Loaded:
    """What `LLM` and `AsyncLLM` share."""

    _close: "weakref.finalize[Any, Any]"

    def __init__(self, config: EngineConfig) -> None:
        self._engine = Engine.load(config)
        self.config, self.limits, self._model = self._engine.config, self._engine.limits, self._engine.model

    @classmethod
    def from_engine_args(cls: type[Kind], engine_args: EngineConfig) -> Kind:
        return cls(**vars(engine_args))

    def get_default_sampling_params(self) -> SamplingParams:
        """Those of the model's generation_config.json, which apply when a call gives none."""
        return SamplingParams(**self._model.generation.defaults)

    def get_tokenizer(self) -> Any:
        """The transformers tokenizer."""
        return self._model.need_tokenizer().wrapped

    def get_counters(self) -> Counters:
        """Prompt tokens, those that were cached, preemptions, and drafts tried and accepted, since the start."""
        return replace(self._engine.scheduler.counters)

    def close(self) -> None:
        """Fail any open calls, stop the ranks and give back their memory."""
        self._close()

    def _request(self, prompt: Any, params: SamplingParams | None, lora: LoRARequest | None, **how: Any) -> Request:
        params = self.get_default_sampling_params() if params is None else params
        request = self._engine.intake.prepare(prompt, params, adapter=self._model.adapters.get(lora), **how)
        self._model.generation.warn_if_replaced(params)
        return request


class LLM(Loaded):
    """A loaded model. The options are the fields of `engine.config.EngineConfig`. Calls from threads share a batch."""

    def __init__(self, model: str | os.PathLike[str], **options: Any) -> None:
        super().__init__(EngineConfig(cast(str, model), **own_options("LLM", options)))
        self._turns = Turns(self._engine)
        # Under torchrun every rank must plan the same steps, which the timing of threads would upset.
        in_step = isinstance(self._engine.executor, TorchrunExecutor)
        self._alone: AbstractContextManager[object] = threading.RLock() if in_step else nullcontext()
        self._close = weakref.finalize(self, self._engine.close)

    def generate(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> list[RequestOutput]:
        """Complete each prompt, and return the results in the same order.

        Every request is checked before any runs; a bad one raises RequestError, which says which it is. If any
        fails while it runs, the others finish, and GenerationError is raised with all the results.
        """
        return self._run(self._completions(prompts, sampling_params, lora_request, tokenization_kwargs), use_tqdm)

    def stream(
        self,
        prompts: Prompts,
        sampling_params: Params = None,
        *,
        lora_request: Adapters = None,
        tokenization_kwargs: Mapping[str, Any] | None = None,
    ) -> Generator[RequestOutput, None, None]:
        """Like `generate`, but yield each result as it finishes. Its `index` is its prompt's place.

        After Ctrl-C, what had finished is still yielded. Closing the generator aborts the rest.
        """
        return self._results(self._completions(prompts, sampling_params, lora_request, tokenization_kwargs))

    def chat(
        self,
        messages: Messages | Sequence[Messages],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        lora_request: Adapters = None,
        chat_template: str | None = None,
        add_generation_prompt: bool = True,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: str | Mapping[str, Any] | None = None,
        parallel_tool_calls: bool = True,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of a list, through the model's chat template."""
        several = isinstance(messages, Sequence) and len(messages) > 0 and isinstance(messages[0], list | tuple)
        chat = Chat(self._model.need_tokenizer(), chat_template)
        offer = Offer.of(tools, tool_choice, parallel=parallel_tool_calls)
        rest = offer, chat_template_kwargs, add_generation_prompt, continue_final_message
        conversations = [Conversation(cast(Messages, each), *rest) for each in (messages if several else [messages])]
        return self._run(self._prepare(conversations, sampling_params, lora_request, chat=chat), use_tqdm)

    def reset_prefix_cache(self) -> bool:
        """Later requests find nothing that was cached so far. Running ones go on, so it is always True."""
        self._engine.forgets_prefixes = True
        return True

    def __enter__(self) -> "LLM":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _require_open(self) -> None:
        if not self._close.alive:
            raise EngineError("This LLM is closed. Create a new one.")

    def _completions(
        self, prompts: Prompts, params: Params, adapters: Adapters, tokenization: Mapping[str, Any] | None
    ) -> list[Request]:
        options = dict(tokenization or {})
        check.names("tokenization_kwargs", options, ["add_special_tokens", "truncate_prompt_tokens"])
        check.flag("add_special_tokens", options.get("add_special_tokens", True))
        return self._prepare([prompts] if isinstance(prompts, str | Mapping) else prompts, params, adapters, **options)

    def _prepare(self, prompts: Sequence[Any], params: Params, adapters: Adapters, **how: Any) -> list[Request]:
        self._require_open()
        if not isinstance(prompts, Sequence):
            check.refuse("prompts", "a prompt or a list of prompts", prompts)
        each = _one_each(params, len(prompts), "SamplingParams")
        loras = _one_each(adapters, len(prompts), "LoRARequests")
        requests = []
        for index, (prompt, its_params, lora) in enumerate(zip(prompts, each, loras, strict=True)):
            try:
                requests.append(self._request(prompt, its_params, lora, **how))
                requests[-1].compile()
            except RequestError as error:
                raise error.about(f"Request {index}") if len(prompts) > 1 else error from None
        return requests

    def _run(self, requests: list[Request], use_tqdm: bool) -> list[RequestOutput]:
        with self._alone, closing(self._results(requests)) as results:
            progress = tqdm(results, total=len(requests), unit="prompt", disable=None if use_tqdm else True)
            return sorted(progress, key=lambda result: result.index)

    def _results(self, requests: list[Request]) -> Generator[RequestOutput, None, None]:
        self._require_open()
        if failure := self._engine.executor.failure:
            raise failure
        if not self._engine.executor.ranks_agree(2 * _checksum(requests) + self._engine.forgets_prefixes):
            raise RequestError(
                "Under torchrun, every rank must make the same calls with the same prompts and parameters."
            )
        results: dict[Request, RequestOutput] = {}

        def ended(among: Iterable[Request]) -> Generator[RequestOutput, None, None]:
            for request in among:
                if request not in results and (result := stream.result(request)).finished:
                    results[request] = result
                    yield result

        stream = self._engine.submit(requests)
        try:
            while stream.unfinished:
                self._require_open()
                with self._alone:
                    self._turns.work_until(stream.has_news)
                yield from ended(piece.request for piece in stream.take())
        except KeyboardInterrupt:
            stream.take()
            yield from ended(requests)
            raise
        finally:
            self._engine.cancel(stream)
        _raise_failures([results[request] for request in requests])


def _one_each(given: Given | Sequence[Given], prompts: int, kind: str) -> Sequence[Given]:
    if isinstance(given, str) or not isinstance(given, Sequence):
        return [given] * prompts
    if len(given) != prompts:
        raise RequestError(f"There are {prompts} prompts and {len(given)} {kind}. Give one, or one each.")
    return given


def _raise_failures(results: list[RequestOutput]) -> None:
    if failed := [result for result in results if result.error]:
        raise GenerationError(
            f"Request {failed[0].index}: {failed[0].error} {len(failed)} of {len(results)} requests failed."
            + (" This error's `results` holds the others' too." if len(failed) < len(results) else ""),
            results,
        )


def _checksum(requests: Sequence[Request]) -> int:
    parts = (array("i", each.prompt_token_ids).tobytes() + repr((each.params, each.salt)).encode() for each in requests)
    return zlib.crc32(b"".join(parts))
