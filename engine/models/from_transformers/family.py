"""The family of every model that has no native one. transformers' modelling code takes seconds to import."""

import logging
from typing import Any

import torch

from engine.checkpoints.config_file import check
from engine.layers.model import Model
from engine.layers.weights import Weights
from engine.models.family import Family, ropes

logger = logging.getLogger(__name__)


class FromTransformers(Family):
    route = "transformers' modules"
    varies_with_batch = "it runs through transformers' modules, and torch's operators round by a step's shape"

    @classmethod
    def build(cls, whole: Any, weights: Weights, max_length: int) -> Model:
        from engine.models.from_transformers.model import TransformersModel
        from engine.models.from_transformers.skeleton import refusing_failures

        text = whole.get_text_config()
        if weights.runtime.group.rank == 0 and max_length == cls.longest(text) < super().longest(text):
            logger.info("The context ends at %d tokens, past which longrope would switch its frequencies.", max_length)
        with refusing_failures(whole):
            return TransformersModel(whole, weights, max_length)

    @classmethod
    def check(cls, whole: Any) -> None:
        from engine.models.from_transformers.skeleton import build_skeleton

        build_skeleton(whole, torch.float32)
        for name in ("vocab_size", "num_attention_heads", "max_position_embeddings"):
            check.integer(name, getattr(whole.get_text_config(), name, None), 1)

    @classmethod
    def longest(cls, config: Any) -> int:
        """Where RoPE switches with a sequence's length, the keys that are already cached would be wrong."""
        switching = [rope for rope in ropes(config) if rope.get("rope_type") == "longrope" or "long_mscale" in rope]
        return min([super().longest(config), *(rope["original_max_position_embeddings"] for rope in switching)])
