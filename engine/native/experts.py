"""The operators of a mixture of experts. They follow the rules of `ops`, and their launches depend on shapes alone.

Each choice of an expert that this rank holds gets a place, and an expert's places are adjacent. A grouped product takes
the rank's experts as one tall matrix, and gives a row for each place. The rows of spare places are not written.
"""

import math
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from engine.native import ops
from engine.native.ops import _native

Scores = Literal["softmax", "sqrt_softplus"]

# `Scores`, `kMaxExperts` and `kMaxTop` in csrc/common/experts.h.
SCORES: tuple[Scores, ...] = ("softmax", "sqrt_softplus")
MAX_EXPERTS, MAX_TOP = 512, 32

# `kShortTile` and `kTallTile` in csrc/cuda/experts/kernels.h.
_SHORT_TILE, _TALL_TILE = 32, 128
# Past this mean number of places, too many experts would need a second short tile.
_FEW_PLACES = 24


class Routing(NamedTuple):
    experts: int
    top: int
    """How many of them each row chooses."""
    scores: Scores = "softmax"
    normalise: bool = True
    """Whether a row's weights are its chosen scores over their sum, or the scores themselves."""
    multiplier: float = 1.0


class Groups(NamedTuple):
    sources: Tensor | None
    """The row of `x` for each place. Without it, `x` has a row for each place."""
    tiles: Tensor
    """Each expert's places in pieces: an expert, a start, a count and a spare field. Those with no places come last."""
    experts: int
    """How many this rank holds."""
    tile_rows: int
    """The most places in a tile."""

    def empty(self, x: Tensor, outputs: int) -> Tensor:
        """For the product of `x` with a tall matrix of that many outputs."""
        return x.new_empty((len(x if self.sources is None else self.sources), outputs // self.experts))

    def owners(self, places: int) -> Tensor:
        """The expert of each place, counted among this rank's. A spare place gets any of them."""
        ends = self.tiles[:-1, 2].cumsum(0)
        return self.tiles[:, 0][torch.searchsorted(ends, torch.arange(places, device=ends.device), right=True)]


class Routes(NamedTuple):
    choices: Tensor
    """[rows, top] experts, the best first."""
    weights: Tensor
    places: Tensor
    """Of each choice, or -1 where another rank holds the expert."""
    groups: Groups


class Gate(NamedTuple):
    """The activation of the first half of some outputs, times the second half."""

    activation: ops.Activation
    limit: float = math.inf
    """First the gates are kept below this, and the others within it on both sides."""

    def __call__(self, y: Tensor) -> Tensor:
        """It may change `y`."""
        if self.limit < math.inf:
            y.clamp_(max=self.limit)[:, y.shape[1] // 2 :].clamp_(min=-self.limit)
        return ops.gated_activation(y, self.activation)


class PairedGate(NamedTuple):
    """gpt-oss's. Gates `g` and their partners `p` alternate, and give `g * sigmoid(alpha * g) * (p + 1)`."""

    alpha: float
    limit: float

    def __call__(self, y: Tensor) -> Tensor:
        gates, partners = y[:, ::2].clamp(max=self.limit), y[:, 1::2].clamp(-self.limit, self.limit)
        return ops.activation(gates * self.alpha, "sigmoid").mul_(gates).mul_(partners.add_(1))


def route(
    logits: Tensor, routing: Routing, held: range, *, bias: Tensor | None = None, scales: Tensor | None = None
) -> Routes:
    """Each row takes the experts whose scores plus `bias` are highest, the first of equals first.

    `scales` multiply the weights. Both are float32, one for each expert. A row with NaN gets valid choices too.
    """
    rows, pairs = len(logits), len(logits) * routing.top
    tallest = rows if logits.is_cpu else _SHORT_TILE if pairs <= _FEW_PLACES * routing.experts else _TALL_TILE
    tile_rows = max(1, min(rows, tallest))
    used = min(len(held), pairs)
    tile_count = used + (pairs - used) // tile_rows * (tile_rows < rows)  # A row chooses an expert at most once.
    shapes = (rows, routing.top), (rows, routing.top), (pairs,), (tile_count, 4)
    choices, places, sources, tiles = (logits.new_empty(shape, dtype=torch.int32) for shape in shapes)
    weights = torch.empty_like(choices, dtype=torch.float32)
    _native.route(
        logits, bias, scales, SCORES.index(routing.scores), routing.normalise, routing.multiplier,
        held.start, len(held), tile_rows, choices, weights, places, sources, tiles,
    )  # fmt: skip
    return Routes(choices, weights, places, Groups(sources, tiles, len(held), tile_rows))


def sum_experts(results: Tensor, routes: Routes, onto: Tensor | None = None) -> Tensor:
    """For each row, the weighted sum of the results at its places, plus its row of `onto`."""
    out: Tensor = _native.sum_experts(results, routes.places, routes.weights, onto)
    return out


def grouped_linear(x: Tensor, groups: Groups, weight: Tensor, gate: Gate | None) -> Tensor:
    """The grouped product with a plain matrix, on a GPU."""
    out = groups.empty(x, len(weight) // (2 if gate else 1))
    activation, limit = (ops.ACTIVATIONS.index(gate.activation), gate.limit) if gate else (-1, math.inf)
    _native.grouped_linear(x, *groups, weight, activation, limit, out)
    return out


def grouped_packed_linear(x: Tensor, groups: Groups, panels: Tensor, outputs: int) -> Tensor:
    """The grouped form of `ops.packed_linear`. `outputs` counts those of all experts."""
    out = groups.empty(x, outputs)
    _native.grouped_packed_linear(x, groups.sources, groups.tiles, groups.experts, panels, out)
    return out


def grouped_narrow_linear(
    x: Tensor, groups: Groups, matrix: ops.Narrow, outputs: int, *, rounds_inputs: bool
) -> Tensor:
    """Likewise, of `ops.narrow_linear`."""
    out, (words, coding, scales, zeros) = groups.empty(x, outputs), matrix
    tables = words, ops.CODINGS.index(coding), scales, zeros
    _native.grouped_narrow_linear(x, groups.sources, groups.tiles, groups.experts, *tables, rounds_inputs, out)
    return out
