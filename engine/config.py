"""The options of one engine."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from engine.common.checks import SEEDS, Checks, setting
from engine.common.speculative import Speculative, read_speculative
from engine.common.vllm_options import ENGINE_OPTIONS, without_settled
from engine.errors import ConfigError, option

BLOCK_SIZE = 16
MAX_LORAS = 1024
MAX_LORA_RANK = 512
QUANTIZATIONS = ("fp8", "int8", "int4")
ATTENTION_BACKENDS = ("native", "flash-attn", "xformers")
_DTYPES = ("auto", "float32", "float16", "bfloat16")
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}
_LENGTHS = (1, 2**31 // BLOCK_SIZE - 1)

check = Checks(lambda message, _: ConfigError(message), lambda name: option(name) if _is_compound(name) else name)


@dataclass
class EngineConfig:
    """docs/python-api.md describes each option. None leaves the choice to the model and the device."""

    model: str
    tensor_parallel_size: int = setting(1, "ranks to split the model over", span=(1, 64), short="-tp")
    dtype: str = setting("auto", "auto is float32 on a CPU, 16 bits on a GPU", choices=_DTYPES, aliases=_DTYPE_ALIASES)
    device: str = setting("auto", "auto takes a GPU where there is one", choices=("auto", "cpu", "cuda"))
    revision: str | None = setting(None, "branch, tag or commit of a hub model")
    load_format: str = setting("auto", "dummy makes random weights", choices=("auto", "dummy"))
    skip_tokenizer_init: bool = False
    seed: int | None = setting(None, "makes sampling repeatable", span=SEEDS)
    max_model_len: int | None = setting(None, "longest sequence (default: the model's)", span=_LENGTHS, sized=True)
    max_num_seqs: int = setting(256, "sequences in one step", span=(1,))
    max_num_batched_tokens: int | None = setting(
        None, "tokens in one step (default: 192, on a GPU 8192)", span=_LENGTHS, sized=True
    )
    gpu_memory_utilization: float | None = setting(
        None, "share of the GPU (0.9), or of free RAM on a CPU (0.5)", span=(0, 1), above=True
    )
    num_kv_blocks: int | None = setting(None, "size the KV cache by hand", span=_LENGTHS)
    enable_prefix_caching: bool = setting(True, "reuse the KV of prompts that start alike")
    trim_prefill: bool = setting(True, "skip work on prompt rows that nothing reads")
    enforce_eager: bool = setting(False, "use no CUDA graphs, and on a CPU no replay of decode steps")
    attention_backend: str = setting("native", "whose kernels compute attention", choices=ATTENTION_BACKENDS)
    step_timeout: float | None = setting(
        None, "seconds for one step (default: 300; on a CPU at least 2 for each batched token)", span=(0,), above=True
    )
    tokenizer: str | None = setting(None, "take the tokenizer and chat template from here", metavar="MODEL")
    download_dir: str | None = setting(None, "the cache of hub models (default: the hub client's)", metavar="FOLDER")
    hf_token: str | bool | None = setting(None, "for gated models; $HF_TOKEN is safer", secret=True)
    hf_overrides: Mapping[str, Any] | None = setting(None, "settings that replace those of config.json")
    generation_config: str = setting("auto", "vllm drops the model's sampling defaults", metavar="auto|vllm|FOLDER")
    quantization: str | None = setting(None, "round weights as they load", metavar="|".join(QUANTIZATIONS), short="-q")
    enable_lora: bool = setting(False, "let requests name LoRA adapters")
    max_loras: int = setting(1, "adapters in one step", span=(1, MAX_LORAS))
    max_lora_rank: int = setting(16, "the highest rank of any adapter", span=(1, MAX_LORA_RANK))
    max_cpu_loras: int | None = setting(None, "idle adapters kept in memory (default: --max-loras)", span=(1, 2**20))
    swa_bounded_replay: bool = setting(False, "DeepSeek-V4.1: trim a prompt to one window, which is approximate")
    model_impl: str = setting("auto", "auto prefers the engine's own layers", choices=("auto", "transformers"))
    kv_cache_dtype: str = setting("auto", "fp8 doubles its room", choices=("auto", "fp8"), aliases={"fp8_e4m3": "fp8"})
    speculative_config: Mapping[str, Any] | None = setting(None, "try drafted tokens, from repeats or a smaller model")
    batch_invariant: bool | None = setting(None, "the same bits for a request in any batch (default: on a CPU)")

    def __post_init__(self) -> None:
        self.dtype, self.device = str(self.dtype).removeprefix("torch."), str(self.device)
        self.enable_lora = False if self.enable_lora is None else self.enable_lora
        self._check_sources()
        check.settings(self)
        if self.attention_backend != "native" and (self.batch_invariant or self.kv_cache_dtype == "fp8"):
            asked = option("batch_invariant") if self.batch_invariant else option("kv_cache_dtype", "fp8")
            cure = f"Use {option('attention_backend', 'native')}."
            raise ConfigError(f"The {self.attention_backend} backend cannot keep {asked}. {cure}")
        if self.swa_bounded_replay and not self.trim_prefill:
            raise ConfigError(
                f"{option('swa_bounded_replay')} is a form of the trim, so leave {option('trim_prefill')} on."
            )
        if self.gpu_memory_utilization and self.num_kv_blocks:
            both = f"{option('gpu_memory_utilization')} and {option('num_kv_blocks')}"
            raise ConfigError(f"{both} both size the KV cache. Give only one.")
        if self.speculative and self.max_num_batched_tokens == 1:
            raise ConfigError(f"{option('max_num_batched_tokens', 1)} leaves no row for a draft. Raise it.")

    @property
    def speculative(self) -> Speculative | None:
        given = self.speculative_config
        return None if given is None else read_speculative(given, self.tensor_parallel_size)

    def refuse_idle_lora_options(self) -> None:
        """Only once the model's files are there is it known whether it is an adapter, which needs no enable_lora."""
        for name in ("max_loras", "max_lora_rank", "max_cpu_loras"):
            if not self.enable_lora and getattr(self, name) != getattr(EngineConfig, name):
                raise ConfigError(f"{option(name)} has no use without {option('enable_lora')}. Give both, or neither.")

    def _check_sources(self) -> None:
        for name in ("model", "tokenizer", "download_dir", "generation_config"):
            if (value := getattr(self, name)) is not None or name in ("model", "generation_config"):
                if not isinstance(value, str | os.PathLike) or not value:
                    check.refuse(name, "a hub id or a folder" if name == "model" else "a name or a folder", value)
                setattr(self, name, os.fspath(value))
        if self.tokenizer and self.skip_tokenizer_init:
            raise ConfigError("skip_tokenizer_init leaves no use for a tokenizer. Give only one of the two.")
        folder = Path(self.generation_config)
        if self.generation_config not in ("auto", "vllm") and not os.path.lexists(folder / "generation_config.json"):
            check.refuse("generation_config", "auto, vllm or a folder with a generation_config.json", str(folder))
        if not isinstance(self.hf_token, str | bool | None):
            raise ConfigError("hf_token must be a string, or True for the one that `hf auth login` stored.")


def _is_compound(name: str) -> bool:
    """A name such as "dtype" reads well as a word, also on a command line."""
    return "_" in name and hasattr(EngineConfig, name)


def own_options(owner: str, given: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of EngineConfig among a caller's options. Any other is one of vLLM's that changes nothing here."""
    options = without_settled(given, ENGINE_OPTIONS)
    check.names(owner, options, [each.name for each in fields(EngineConfig)])
    return options
