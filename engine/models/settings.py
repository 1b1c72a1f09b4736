"""A model's config.json."""

import copy
import logging
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from engine.errors import ConfigError, ModelError
from engine.models.deepseek_config import CONFIGS
from engine.models.diagnosis import missing_config
from engine.models.files import MEND, check_flags, checks_of, read_json
from engine.models.quantisation import Quantisation, read_quantisation
from engine.models.registry import ARCHITECTURES

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_AUTO_GENERATORS = ("AutoModelForCausalLM", "AutoModelForImageTextToText")
_OVERFLOW_FLOAT16 = ("gemma2", "gemma3_text")
_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
    "query_pre_attn_scalar",
    "decoder_sparse_step",
    "num_experts_per_tok",
)
_NOT_NEGATIVE = (
    "head_dim",
    "intermediate_size",
    "ffn_dim",
    "n_inner",
    "sliding_window",
    "rms_norm_eps",
    "layer_norm_epsilon",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "num_kv_shared_layers",
)
_MULTIPLIERS = ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling")
# The sizes of a type's experts, which transformers lets be null.
_EXPERT_SIZES = {
    "gemma4_text": ("num_experts", "top_k_experts", "moe_intermediate_size"),
    "granitemoe": ("num_local_experts", "intermediate_size"),
    "mixtral": ("num_local_experts", "intermediate_size"),
    "qwen3_moe": ("moe_intermediate_size",),
}
_ROPE_NUMBERS = ("rope_theta", "factor", "original_max_position_embeddings")
_ROPE_SETTINGS = {"rope_parameters", "rope_scaling", "rope_theta"}
_LAYER_TYPES = ("full_attention", "sliding_attention")
_UNSUPPORTED = {
    "is_encoder_decoder": "an encoder and a decoder, and only causal language models are supported",
    "transformers_weights": "weights under another name. Give them the usual one, and remove the setting",
    "configuration_files": "other configs to use in its place. Copy the right one over it",
}
# transformers' layers do not read these in a model of that type, though its cache or its other models do.
_WINDOWS = ("attention_chunk_size", "sliding_window")
_NOT_APPLIED = {
    "gemma3": ("attn_logit_softcapping", "final_logit_softcapping"),
    "gemma3_text": ("attn_logit_softcapping",),
    "gpt2": (*_WINDOWS, "rope_parameters"),
    "granitemoe": _WINDOWS,
    "llama": _WINDOWS,
    "mistral": ("attention_chunk_size",),
    "mixtral": ("attention_chunk_size",),
    "opt": (*_WINDOWS, "rope_parameters"),
}
# Where older GPTQ and AWQ checkpoints keep what is now config.json's quantization_config.
_QUANTISATION_FILES = ("quantize_config.json", "quant_config.json")

check = checks_of("config.json")
logger = logging.getLogger(__name__)


def read_whole_config(folder: Path, repository: str | None = None, overrides: Mapping[str, Any] | None = None) -> Any:
    """transformers' config, which has older spellings and defaults resolved. No remote code runs."""
    if not os.path.lexists(folder / "config.json"):
        raise missing_config(folder)
    raw = read_json(folder / "config.json")
    raw = _overridden(raw | _older_quantisation(folder, raw), overrides or {})
    kind = raw.get("model_type")
    if not isinstance(kind, str) or kind not in ARCHITECTURES:
        raise ModelError(
            f"config.json has the model_type {kind!r}. The supported types are {', '.join(ARCHITECTURES)}."
        )
    if kind == "mistral" and "layer_types" in raw:  # As transformers' AutoConfig reads it.
        kind = raw["model_type"] = "ministral"
    if kind not in CONFIGS and kind not in CONFIG_MAPPING:
        raise ModelError(f"The installed transformers is too old to read a {kind} config. Upgrade it.")
    try:
        return (CONFIGS.get(kind) or CONFIG_MAPPING[kind]).from_dict(raw, name_or_path=repository or str(folder))
    except Exception as error:  # transformers has no common base for its validation errors.
        reason = " ".join(str(error).split()).rstrip(".")
        raise ModelError(f"config.json is not a valid {kind} config: {reason}. {MEND}") from None


def _older_quantisation(folder: Path, raw: dict[str, Any]) -> dict[str, Any]:
    if raw.get("quantization_config"):
        return {}
    if raw.get("compression_config"):
        return {"quantization_config": raw["compression_config"]}
    for name in _QUANTISATION_FILES:
        if os.path.lexists(folder / name):
            older = read_json(folder / name)
            return {"quantization_config": {"quant_method": "awq" if "w_bit" in older else "gptq"} | older}
    if os.path.lexists(folder / "hf_quant_config.json"):
        return {"quantization_config": {"quant_method": "modelopt"}}
    return {}


def _overridden(raw: dict[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A nested config is updated, and any other value replaced."""
    if overrides.keys() & _ROPE_SETTINGS:
        # transformers 5 has one setting where 4 has two. Beside each other, one spelling would hide the other.
        if "rope_theta" in (rope := raw.get("rope_parameters") or {}):
            rest = {name: value for name, value in rope.items() if name != "rope_theta"}
            raw = raw | {"rope_parameters": None, "rope_theta": rope["rope_theta"], "rope_scaling": rest}
        raw = raw | {"rope_scaling": None} if "rope_parameters" in overrides else raw
    merged = copy.deepcopy(raw | dict(overrides))
    for name, value in overrides.items():
        if name.endswith("_config") and isinstance(value, Mapping) and isinstance(raw.get(name), dict):
            merged[name] = _overridden(raw[name], value)
    return merged


def _check_overrides(folder: Path, overrides: Mapping[str, Any]) -> None:
    """transformers keeps any name, so a misspelt one would change nothing."""
    plain = read_whole_config(
        folder, overrides={"model_type": overrides["model_type"]} if "model_type" in overrides else None
    )
    for config, settings in (queue := [(plain, overrides)]):
        for name, value in settings.items():
            if not hasattr(config, name) and name not in _ROPE_SETTINGS:
                raise ConfigError(
                    f"hf_overrides sets {name}, which a {config.model_type} config lacks. "
                    "Check its spelling and nesting."
                )
            if isinstance(value, Mapping) and hasattr(inner := getattr(config, name, None), "model_type"):
                queue.append((inner, value))


def read_config(folder: Path, *, warn: bool = False, overrides: Mapping[str, Any] | None = None) -> Any:
    """The text model's config. Every rank reads it too, so only one caller asks to `warn` of what is not applied."""
    if overrides:
        _check_overrides(folder, overrides)
    whole = read_whole_config(folder, overrides=overrides)
    config = whole.get_text_config()
    if whole.architectures and not any(str(name).endswith(_GENERATORS) for name in whole.architectures):
        raise ModelError(f"config.json describes {whole.architectures}, and only causal language models are supported.")
    for settings in (vars(whole), vars(config)):
        check_flags(settings, check)
        _check_features(settings)
    for each in (whole, config):
        _check_auto_map(each)
    _check_layers(config)
    _check_numbers(config)
    config.dtype, config.name_or_path = config.dtype or whole.dtype, whole.name_or_path
    config.tie_word_embeddings = getattr(whole, "tie_word_embeddings", config.tie_word_embeddings)
    config.quantization_config = vars(whole).get("quantization_config") or vars(config).get("quantization_config")
    if (quantisation := read_quantisation(config)) and warn:
        _warn_of_unapplied(quantisation)
    for name in _NOT_APPLIED.get(whole.model_type, ()):
        if warn and getattr(config, name, None):
            logger.warning("config.json sets %s, which is not applied: %s models have none.", name, whole.model_type)
        setattr(config, name, None)
    return config


def _warn_of_unapplied(quantisation: Quantisation) -> None:
    if quantisation.unknown:
        logger.warning(
            "quantization_config sets %s, which is unknown and not applied.", ", ".join(quantisation.unknown)
        )
    if any(scheme.activations == "static" for scheme in quantisation.schemes):
        logger.warning(
            "The static activation scales are not applied: activations stay wide or get a scale for each token."
        )


def _check_features(settings: dict[str, Any]) -> None:
    for name, meaning in _UNSUPPORTED.items():
        if settings.get(name):
            raise ModelError(f"config.json's {name} describes {meaning}.")
    for name, causal in (("use_bidirectional_attention", [None, False, "vision"]), ("is_causal", [True])):
        if name in settings and settings[name] not in causal:
            raise ModelError(
                f"config.json sets {name} to {settings[name]!r}, and only causal language models are supported."
            )


def _check_auto_map(config: Any) -> None:
    """A checkpoint often ships a copy of the code that transformers has too. Other code may compute anything."""
    if not isinstance(classes := vars(config).get("auto_map") or {}, dict):
        check.refuse("auto_map", "an object", classes)
    stems = type(config).__name__.removesuffix("Config").removesuffix("Text"), config.model_type.replace("_", "")
    built_in = re.compile(rf"(.*\.)?({'|'.join(stems)})(Text)?(Config|Model|{'|'.join(_GENERATORS)})", re.IGNORECASE)
    generators = [name for name in _AUTO_GENERATORS if name in classes] or ["AutoModel"]
    for name in filter(None, map(classes.get, ["AutoConfig", *generators])):
        if not built_in.fullmatch(str(name)):
            raise ModelError(
                f"config.json's auto_map names {name}, and a checkpoint's own code is never run. If that computes "
                f'what a plain {config.model_type} does, give hf_overrides={{"auto_map": None}}.'
            )


def _check_layers(config: Any) -> None:
    for kind in getattr(config, "layer_types", None) or ():
        check.choice("each of layer_types", kind, _LAYER_TYPES)
        if config.model_type.startswith(("gemma3", "gemma4")) and not config.rope_parameters.get(kind):
            raise ModelError(f"config.json's rope_parameters has no entry for the {kind} layers. {MEND}")
    may_vary = {"head_dim", "num_key_value_heads"} if config.model_type.startswith("gemma4") else set()
    if varying := sorted((getattr(config, "per_layer_attributes", None) or set()) - may_vary):
        raise ModelError(f"config.json's per_layer_config varies {', '.join(varying)}, which is not supported.")


def _check_numbers(config: Any) -> None:
    """transformers checks few ranges. Out of range, these end in a kernel's exception or in NaN."""
    for name in _SIZES:
        check.integer(name, vars(config).get(config.attribute_map.get(name, name), 1), 1)
    for name in _NOT_NEGATIVE:
        check.number(name, vars(config).get(name) or 0, 0, math.inf)
    for name in _MULTIPLIERS:
        check.number(name, vars(config).get(name, 1), 0, math.inf, above=True)
    for name in _EXPERT_SIZES.get(config.model_type, ()) if getattr(config, "enable_moe_block", True) else ():
        check.integer(name, getattr(config, name), 1)
    rope = vars(config).get("rope_parameters") or {}
    for parameters in [each for each in rope.values() if isinstance(each, dict)] or [rope]:
        for name in _ROPE_NUMBERS:
            if parameters.get(name) is not None:
                check.number(name, parameters[name], 0, math.inf, above=True)


def choose_dtype(config: Any, wanted: str, device: str) -> torch.dtype:
    overflows = config.model_type in _OVERFLOW_FLOAT16
    if wanted == "float16" and overflows:
        raise ConfigError(f"dtype cannot be float16, in which {config.model_type} models overflow. Use bfloat16.")
    if wanted != "auto":
        chosen: torch.dtype = getattr(torch, wanted)
        return chosen
    if device == "cpu":
        return torch.float32
    return torch.float16 if config.dtype == torch.float16 and not overflows else torch.bfloat16


def context_length(config: Any, wanted: int | None) -> int:
    """The longest sequence to serve: what was asked for, or else all that the model can take."""
    longest: int = config.max_position_embeddings
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") in ("linear", "yarn") and rope.get("factor"):
        longest = max(longest, int(rope.get("original_max_position_embeddings", longest) * rope["factor"]))
    if wanted is not None and wanted > longest:
        raise ConfigError(f"max_model_len is {wanted}, but the model takes at most {longest} tokens. Use at most that.")
    return wanted or longest
