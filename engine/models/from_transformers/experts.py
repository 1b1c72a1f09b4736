"""Runs transformers' experts as grouped products. Their router, and any gate of their own, stay as they are."""

import math
from dataclasses import replace
from typing import Any

from torch import Tensor, nn

from engine.errors import ModelError
from engine.layers.expert_places import fused_experts, has_separate_experts, slices, stored_experts
from engine.layers.experts import held_matrices
from engine.layers.mlp import gate_named
from engine.layers.weights import Weights
from engine.models.from_transformers.probes import gate_activation
from engine.native.experts import MAX_EXPERTS, MAX_TOP, Routes, Routing, route, sum_experts


def is_experts(module: nn.Module) -> bool:
    """Whether it follows transformers' interface for experts, whose decorator sets these."""
    return hasattr(module, "is_transposed") and hasattr(module, "_apply_gate")


class GroupedExperts:
    def __init__(self, module: Any, weights: Weights) -> None:
        self._module, self._group = module, weights.runtime.group
        self._gated = getattr(module, "has_gate", True)
        self.names = ("gate_up_proj" if self._gated else "up_proj", "down_proj")
        shaped: Tensor = module.down_proj.mT if module.is_transposed else module.down_proj
        self._count, size, inner = shaped.shape
        up, down = (replace(weights / name, transposed=module.is_transposed) for name in self.names)
        places: list[Any]
        if not self._gated:
            places = list(zip(slices(up, self._count), slices(down, self._count), strict=True))
        elif getattr(module, "is_concatenated", True) and has_separate_experts(weights):
            places = stored_experts(weights, self._count)
        else:
            places = fused_experts(up, down, self._count)
        weights.runtime.mixtures.append(self._count)
        self._held, self._matrices = held_matrices(places, size, inner)
        plain = self._gated and not module.has_bias and gate_activation(module._apply_gate)
        self._gate = gate_named(plain) if plain else None
        self._top = 1

    @property
    def step_bytes(self) -> int:
        return math.ceil(sum(matrix.nbytes for matrix in self._matrices) * self._top / self._count)

    def __call__(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = hidden_states.reshape(-1, hidden_states.shape[-1]).contiguous()
        routes = self._routes(top_k_index.reshape(len(x), -1).long(), top_k_weights.reshape(len(x), -1).float())
        results = self._results(x, routes) if self._matrices else x
        return self._group.all_reduce(sum_experts(results, routes)).view(hidden_states.shape)

    def _routes(self, choices: Tensor, weights: Tensor) -> Routes:
        """Made-up logits lead the kernel to these choices. An expert that a row names twice gets both weights."""
        self._top = choices.shape[1]
        if self._count > MAX_EXPERTS or self._top > MAX_TOP:
            raise ModelError(
                f"config.json has each token choose {self._top} of {self._count} experts, and the limit is "
                f"{MAX_TOP} of {MAX_EXPERTS}."
            )
        none = weights.new_zeros((len(choices), self._count))
        routes = route(none.scatter(1, choices, 1.0), Routing(self._count, self._top), self._held)
        return routes._replace(weights=none.scatter_add_(1, choices, weights).gather(1, routes.choices.long()))

    def _results(self, x: Tensor, routes: Routes) -> Tensor:
        module, (up, down) = self._module, self._matrices
        normalises = getattr(module, "has_post_expert_norm", False)
        experts = (
            routes.groups.owners(routes.places.numel()) + self._held.start if module.has_bias or normalises else None
        )
        y = up.grouped(x, routes.groups, self._gate)
        if module.has_bias:
            y += getattr(module, f"{self.names[0]}_bias")[experts]
        if not self._gate:
            y = (module._apply_gate(y) if self._gated else module.act_fn(y)).contiguous()
        y = down.grouped(y, routes.groups._replace(sources=None), None)
        if module.has_bias:
            y += module.down_proj_bias[experts]
        return module._apply_post_expert_norm(y, experts) if normalises else y
