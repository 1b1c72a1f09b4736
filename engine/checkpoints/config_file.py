"""A model's config.json, and what no architecture may have in it."""

import copy
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from engine.checkpoints.diagnosis import missing_config
from engine.checkpoints.files import check_flags, checks_of, read_json
from engine.errors import ConfigError, ModelError, option

_GENERATORS = ("ForCausalLM", "LMHeadModel", "ForConditionalGeneration")
_AUTO_GENERATORS = ("AutoModelForCausalLM", "AutoModelForImageTextToText")
_ROPE_SETTINGS = {"rope_parameters", "rope_scaling", "rope_theta"}
_UNSUPPORTED = {
    "is_encoder_decoder": "an encoder and a decoder, and only causal language models are supported",
    "transformers_weights": "weights under another name. Give them the usual one, and remove the setting",
    "configuration_files": "other configs to use in its place. Copy the right one over it",
}
# Where older GPTQ and AWQ checkpoints keep what is now config.json's quantization_config.
_QUANTISATION_FILES = ("quantize_config.json", "quant_config.json")

check = checks_of("config.json")


def read_raw_config(folder: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    if not os.path.lexists(folder / "config.json"):
        raise missing_config(folder)
    raw = read_json(folder / "config.json")
    return _overridden(raw | _older_quantisation(folder, raw), overrides)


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


def check_overrides(plain: Any, overrides: Mapping[str, Any]) -> None:
    """transformers keeps any name, so a misspelt one would change nothing. `plain` is the config without them."""
    for config, settings in (queue := [(plain, overrides)]):
        for name, value in settings.items():
            if not hasattr(config, name) and name not in _ROPE_SETTINGS:
                raise ConfigError(
                    f"{option('hf_overrides')} sets {name}, which a {config.model_type} config lacks. "
                    "Check its spelling and nesting."
                )
            if isinstance(value, Mapping) and hasattr(inner := getattr(config, name, None), "model_type"):
                queue.append((inner, value))


def check_causal(whole: Any, text: Any) -> None:
    """Refuse all but a causal language model whose code transformers has."""
    if whole.architectures and not any(str(name).endswith(_GENERATORS) for name in whole.architectures):
        raise ModelError(f"config.json describes {whole.architectures}, and only causal language models are supported.")
    for config in (whole, text):
        check_flags(vars(config), check)
        _check_features(vars(config))
        _check_auto_map(config)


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
                f"what a plain {config.model_type} does, give {option('hf_overrides', {'auto_map': None})}."
            )
