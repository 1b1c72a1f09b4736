"""What an architecture states beside its layers: the configs that it takes, and how it is built."""

import math
from abc import abstractmethod
from typing import Any, ClassVar

from engine.checkpoints.config_file import check
from engine.errors import ModelError
from engine.layers.decoder import Decoder
from engine.layers.model import Model
from engine.layers.weights import Weights

WINDOWS = ("attention_chunk_size", "sliding_window")
_SIZES = (
    "vocab_size",
    "hidden_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "max_position_embeddings",
    "num_experts_per_tok",
)
_NOT_NEGATIVE = (
    "head_dim",
    "intermediate_size",
    "sliding_window",
    "rms_norm_eps",
    "final_logit_softcapping",
)
_ROPE_NUMBERS = ("rope_theta", "factor", "original_max_position_embeddings")


class Family:
    """The rules apply before any weight is downloaded. Unless named `whole`, a config is that of the text model."""

    route: ClassVar[str]
    """What runs the model, for the log."""
    config_class: ClassVar[Any] = None
    """For a family that transformers lacks."""
    not_applied: ClassVar[tuple[str, ...]] = ()
    """Settings that transformers' layers do not read in this family, though its cache or its other models do."""
    overflows_float16: ClassVar[bool] = False
    varies_with_batch: ClassVar[str | None] = None
    """Why it cannot keep batch_invariant, if it cannot."""

    @classmethod
    @abstractmethod
    def build(cls, whole: Any, weights: Weights, max_length: int) -> Model:
        """`max_length` is the longest sequence that it must serve."""

    @classmethod
    @abstractmethod
    def check(cls, whole: Any) -> None:
        """Refuse a config that cannot run."""

    @classmethod
    def longest(cls, config: Any) -> int:
        """The most tokens in a sequence."""
        longest: int = config.max_position_embeddings
        rope = getattr(config, "rope_parameters", None) or {}
        if rope.get("rope_type") in ("linear", "yarn") and rope.get("factor"):
            return max(longest, int(rope.get("original_max_position_embeddings", longest) * rope["factor"]))
        return longest

    @classmethod
    def reads_tokenizer(cls, config: Any) -> bool:
        """Whether the layers themselves need its files."""
        return False


class Native(Family, Decoder):
    """A family whose layers are the engine's own."""

    route = "the engine's own layers"
    sizes: ClassVar[tuple[str, ...]] = ()
    """Its own settings that must be 1 or more."""
    not_negative: ClassVar[tuple[str, ...]] = ()
    layer_types: ClassVar[tuple[str, ...]] = ("full_attention", "sliding_attention")
    may_vary: ClassVar[frozenset[str]] = frozenset()
    """The settings that may differ from layer to layer."""

    @abstractmethod
    def __init__(self, config: Any, weights: Weights, max_length: int) -> None: ...

    @classmethod
    def build(cls, whole: Any, weights: Weights, max_length: int) -> Model:
        return cls(whole.get_text_config(), weights, max_length)

    @classmethod
    def check(cls, whole: Any) -> None:
        """transformers checks few ranges. Out of range, these end in a kernel's exception or in NaN."""
        config = whole.get_text_config()
        for kind in getattr(config, "layer_types", None) or ():
            check.choice("each of layer_types", kind, cls.layer_types)
        if varying := sorted((getattr(config, "per_layer_attributes", None) or set()) - cls.may_vary):
            raise ModelError(f"config.json's per_layer_config varies {', '.join(varying)}, which is not supported.")
        for name in (*_SIZES, *cls.sizes):
            check.integer(name, vars(config).get(config.attribute_map.get(name, name), 1), 1)
        for name in (*_NOT_NEGATIVE, *cls.not_negative):
            check.number(name, vars(config).get(name) or 0, 0, math.inf)
        for rope in ropes(config):
            for name in _ROPE_NUMBERS:
                if rope.get(name) is not None:
                    check.number(name, rope[name], 0, math.inf, above=True)


def ropes(config: Any) -> list[dict[str, Any]]:
    """The RoPE settings of each kind of layer."""
    rope = vars(config).get("rope_parameters") or {}
    return [each for each in rope.values() if isinstance(each, dict)] or [rope]
