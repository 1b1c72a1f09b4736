"""An adapter's adapter_config.json."""

import math
import re
import reprlib
from pathlib import Path
from typing import Any

from engine.checkpoints.files import ADAPTER_CONFIG, MERGE, check_flags, read_json
from engine.common.checks import Checks
from engine.errors import ModelError

_APPLIED = {"alpha_pattern", "base_model_name_or_path", "lora_alpha", "r", "rank_pattern", "revision", "use_rslora"}
# These shape the training, or choose the layers, which the weights themselves name.
_CHANGES_NOTHING = {
    *("astra_config", "corda_config", "eva_config", "loftq_config", "lora_ga_config", "lora_dropout"),
    *("auto_mapping", "inference_mode", "megatron_core", "peft_version", "qalora_group_size", "runtime_config"),
    *("ensure_weight_tying", "exclude_modules", "fan_in_fan_out", "layers_pattern", "layers_to_transform"),
    *("lora_dtype", "target_modules", "target_modules_to_tie"),
}
_CHOICES = {
    "peft_type": ("LORA",),
    "task_type": ("CAUSAL_LM",),
    "bias": ("none",),
    # The others, such as PiSSA, also change the base's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}
_MEANINGS = {
    "use_dora": "DoRA",
    "modules_to_save": "modules that were trained whole",
    "trainable_token_indices": "tokens that were trained whole",
    "target_parameters": "an adapter on experts or their router",
    "alora_invocation_tokens": "activated LoRA",
    "init_lora_weights": "a method that changes the base's weights",
    "layer_replication": "repeated layers",
}
# How peft and its forks name the switch of a variant of LoRA, and so one that is newer than this list.
_VARIANT = re.compile(r"^(use|lora)_|_config$|variant")
_TRAINER = re.compile(
    r"unsloth|axolotl|swift|llama_?factory|train|checkpointing|wandb|deepspeed|fsdp|optimi[sz]er|scheduler|dataset"
    r"|(^|_)(lr|cache|flash|liger|bnb|quantization)(_|$)"
)

check = Checks(lambda message, _: ModelError(f"In {ADAPTER_CONFIG}, {message}"))


class AdapterConfig:
    """Of the settings that it does not apply, those that would change the result are refused."""

    def __init__(self, folder: Path) -> None:
        settings = read_json(folder / ADAPTER_CONFIG)
        settings = {name: value for name, value in settings.items() if not _is_label(name)}
        check_flags(settings, check)
        for name, value in settings.items():
            if value and name not in _APPLIED | _CHANGES_NOTHING and value not in _CHOICES.get(name, ()):
                meaning = f" ({_MEANINGS[name]})" if name in _MEANINGS else ""
                raise ModelError(
                    f"{ADAPTER_CONFIG} sets {name} to {reprlib.repr(value)}{meaning}, which is not supported. {MERGE}"
                )
        self.base, self.revision = settings.get("base_model_name_or_path"), settings.get("revision")
        for name, value in (("base_model_name_or_path", self.base), ("revision", self.revision)):
            if not isinstance(value, str | None):
                check.refuse(name, "a string", value)
        self._root = check.flag("use_rslora", settings.get("use_rslora") or False)
        ranks, alphas = _by_pattern(settings, "rank_pattern", "r"), _by_pattern(settings, "alpha_pattern", "lora_alpha")
        self._ranks = [(pattern, check.integer(name, value, 1)) for name, pattern, value in ranks]
        self._alphas = [(pattern, check.number(name, value, -1e30, 1e30)) for name, pattern, value in alphas]
        self.highest_rank = max(rank for _, rank in self._ranks)
        some = settings.get("layers_to_transform") not in (None, []) or settings.get("exclude_modules")
        modules = settings.get("target_modules")
        self.in_every_layer = modules if isinstance(modules, list) and not some else []

    def rank(self, path: str) -> int:
        return next(rank for pattern, rank in self._ranks if pattern.match(path))

    def scale(self, path: str) -> float:
        alpha = next(alpha for pattern, alpha in self._alphas if pattern.match(path))
        return alpha / (math.sqrt(self.rank(path)) if self._root else self.rank(path))


def _is_label(name: str) -> bool:
    """Trainers add settings of their own, which peft ignores."""
    if name in {*_APPLIED, *_CHANGES_NOTHING, *_CHOICES, *_MEANINGS}:
        return False
    return bool(_TRAINER.search(name)) or not _VARIANT.search(name)


def _by_pattern(settings: dict[str, Any], name: str, usual: str) -> list[tuple[str, re.Pattern[str], object]]:
    """A pattern matches the last levels of a module's path, and the first that does wins. The usual value is last."""
    given = settings.get(name) or {}
    if not isinstance(given, dict):
        check.refuse(name, "an object", given)
    try:
        special = [(f"each of {name}", re.compile(rf"(?:.*\.)?(?:{key})$"), value) for key, value in given.items()]
    except (re.error, RecursionError, OverflowError) as error:
        raise ModelError(f"In {ADAPTER_CONFIG}, a key of {name} is not a regular expression: {error}.") from None
    return [*special, (usual, re.compile(""), settings.get(usual, 8))]
