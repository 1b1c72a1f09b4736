"""Matrices on the CPU, in panels of 16 outputs."""

import torch
from torch import Tensor

from engine.layers.arena import Arena
from engine.layers.formats.matrix import Matrix
from engine.layers.formats.quantised import BLOCK
from engine.native import ops
from engine.native.experts import Gate, Groups, grouped_narrow_linear, grouped_packed_linear
from engine.native.ops import PANEL

_PACKED_AT_ONCE = 2**18
_WEIGHTS_IN_A_WORD: dict[ops.Coding, int] = {"bfloat16": 2, "fp8": 4, "int8": 4, "int4": 8, "fp4": 8}


class PackedLinear(Matrix):
    """The CPU's form. `weight` is in the panels of `ops.packed_linear`, and may be narrower than `dtype`."""

    def __init__(self, panels: Tensor, span: range, dtype: torch.dtype) -> None:
        """`span` is the outputs in use. It starts in the first panel, as does the bias, and ends in the last."""
        super().__init__(panels)
        self._span, self._dtype = span, dtype
        self.arena: Arena | None = None  # Whose scratch memory takes the results.

    def product(self, x: Tensor) -> Tensor:
        shape = len(x), self._span.stop
        y = self._multiply(x, self.arena.products(*shape, x.dtype) if self.arena else x.new_empty(shape))
        return y[:, self._span.start :] if self._span.start else y

    def gated(self, x: Tensor, kind: ops.Activation) -> Tensor:
        if self.arena:
            return ops.gate_into(self(x), kind, self.arena.activations(len(x), len(self._span) // 2, x.dtype))
        return super().gated(x, kind)

    def grouped(self, x: Tensor, groups: Groups, gate: Gate | None) -> Tensor:
        y = self._multiply_groups(x, groups)
        return gate(y) if gate else y

    @property
    def nbytes(self) -> int:
        return len(self._span) * sum(table.shape[1] * table.itemsize for table in self._tables())

    def outputs(self, span: slice) -> Matrix:
        wanted = self._span[span]
        first = wanted.start - wanted.start % PANEL
        panels = slice(first // PANEL, -(-wanted.stop // PANEL))
        part = self._part(panels, range(wanted.start - first, wanted.stop - first))
        part.bias, part.summed_over = None if self.bias is None else self.bias[first : wanted.stop], self.summed_over
        return part

    def lookup(self, indices: Tensor) -> Tensor:
        return self.weight[indices // PANEL, :, indices % PANEL].to(self._dtype)

    def _multiply(self, x: Tensor, out: Tensor) -> Tensor:
        return ops.packed_linear(x, self.weight, self.bias, out)

    def _multiply_groups(self, x: Tensor, groups: Groups) -> Tensor:
        return grouped_packed_linear(x, groups, self.weight, len(self._span))

    def _tables(self) -> list[Tensor]:
        return [self.weight]

    def _part(self, panels: slice, span: range) -> Matrix:
        return PackedLinear(self.weight[panels], span, self._dtype)


class NarrowLinear(PackedLinear):
    """Panels of words that hold several weights each, as dot-product instructions take them."""

    def __init__(self, matrix: ops.Narrow, span: range, dtype: torch.dtype, *, rounds_inputs: bool = False) -> None:
        super().__init__(matrix.words, span, dtype)
        self._matrix, self._rounds_inputs = matrix, rounds_inputs

    def lookup(self, indices: Tensor) -> Tensor:
        inputs = self.weight.shape[1] * _WEIGHTS_IN_A_WORD[self._matrix.coding]
        rows = (indices + self._span.start if self._span.start else indices).int()
        return ops.narrow_lookup(rows, self._matrix, rows.new_empty((len(rows), inputs), dtype=self._dtype))

    def _multiply(self, x: Tensor, out: Tensor) -> Tensor:
        return ops.narrow_linear(x, self._matrix, self.bias, out, rounds_inputs=self._rounds_inputs)

    def _multiply_groups(self, x: Tensor, groups: Groups) -> Tensor:
        return grouped_narrow_linear(x, groups, self._matrix, len(self._span), rounds_inputs=self._rounds_inputs)

    def _tables(self) -> list[Tensor]:
        return [table for table in self._matrix if isinstance(table, Tensor)]

    def _part(self, panels: slice, span: range) -> Matrix:
        words, coding, *tables = self._matrix
        scales, zeros = (None if table is None else table[panels] for table in tables)
        part = ops.Narrow(words[panels], coding, scales, zeros)
        return NarrowLinear(part, span, self._dtype, rounds_inputs=self._rounds_inputs)


def packed_matrix(matrix: Tensor, outputs: int, dtype: torch.dtype, scratch: Arena | None) -> Matrix:
    """Takes over the memory of `matrix`, whose rows past `outputs` are zeros up to a multiple of PANEL."""
    inputs, has_dots = matrix.shape[1], matrix.dtype == dtype == torch.bfloat16 and ops.has_bfloat16_dots()
    packed = (
        NarrowLinear(ops.Narrow(pack(matrix.view(torch.int32)), "bfloat16"), range(outputs), dtype)
        if has_dots and inputs and inputs % BLOCK == 0
        else PackedLinear(pack(matrix), range(outputs), dtype)
    )
    packed.arena = scratch
    return packed


def pack(matrix: Tensor) -> Tensor:
    """Rearrange [outputs, inputs] into panels, in place: a panel takes the bytes of its own PANEL rows."""
    count, inputs = len(matrix) // PANEL, matrix.shape[1]
    for group in matrix.view(count, PANEL, inputs).split(max(1, _PACKED_AT_ONCE // max(1, PANEL * inputs))):
        group.view(len(group), inputs, PANEL).copy_(group.clone().transpose(1, 2))
    return matrix.view(count, inputs, PANEL)
