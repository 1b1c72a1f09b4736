"""Mistral with experts in every layer."""

from engine.layers.expert_places import stored_experts
from engine.layers.experts import Experts, Mixture, Router
from engine.layers.mlp import FeedForward
from engine.layers.weights import Weights
from engine.models.llama import Mistral
from engine.native.experts import Routing


class Mixtral(Mistral):
    sizes = ("num_local_experts", "intermediate_size")

    def feed_forward(self, layer: Weights, index: int) -> FeedForward:
        config, size, block = self.config, self.config.hidden_size, layer.first_of("block_sparse_moe", "mlp")
        routing = Routing(config.num_local_experts, config.num_experts_per_tok)
        router, places = Router(block / "gate", size, routing), stored_experts(block / "experts", routing.experts)
        return Mixture(router, Experts(places, size, config.intermediate_size, config.hidden_act))
