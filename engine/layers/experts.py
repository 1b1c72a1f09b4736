"""A mixture of experts. Every rank routes every row and runs the experts that it holds, and then the ranks sum."""

import math
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from engine.errors import ModelError
from engine.layers import linear
from engine.layers.expert_places import ExpertPlaces
from engine.layers.formats.composite import Joined
from engine.layers.formats.loading import Projection, load_matrix
from engine.layers.formats.matrix import Matrix
from engine.layers.mlp import MLP, gate_named
from engine.layers.weights import Weights
from engine.native.experts import MAX_EXPERTS, MAX_TOP, Routes, Routing, route, sum_experts


class Router:
    def __init__(
        self,
        weights: Weights,
        size: int,
        routing: Routing,
        *,
        bias: str | None = None,
        scales: Tensor | None = None,
        wide: bool = False,
        biased_logits: bool = False,
    ) -> None:
        """`bias` names a vector that is added to the scores for the choice alone, and `scales` multiply the weights.

        A `wide` router has float32 logits whatever the model's type.
        """
        if not 1 <= routing.top <= min(routing.experts, MAX_TOP) or routing.experts > MAX_EXPERTS:
            raise ModelError(
                f"config.json has each token choose {routing.top} of {routing.experts} experts. It must choose from 1 "
                f"to {MAX_TOP}, among at least as many and at most {MAX_EXPERTS}."
            )
        in_float32 = replace(weights, dtype=torch.float32, adapters=None)
        self.routing, self._wide = routing, wide
        self._matrix = linear.whole(in_float32 if wide else weights, size, routing.experts, bias=biased_logits)
        self._bias = in_float32.read(bias, routing.experts) if bias else None
        self._scales = None if scales is None else scales.float()
        self.nbytes = self._matrix.nbytes

    def __call__(self, x: Tensor, held: range) -> Routes:
        logits = self._matrix(x.float() if self._wide else x)
        return route(logits, self.routing, held, bias=self._bias, scales=self._scales)


class Experts:
    """A rank's share of some gated MLPs, each whole."""

    def __init__(self, places: Sequence[ExpertPlaces], size: int, inner: int, act: str, *, limit: float = 0) -> None:
        self._group, self._gate = places[0].down.runtime.group, gate_named(act, limit)
        places[0].down.runtime.mixtures.append(len(places))
        self.held, self.matrices = held_matrices(places, size, inner)

    def __call__(self, x: Tensor, routes: Routes, onto: Tensor | None = None) -> Tensor:
        """`onto` is this rank's part of another term of the sum."""
        return self._group.all_reduce(sum_experts(self.results(x, routes) if self.matrices else x, routes, onto))

    def results(self, x: Tensor, routes: Routes) -> Tensor:
        """A row for each place."""
        up, down = self.matrices
        return down.grouped(up.grouped(x, routes.groups, self._gate), routes.groups._replace(sources=None), None)


class Mixture:
    """The usual block. Every row also goes through a `shared` expert, with a weight of 1."""

    def __init__(self, router: Router, experts: Experts, shared: MLP | None = None) -> None:
        self.router, self.experts, self._shared = router, experts, shared
        chosen = sum(matrix.nbytes for matrix in experts.matrices) * router.routing.top / router.routing.experts
        self.step_bytes = router.nbytes + math.ceil(chosen) + (shared.step_bytes if shared else 0)

    def __call__(self, x: Tensor, routed_by: Tensor | None = None) -> Tensor:
        """`routed_by` is the router's input, where that is not `x`."""
        onto = self._shared.own_part(x) if self._shared else None
        return self.experts(x, self.router(x if routed_by is None else routed_by, self.experts.held), onto)


def held_matrices(places: Sequence[Sequence[Weights]], size: int, inner: int) -> tuple[range, list[Matrix]]:
    """The experts that this rank holds, and their two tall matrices. An expert's last place is its way down."""
    first = places[0][0]
    held = first.runtime.share(len(places))
    ours = places[held.start : held.stop]
    everyone, own = ({part.prefix for expert in some for part in expert} for some in (places, ours))
    for prefix in everyone - own:
        first.checkpoint.skip(prefix)  # Another rank reads it.
    ups, downs = [part for expert in ours for part in expert[:-1]], [expert[-1] for expert in ours]
    return held, [_stack(ups, size, inner), _stack(downs, inner, size)] if ours else []


def _stack(places: Sequence[Weights], inputs: int, outputs: int) -> Matrix:
    parts = [Projection(weights, outputs, range(outputs)) for weights in places]
    matrix = load_matrix(parts, inputs, range(inputs), bias=False)
    if isinstance(matrix, Joined):
        raise ModelError(
            f"{places[0].prefix.removesuffix('.')} and its layer's other experts differ in their quantisation or in "
            "the order of their inputs, which is not supported. Use weights whose experts are quantised alike."
        )
    return matrix
