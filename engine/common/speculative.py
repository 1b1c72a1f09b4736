"""`speculative_config`, as vLLM spells it."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from engine.common.checks import Checks
from engine.errors import ConfigError, option

MAX_DRAFTS = 64
MAX_LOOKUP = 64
_OPTIONS = {
    "ngram": ("prompt_lookup_min", "prompt_lookup_max"),
    "draft_model": ("revision", "quantization", "draft_tensor_parallel_size"),
}
_NGRAM_AS_A_MODEL = ("ngram", "[ngram]")

check = Checks(lambda message, _: ConfigError(message), lambda name: f"In {option('speculative_config')}, {name}")


class Speculative(NamedTuple):
    num_speculative_tokens: int
    model: str | None = None
    """None takes the drafts from repeats."""
    revision: str | None = None
    quantization: str | None = None
    prompt_lookup_min: int = 1
    prompt_lookup_max: int = 16


def read_speculative(config: Mapping[str, Any], ranks: int) -> Speculative:
    given = {name: value for name, value in config.items() if value is not None}
    if (model := given.pop("model", None)) in _NGRAM_AS_A_MODEL:
        given, model = {"method": "ngram", **given}, None
    method = check.choice("method", given.pop("method", "draft_model" if model else None), _OPTIONS)
    check.names(f"With the method {method}, {option('speculative_config')}", given, _known(method))
    count = check.integer("num_speculative_tokens", given.get("num_speculative_tokens"), 1, MAX_DRAFTS)
    if method == "ngram":
        if model is not None:
            check.refuse("model", "left out with the method ngram", model)
        return _repeats(given, Speculative(count))
    if not isinstance(model, str | os.PathLike) or not model:
        check.refuse("model", "a hub id or a folder", model)
    if (size := given.get("draft_tensor_parallel_size", ranks)) != ranks:
        check.refuse("draft_tensor_parallel_size", f"left out, or {ranks} as for the model itself", size)
    for name in ("revision", "quantization"):
        if not isinstance(given.get(name, ""), str):
            check.refuse(name, "a string", given[name])
    return Speculative(count, os.fspath(model), given.get("revision"), given.get("quantization"))


def _known(method: str) -> list[str]:
    return ["method", *["model"] * (method != "ngram"), "num_speculative_tokens", *_OPTIONS[method]]


def _repeats(given: Mapping[str, Any], usual: Speculative) -> Speculative:
    least = check.integer("prompt_lookup_min", given.get("prompt_lookup_min", usual.prompt_lookup_min), 1, MAX_LOOKUP)
    most = given.get("prompt_lookup_max", max(least, usual.prompt_lookup_max))
    most = check.integer("prompt_lookup_max", most, least, MAX_LOOKUP)
    return usual._replace(prompt_lookup_min=least, prompt_lookup_max=most)
