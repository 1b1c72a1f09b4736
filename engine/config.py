"""The options of one engine."""

import math
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

from engine.common.checks import Checks
from engine.common.vllm_options import ENGINE_OPTIONS, without_settled
from engine.errors import ConfigError, option

BLOCK_SIZE = 16
MAX_RANKS = 64
MAX_LORAS = 1024
MAX_LORA_RANK = 512
DEVICES = ("auto", "cpu", "cuda")
DTYPES = ("auto", "float32", "float16", "bfloat16")
KV_CACHE_DTYPES = ("auto", "fp8")
LOAD_FORMATS = ("auto", "dummy")
MODEL_IMPLS = ("auto", "transformers")
QUANTIZATIONS = ("fp8", "int8", "int4")
ATTENTION_BACKENDS = ("native", "flash-attn", "xformers")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}

check = Checks(lambda message, _: ConfigError(message), lambda name: option(name) if _is_compound(name) else name)


@dataclass
class EngineConfig:
    """docs/python-api.md describes each option. None leaves the choice to the model and the device."""

    model: str
    tensor_parallel_size: int = 1
    dtype: str = "auto"
    device: str = "auto"
    revision: str | None = None
    load_format: str = "auto"
    skip_tokenizer_init: bool = False
    seed: int | None = None
    max_model_len: int | None = None
    max_num_seqs: int = 256
    max_num_batched_tokens: int | None = None
    gpu_memory_utilization: float | None = None
    num_kv_blocks: int | None = None
    enable_prefix_caching: bool = True
    trim_prefill: bool = True
    enforce_eager: bool = False
    attention_backend: str = "native"
    step_timeout: float | None = None
    tokenizer: str | None = None
    download_dir: str | None = None
    hf_token: str | bool | None = field(default=None, repr=False)
    hf_overrides: Mapping[str, Any] | None = None
    generation_config: str = "auto"
    quantization: str | None = None
    enable_lora: bool = False
    max_loras: int = 1
    max_lora_rank: int = 16
    max_cpu_loras: int | None = None
    swa_bounded_replay: bool = False
    model_impl: str = "auto"
    kv_cache_dtype: str = "auto"

    def __post_init__(self) -> None:
        if not isinstance(self.model, str | os.PathLike) or not self.model:
            check.refuse("model", "a hub id or a folder", self.model)
        self.model = os.fspath(self.model)
        self._check_sources()
        self._check_adapters()
        if not isinstance(self.quantization, str | None):
            check.refuse("quantization", "the name of a scheme", self.quantization)
        dtype = str(self.dtype).removeprefix("torch.")
        self.dtype = check.choice("dtype", _DTYPE_ALIASES.get(dtype, dtype), DTYPES)
        self.device = check.choice("device", str(self.device), DEVICES)
        check.choice("model_impl", self.model_impl, MODEL_IMPLS)
        check.choice("load_format", self.load_format, LOAD_FORMATS)
        check.choice("attention_backend", self.attention_backend, ATTENTION_BACKENDS)
        kv_dtype = "fp8" if self.kv_cache_dtype == "fp8_e4m3" else self.kv_cache_dtype
        self.kv_cache_dtype = check.choice("kv_cache_dtype", kv_dtype, KV_CACHE_DTYPES)
        if kv_dtype == "fp8" and self.attention_backend != "native":
            raise ConfigError(f"{option('kv_cache_dtype', 'fp8')} needs {option('attention_backend', 'native')}.")
        self.tensor_parallel_size = check.integer("tensor_parallel_size", self.tensor_parallel_size, 1, MAX_RANKS)
        self.max_num_seqs = check.integer("max_num_seqs", self.max_num_seqs, 1)
        for name in ("max_model_len", "max_num_batched_tokens", "num_kv_blocks"):
            if getattr(self, name) is not None:
                setattr(self, name, check.integer(name, getattr(self, name), 1, 2**31 // BLOCK_SIZE - 1))
        for name in ("skip_tokenizer_init", "enable_prefix_caching", "trim_prefill", "enforce_eager"):
            check.flag(name, getattr(self, name))
        if check.flag("swa_bounded_replay", self.swa_bounded_replay) and not self.trim_prefill:
            raise ConfigError(
                f"{option('swa_bounded_replay')} is a form of the trim, so leave {option('trim_prefill')} on."
            )
        if self.seed is not None:
            self.seed = check.integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.step_timeout is not None:
            self.step_timeout = check.number("step_timeout", self.step_timeout, 0, math.inf, above=True)
        if self.gpu_memory_utilization is not None:
            check.number("gpu_memory_utilization", self.gpu_memory_utilization, 0, 1, above=True)
            if self.num_kv_blocks is not None:
                both = f"{option('gpu_memory_utilization')} and {option('num_kv_blocks')}"
                raise ConfigError(f"{both} both size the KV cache. Give only one.")

    def refuse_idle_lora_options(self) -> None:
        """Only once the model's files are there is it known whether it is an adapter, which needs no enable_lora."""
        for name in ("max_loras", "max_lora_rank", "max_cpu_loras"):
            if not self.enable_lora and getattr(self, name) != getattr(EngineConfig, name):
                raise ConfigError(f"{option(name)} has no use without {option('enable_lora')}. Give both, or neither.")

    def _check_adapters(self) -> None:
        self.enable_lora = self.enable_lora is not None and check.flag("enable_lora", self.enable_lora)
        self.max_loras = check.integer("max_loras", self.max_loras, 1, MAX_LORAS)
        self.max_lora_rank = check.integer("max_lora_rank", self.max_lora_rank, 1, MAX_LORA_RANK)
        if self.max_cpu_loras is not None:
            self.max_cpu_loras = check.integer("max_cpu_loras", self.max_cpu_loras, 1, 2**20)

    def _check_sources(self) -> None:
        for name in ("tokenizer", "download_dir", "generation_config"):
            if (value := getattr(self, name)) is not None or name == "generation_config":
                if not isinstance(value, str | os.PathLike) or not value:
                    check.refuse(name, "a name or a folder", value)
                setattr(self, name, os.fspath(value))
        if self.tokenizer and self.skip_tokenizer_init:
            raise ConfigError("skip_tokenizer_init leaves no use for a tokenizer. Give only one of the two.")
        folder = Path(self.generation_config)
        if self.generation_config not in ("auto", "vllm") and not os.path.lexists(folder / "generation_config.json"):
            check.refuse("generation_config", "auto, vllm or a folder with a generation_config.json", str(folder))
        if not isinstance(self.hf_token, str | bool | None):
            raise ConfigError("hf_token must be a string, or True for the one that `hf auth login` stored.")
        if not isinstance(self.hf_overrides, Mapping | None):
            check.refuse("hf_overrides", "a dictionary of settings for config.json", self.hf_overrides)


def _is_compound(name: str) -> bool:
    """A name such as "dtype" reads well as a word, also on a command line."""
    return "_" in name and hasattr(EngineConfig, name)


def own_options(owner: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of EngineConfig among a caller's options. Any other is one of vLLM's that changes nothing here."""
    options = without_settled(given, ENGINE_OPTIONS)
    check.names(owner, options, [each.name for each in fields(EngineConfig)])
    return options
