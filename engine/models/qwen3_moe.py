"""Qwen3 with experts in some or all of its layers."""

from typing import Any

from engine.layers.expert_places import stored_experts
from engine.layers.experts import Experts, Mixture, Router
from engine.layers.mlp import FeedForward
from engine.layers.weights import Weights
from engine.models.llama import Qwen3, Windows
from engine.native.experts import Routing


def has_experts(config: Any, index: int) -> bool:
    return not (index in config.mlp_only_layers or not config.num_experts or (index + 1) % config.decoder_sparse_step)


class Qwen3Moe(Qwen3):
    sizes = ("decoder_sparse_step", "moe_intermediate_size")
    windows = Windows.ALL

    def feed_forward(self, layer: Weights, index: int) -> FeedForward:
        config, size = self.config, self.config.hidden_size
        if not has_experts(config, index):
            return super().feed_forward(layer, index)
        routing = Routing(config.num_experts, config.num_experts_per_tok, normalise=config.norm_topk_prob)
        router = Router(layer / "mlp.gate", size, routing)
        places = stored_experts(layer / "mlp.experts", routing.experts)
        return Mixture(router, Experts(places, size, config.moe_intermediate_size, config.hidden_act))
