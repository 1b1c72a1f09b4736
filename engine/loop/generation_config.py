"""What a model's makers say about sampling from it."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from engine.errors import ModelError, RequestError
from engine.models.files import MEND, read_json
from engine.sampling_params import SamplingParams

_FIELDS = {name: name for name in ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")}
_FIELDS |= {"max_new_tokens": "max_tokens"}


@dataclass(frozen=True)
class GenerationConfig:
    defaults: dict[str, Any]
    """Arguments of SamplingParams."""
    end_tokens: frozenset[int]


def read_generation_config(folder: Path, config: Any, tokenizer_end: int | None) -> GenerationConfig:
    """Any end token of generation_config.json, config.json or the tokenizer ends a completion."""
    path = folder / "generation_config.json"
    raw = read_json(path) if path.exists() else {}
    defaults = {field: raw[name] for name, field in _FIELDS.items() if raw.get(name) is not None}
    if raw.get("do_sample") is False:
        defaults["temperature"] = 0
    ends: list[Any] = []
    for value in (raw.get("eos_token_id"), config.eos_token_id, tokenizer_end):
        ends += [] if value is None else value if isinstance(value, list) else [value]
    try:
        SamplingParams(**defaults)
    except RequestError as error:
        raise ModelError(f"In {path}, {error} {MEND}") from None
    if not all(isinstance(token, int) for token in ends):
        raise ModelError(f"In {path}, eos_token_id must be a token id or a list of them. {MEND}")
    return GenerationConfig(defaults, frozenset(token for token in ends if 0 <= token < config.vocab_size))
