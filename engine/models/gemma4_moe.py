"""The feed-forward block of Gemma 4's expert models: an MLP and a mixture side by side."""

from typing import Any

from torch import Tensor

from engine.layers.expert_places import stored_experts
from engine.layers.experts import Experts, Mixture, Router
from engine.layers.mlp import MLP
from engine.layers.norm import RMSNorm
from engine.layers.weights import Weights
from engine.native.experts import Routing


class MLPAndExperts:
    """The MLP, the router and the experts each have a norm of their own, so this takes its input with no weight."""

    def __init__(self, config: Any, layer: Weights, mlp: MLP) -> None:
        size, count = config.hidden_size, config.num_experts
        routing, scales = Routing(count, config.top_k_experts), layer.read("router.per_expert_scale", count)
        router = Router(layer / "router.proj", size, routing, scales=scales)
        places = stored_experts(layer / "experts", count)
        self._mlp = mlp
        self.mixture = Mixture(router, Experts(places, size, config.moe_intermediate_size, config.hidden_activation))
        self._for_mlp = layer.read("pre_feedforward_layernorm.weight", size)
        self._for_experts = layer.read("pre_feedforward_layernorm_2.weight", size)
        self._for_router = layer.read("router.scale", size) * size**-0.5
        self._mlp_norm = RMSNorm(layer / "post_feedforward_layernorm_1", size, config.rms_norm_eps)
        self._experts_norm = RMSNorm(layer / "post_feedforward_layernorm_2", size, config.rms_norm_eps)
        self.step_bytes = mlp.step_bytes + self.mixture.step_bytes

    def __call__(self, x: Tensor) -> Tensor:
        mixed = self.mixture(x * self._for_experts, x * self._for_router)
        return self._experts_norm(mixed).add_(self._mlp_norm(self._mlp(x * self._for_mlp)))
