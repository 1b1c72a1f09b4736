"""A model's config.json."""

from pathlib import Path
from typing import Any

from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from engine.errors import ConfigError, ModelError
from engine.models.files import read_json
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
        raise ModelError(f"{path} is not a valid {kind} config: {' '.join(str(error).split())}") from None
    config = whole.get_text_config()
    generates = not whole.architectures or any(name.endswith(_GENERATORS) for name in whole.architectures)
    if not generates or getattr(config, "use_bidirectional_attention", None) in (True, "all"):
        raise ModelError(f"{path} describes {whole.architectures}, and only causal language models are supported.")
    for name in _SIZES:
        if (size := vars(config).get(config.attribute_map.get(name, name), 1)) < 1:
            raise ModelError(f"{path} has {name} {size}, which must be positive.")
    config.dtype = config.dtype or whole.dtype
    return config


def context_length(config: Any, wanted: int | None) -> int:
    """The longest sequence to serve: what was asked for, or else all that the model can take."""
    longest: int = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "yarn") and rope.get("factor"):
        longest = max(longest, int(rope.get("original_max_position_embeddings", longest) * rope["factor"]))
    if wanted is not None and wanted > longest:
        raise ConfigError(f"max_model_len is {wanted}, but the model takes at most {longest} tokens. Use at most that.")
    return wanted or longest
