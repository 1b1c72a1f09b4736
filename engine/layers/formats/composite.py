"""Matrices made of others. Each inner one holds its own bias."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.layers.formats.matrix import Matrix
from engine.native import ops
from engine.native.experts import Gate, Groups


class Gathered(Matrix):
    """A matrix whose columns are kept in another order, or with padding among them."""

    def __init__(self, inner: Matrix, inputs: Tensor, places: Tensor) -> None:
        """Column `c` of `inner` multiplies input `inputs[c]`, and input `i` has its weights in column `places[i]`."""
        super().__init__(inner.weight)
        self._inner, self._inputs, self._places = inner, inputs, places

    def product(self, x: Tensor) -> Tensor:
        return self._inner.product(x.index_select(1, self._inputs))

    def gated(self, x: Tensor, kind: ops.Activation) -> Tensor:
        return self._inner.gated(x.index_select(1, self._inputs), kind)

    def grouped(self, x: Tensor, groups: Groups, gate: Gate | None) -> Tensor:
        return self._inner.grouped(x.index_select(1, self._inputs), groups, gate)

    @property
    def nbytes(self) -> int:
        return self._inner.nbytes

    def outputs(self, span: slice) -> Matrix:
        part = Gathered(self._inner.outputs(span), self._inputs, self._places)
        part.summed_over = self.summed_over
        return part

    def lookup(self, indices: Tensor) -> Tensor:
        return self._inner.lookup(indices).index_select(1, self._places)


class Joined(Matrix):
    """Projections of one input that are quantised in different ways, so cannot be one product."""

    def __init__(self, parts: Sequence[tuple[Matrix, range]]) -> None:
        """Each matrix with the outputs that it gives, in their order."""
        super().__init__(parts[0][0].weight)
        self._parts = parts

    def product(self, x: Tensor) -> Tensor:
        return torch.cat([matrix.product(x) for matrix, _ in self._parts], dim=1)

    @property
    def nbytes(self) -> int:
        return sum(matrix.nbytes for matrix, _ in self._parts)

    def outputs(self, span: slice) -> Matrix:
        wanted, kept = range(self._parts[-1][1].stop)[span], []
        for matrix, own in self._parts:
            if (start := max(wanted.start, own.start)) < (stop := min(wanted.stop, own.stop)):
                inside = matrix.outputs(slice(start - own.start, stop - own.start))
                kept.append((inside, range(start - wanted.start, stop - wanted.start)))
        part = Joined(kept or [(self._parts[0][0].outputs(slice(0)), range(0))])
        part.summed_over = self.summed_over
        return part

    def lookup(self, indices: Tensor) -> Tensor:
        (first, span), *others = self._parts
        rows = first.lookup(indices.clamp(max=span.stop - 1))
        for matrix, own in others:
            rows = rows.where(indices[:, None] < own.start, matrix.lookup((indices - own.start).clamp(0, len(own) - 1)))
        return rows
