"""Matrices of 16 or 32 bits on the CPU."""

import torch
from torch import Tensor

from engine.layers.arena import Arena
from engine.layers.formats.matrix import Matrix
from engine.native import ops
from engine.native.ops import PANEL

_PACKED_AT_ONCE = 2**18


class PackedLinear(Matrix):
    """The CPU's form. `weight` is in the panels of `ops.packed_linear`, and may be narrower than `dtype`."""

    def __init__(self, panels: Tensor, span: range, dtype: torch.dtype) -> None:
        """`span` is the outputs in use. It starts in the first panel, as does the bias, and ends in the last."""
        super().__init__(panels)
        self._span, self._dtype = span, dtype
        self.arena: Arena | None = None  # Whose scratch memory takes the results.

    def product(self, x: Tensor) -> Tensor:
        shape = len(x), self._span.stop
        out = self.arena.products(*shape) if self.arena else x.new_empty(shape, dtype=torch.float32)
        y = ops.packed_linear(x.float(), self.weight, self.bias, out).to(self._dtype)
        return y[:, self._span.start :] if self._span.start else y

    def gated(self, x: Tensor, kind: ops.Activation) -> Tensor:
        if self.arena and self._dtype == torch.float32:
            return ops.gate_into(self(x), kind, self.arena.activations(len(x), len(self._span) // 2))
        return ops.gated_activation(self(x), kind)

    @property
    def nbytes(self) -> int:
        return len(self._span) * self.weight.shape[1] * self.weight.itemsize

    def outputs(self, span: slice) -> Matrix:
        wanted = self._span[span]
        first = wanted.start - wanted.start % PANEL
        panels = self.weight[first // PANEL : -(-wanted.stop // PANEL)]
        part = PackedLinear(panels, range(wanted.start - first, wanted.stop - first), self._dtype)
        part.bias, part.summed_over = None if self.bias is None else self.bias[first : wanted.stop], self.summed_over
        return part

    def lookup(self, indices: Tensor) -> Tensor:
        return self.weight[indices // PANEL, :, indices % PANEL].to(self._dtype)


def packed_matrix(matrix: Tensor, outputs: int, dtype: torch.dtype, scratch: Arena | None) -> Matrix:
    """Takes over the memory of `matrix`, whose rows past `outputs` are zeros up to a multiple of PANEL."""
    packed = PackedLinear(pack(matrix), range(outputs), dtype)
    packed.arena = scratch
    return packed


def pack(matrix: Tensor) -> Tensor:
    """Rearrange [outputs, inputs] into panels, in place: a panel takes the bytes of its own PANEL rows."""
    count, inputs = len(matrix) // PANEL, matrix.shape[1]
    for group in matrix.view(count, PANEL, inputs).split(max(1, _PACKED_AT_ONCE // max(1, PANEL * inputs))):
        group.view(len(group), inputs, PANEL).copy_(group.clone().transpose(1, 2))
    return matrix.view(count, inputs, PANEL)
