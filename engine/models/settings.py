"""A model's config.json."""

import math
from pathlib import Path
from typing import Any

from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from engine.checks import Checks
from engine.errors import ConfigError, ModelError
from engine.models.files import MEND, read_json
from engine.models.registry import ARCHITECTURES

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
)
_NOT_NEGATIVE = (
    "head_dim",
    "intermediate_size",
    "ffn_dim",
    "n_inner",
    "sliding_window",
    "rms_norm_eps",
    "layer_norm_epsilon",
)
_ROPE_NUMBERS = ("rope_theta", "factor", "original_max_position_embeddings")


def read_config(folder: Path) -> Any:
    """The text model's transformers config, which has older spellings and defaults resolved. No remote code runs."""
    path = folder / "config.json"
    raw = read_json(path)
    kind = raw.get("model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise ModelError(f"{path} has the model_type {kind!r}. The supported types are {', '.join(ARCHITECTURES)}.")
    if raw.get("quantization_config"):
        raise ModelError(
            f"{folder} is a quantised checkpoint. Only float32, float16 and bfloat16 weights are supported."
        )
    if kind not in CONFIG_MAPPING:
        raise ModelError(f"The installed transformers is too old to read a {kind} config. Upgrade it.")
    try:
        whole = CONFIG_MAPPING[kind].from_dict(raw)
    except Exception as error:  # transformers has no common base for its validation errors.
        reason = " ".join(str(error).split()).rstrip(".")
        raise ModelError(f"{path} is not a valid {kind} config: {reason}. {MEND}") from None
    config = whole.get_text_config()
    generates = not whole.architectures or any(str(name).endswith(_GENERATORS) for name in whole.architectures)
    if not generates or getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise ModelError(f"{path} describes {whole.architectures}, and only causal language models are supported.")
    _check_numbers(config, path)
    config.dtype = config.dtype or whole.dtype
    return config


def _check_numbers(config: Any, path: Path) -> None:
    """transformers checks few ranges. Out of range, these end in a kernel's exception or in NaN."""
    check = Checks(lambda message, _: ModelError(f"In {path}, {message} {MEND}"))
    for name in _SIZES:
        check.integer(name, vars(config).get(config.attribute_map.get(name, name), 1), 1)
    for name in _NOT_NEGATIVE:
        check.number(name, vars(config).get(name) or 0, 0, math.inf)
    rope = vars(config).get("rope_parameters") or {}
    for parameters in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
        for name in _ROPE_NUMBERS:
            if parameters.get(name) is not None:
                check.number(name, parameters[name], 0, math.inf, above=True)


def context_length(config: Any, wanted: int | None) -> int:
    """The longest sequence to serve: what was asked for, or else all that the model can take."""
    longest: int = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "yarn") and rope.get("factor"):
        longest = max(longest, int(rope.get("original_max_position_embeddings", longest) * rope["factor"]))
    if wanted is not None and wanted > longest:
        raise ConfigError(f"max_model_len is {wanted}, but the model takes at most {longest} tokens. Use at most that.")
    return wanted or longest
