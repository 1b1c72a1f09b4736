"""What a batch's answers depend on beside their requests, as OpenAI's `system_fingerprint`: fp_MODEL_OPTIONS."""

import hashlib
import json
import re
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict
from pathlib import Path

from engine.checkpoints.files import weight_files
from engine.config import EngineConfig
from engine.loop.loading import LoadedModel
from engine.scheduling.adapters import Adapter
from engine.server.config import ReplyConfig

_SETTINGS = ("config.json", "*quant*_config.json")
_TOKENIZER = ("tokenizer*", "*tokens*.json", "vocab.json", "merges.txt", "tekken.json")
# They say where the files are, whose content counts instead, or how the work is laid out. Any other option counts.
_CHANGE_NO_ANSWER = {
    *("model", "revision", "tokenizer", "download_dir", "hf_token", "generation_config"),
    *("device", "tensor_parallel_size", "attention_backend", "enforce_eager", "trim_prefill", "step_timeout"),
    *("max_num_seqs", "max_num_batched_tokens", "gpu_memory_utilization", "num_kv_blocks", "enable_prefix_caching"),
    *("enable_lora", "max_loras", "max_lora_rank", "max_cpu_loras", "speculative_config"),
}


class Fingerprint:
    """It goes by content, so a model may be moved or copied, and one that is saved over its folder is another."""

    def __init__(self, model: LoadedModel, server: ReplyConfig) -> None:
        config, generation = model.config, model.generation
        files = [*_matching(model.folder, _SETTINGS), *_matching(model.tokenizer_folder, _TOKENIZER)]
        with ThreadPoolExecutor() as threads:
            weights = [] if config.load_format == "dummy" else weight_files(model.folder)
            self._files = list(threads.map(_file_digest, [*files, *weights]))
        self._own_adapter = model.own_adapter
        # What is left at its default is left out, so that a release with one more option resumes this one's results.
        options = {
            name: value
            for name, value in asdict(config).items()
            if name not in _CHANGE_NO_ANSWER and value != getattr(EngineConfig, name)
        }
        if config.device == "cpu":
            options.setdefault("dtype", "float32")
        assert model.tokenizer is not None
        options |= {
            "max_model_len": model.executor.limits.max_model_len,
            "chat_template": server.chat_template or model.tokenizer.wrapped.chat_template,
            "parsers": [server.tool_call_parser, server.reasoning_parser],
            "defaults": generation.defaults,
            "tokens": [sorted(each) for each in (generation.end_tokens, generation.banned, generation.banned_first)],
        }
        self._options = _digest(options)

    def of(self, adapter: Adapter | None) -> str:
        adapter = adapter or self._own_adapter
        return f"fp_{_digest([self._files, adapter and adapter.digest.hex()])}_{self._options}"


def difference(stored: str, ours: str) -> str:
    if stored.rpartition("_")[0] != ours.rpartition("_")[0]:
        return "another model, tokenizer or adapter"
    return "this model under other options, such as another dtype, seed, context length or chat template"


def _matching(folder: Path, patterns: tuple[str, ...]) -> list[Path]:
    return sorted({path for pattern in patterns for path in folder.glob(pattern) if path.is_file()})


def _file_digest(path: Path) -> str:
    # The hub's cache names a large file by its sha256.
    if (target := path.resolve()).parent.name == "blobs" and re.fullmatch(r"[0-9a-f]{64}", target.name):
        return target.name
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(2**22):
            digest.update(block)
    return digest.hexdigest()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]
