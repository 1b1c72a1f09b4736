"""Granite's models with experts, which multiply the embedding, the attention's scores, each block and the logits."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor

from engine.attention.backend import AttentionSpec
from engine.attention.batch import Batch
from engine.checkpoints.config_file import check
from engine.layers.decoder import Layer
from engine.layers.expert_places import fused_experts, stored_experts
from engine.layers.experts import Experts, Mixture, Router
from engine.layers.mlp import FeedForward
from engine.layers.weights import Weights
from engine.models.llama import Llama
from engine.native.experts import Routing


class GraniteLayer(Layer):
    def __init__(self, plain: Layer, multiplier: float) -> None:
        """The router's weights bring the multiplier to the experts."""
        super().__init__(plain.attention_norm, plain.attention, plain.mlp_norm, plain.mlp)
        self._multiplier = multiplier

    def after_attention(self, attended: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        return super().after_attention(attended.mul_(self._multiplier), residual, batch)


class GraniteMoe(Llama):
    sizes = ("num_local_experts", "intermediate_size")

    @classmethod
    def check(cls, whole: Any) -> None:
        super().check(whole)
        for name in ("attention_multiplier", "embedding_multiplier", "residual_multiplier", "logits_scaling"):
            check.number(name, getattr(whole, name), 0, math.inf, above=True)

    def layer(self, weights: Weights, index: int) -> Layer:
        return GraniteLayer(super().layer(weights, index), self.config.residual_multiplier)

    def feed_forward(self, layer: Weights, index: int) -> FeedForward:
        config, size, block = self.config, self.config.hidden_size, layer / "block_sparse_moe"
        routing = Routing(config.num_local_experts, config.num_experts_per_tok, multiplier=config.residual_multiplier)
        router = Router(block.first_of("router.layer", "router"), size, routing)
        if (block / "experts").stored:
            places = stored_experts(block / "experts", routing.experts)
        else:
            places = fused_experts(block / "input_linear", block / "output_linear", routing.experts)
        return Mixture(router, Experts(places, size, config.intermediate_size, config.hidden_act))

    def embedding_scale(self) -> float:
        return float(self.config.embedding_multiplier)

    def spec(self, index: int) -> AttentionSpec:
        return replace(super().spec(index), scale=self.config.attention_multiplier)

    def finish(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        return super().finish(hidden, residual).div_(self.config.logits_scaling)
