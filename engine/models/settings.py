"""From a model's config.json to its family, its context and its number type."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.configuration_auto import CONFIG_MAPPING

from engine.checkpoints.config_file import check_causal, check_overrides, read_raw_config
from engine.checkpoints.files import MEND
from engine.checkpoints.quantisation import Quantisation, read_quantisation
from engine.common.imports import importing
from engine.errors import ConfigError, ModelError, option
from engine.models.family import Family
from engine.models.from_transformers.family import FromTransformers
from engine.models.registry import ARCHITECTURES

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Settings:
    family: type[Family]
    whole: Any
    """transformers' config."""
    text: Any
    """Its part for the text model, which is often all of it."""

    def context_length(self, wanted: int | None) -> int:
        """The longest sequence to serve: what was asked for, or else all that the model can take."""
        longest = self.family.longest(self.text)
        if wanted is not None and wanted > longest:
            raise ConfigError(
                f"{option('max_model_len')} is {wanted}, but the model takes at most {longest} tokens. Lower it."
            )
        return wanted or longest

    def dtype(self, wanted: str, device: str) -> torch.dtype:
        kind = self.text.model_type
        overflows = ARCHITECTURES.get(kind, self.family).overflows_float16
        if wanted == "float16" and overflows:
            raise ConfigError(f"dtype cannot be float16, in which {kind} models overflow. Use bfloat16.")
        if wanted != "auto":
            chosen: torch.dtype = getattr(torch, wanted)
            return chosen
        if device == "cpu":
            return torch.float32
        return torch.float16 if self.text.dtype == torch.float16 and not overflows else torch.bfloat16

    def keeps_invariance(self, wanted: bool | None, device: str) -> bool:
        """On a CPU it costs nothing, so there it is the default."""
        obstacle, kind = self.family.varies_with_batch, self.whole.model_type
        if wanted and obstacle:
            raise ConfigError(f"The {kind} model cannot keep {option('batch_invariant')}: {obstacle}. Leave it out.")
        return device == "cpu" and not obstacle if wanted is None else wanted


def read_whole_config(folder: Path, repository: str | None = None, overrides: Mapping[str, Any] | None = None) -> Any:
    """transformers' config, which has older spellings and defaults resolved. No remote code runs."""
    raw = transformers.PreTrainedConfig._decode_special_floats(read_raw_config(folder, overrides or {}))
    kind = raw.get("model_type")
    if not isinstance(kind, str) or not (kind in ARCHITECTURES or kind in CONFIG_MAPPING):
        raise ModelError(
            f"config.json has the model_type {kind!r}, which transformers {transformers.__version__} does not know, "
            "and a checkpoint's own code is never run. Check it, or upgrade transformers."
        )
    if kind == "mistral" and "layer_types" in raw:  # As transformers' AutoConfig reads it.
        kind = raw["model_type"] = "ministral"
    own = ARCHITECTURES.get(kind, Family).config_class
    if not own and kind not in CONFIG_MAPPING:
        raise ModelError(f"The installed transformers is too old to read a {kind} config. Upgrade it.")
    try:
        with importing():
            kind_of_config = own or CONFIG_MAPPING[kind]
        config = kind_of_config.from_dict(raw, name_or_path=repository or str(folder))
        config.get_text_config()  # It fails for a model with several.
    except Exception as error:  # transformers has no common base for its validation errors.
        reason = " ".join(str(error).split()).rstrip(".")
        raise ModelError(f"config.json is not a valid {kind} config: {reason}. {MEND}") from None
    return config


def read_settings(
    folder: Path, *, warn: bool = False, overrides: Mapping[str, Any] | None = None, model_impl: str = "auto"
) -> Settings:
    """Every rank reads them too, so only one caller asks to `warn` of what is not applied."""
    if overrides:
        kind = {name: value for name, value in overrides.items() if name == "model_type"}
        check_overrides(read_whole_config(folder, overrides=kind), overrides)
    whole = read_whole_config(folder, overrides=overrides)
    config, native = whole.get_text_config(), ARCHITECTURES.get(whole.model_type)
    if native and native.config_class and model_impl == "transformers":
        raise ConfigError(
            f"{option('model_impl')} cannot be transformers, which lacks {whole.model_type}. Leave it out."
        )
    family = native if native and model_impl == "auto" else FromTransformers
    check_causal(whole, config)
    family.check(whole)
    config.dtype, config.name_or_path = config.dtype or whole.dtype, whole.name_or_path
    config.tie_word_embeddings = getattr(whole, "tie_word_embeddings", getattr(config, "tie_word_embeddings", False))
    config.eos_token_id = getattr(config, "eos_token_id", None)
    config.quantization_config = vars(whole).get("quantization_config") or vars(config).get("quantization_config")
    if (quantisation := read_quantisation(config)) and warn:
        _warn_of_unapplied(quantisation)
    for name in family.not_applied:
        if warn and getattr(config, name, None):
            logger.warning("config.json sets %s, which is not applied: %s models have none.", name, whole.model_type)
        setattr(config, name, None)
    return Settings(family, whole, config)


def _warn_of_unapplied(quantisation: Quantisation) -> None:
    if quantisation.unknown:
        logger.warning(
            "quantization_config sets %s, which is unknown and not applied.", ", ".join(quantisation.unknown)
        )
    if any(scheme.activations == "static" for scheme in quantisation.schemes):
        logger.warning(
            "The static activation scales are not applied: activations stay wide or get a scale for each token."
        )
