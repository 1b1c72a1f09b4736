"""Matrix products, whole or split over ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.distributed.group import Group
from engine.layers.arena import Arena
from engine.layers.weights import Weights
from engine.native import ops
from engine.native.ops import PANEL

_PACKED_AT_ONCE = 2**18


class Projection(NamedTuple):
    weights: Weights
    outputs: int
    share: range
    """The outputs that this rank computes."""


@dataclass(eq=False)
class Linear:
    weight: Tensor
    bias: Tensor | None = None
    summed_over: Group | None = None

    def __call__(self, x: Tensor) -> Tensor:
        y = (ops.skinny_linear if ops.prefers_skinny(x, self.weight) else F.linear)(x, self.weight, self.bias)
        return self.summed_over.all_reduce(y) if self.summed_over else y

    def gated(self, x: Tensor, kind: ops.Activation) -> Tensor:
        """The activation of the first half of the outputs, times the second half."""
        if ops.prefers_skinny(x, self.weight):
            return ops.skinny_linear(x, self.weight, self.bias, gated=kind)
        return ops.gated_activation(self(x), kind)

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def outputs(self, span: slice) -> "Linear":
        """Some of the outputs, over the same memory."""
        return Linear(self.weight[span], None if self.bias is None else self.bias[span], self.summed_over)

    def lookup(self, indices: Tensor) -> Tensor:
        """These rows of the weight."""
        return F.embedding(indices, self.weight)

    @staticmethod
    def whole(weights: Weights, inputs: int, outputs: int) -> "Linear":
        return Linear.split_by_output([Projection(weights, outputs, range(outputs))], inputs, bias=False)

    @staticmethod
    def split_by_output(
        parts: Sequence[Projection], inputs: int, *, bias: bool, padding: int = 0, transient: bool = False
    ) -> "Linear":
        """Several projections of one input as a single product, of which each rank computes its shares.

        `padding` adds outputs whose weights are zero. A `transient` product's result lasts until the model's next one.
        """
        linear = _load(parts, inputs, range(inputs), padding)
        if transient and isinstance(linear, PackedLinear):
            linear.arena = parts[0].weights.arena
        if bias:
            linear.bias = _load_bias(parts)
        return linear

    @staticmethod
    def split_by_input(weights: Weights, inputs: int, outputs: int, share: range, *, bias: bool) -> "Linear":
        """Each rank multiplies its share of the inputs, and the ranks' results are summed."""
        parts = [Projection(weights, outputs, range(outputs))]
        linear = _load(parts, inputs, share)
        linear.summed_over = weights.group
        if bias and weights.group.rank == 0:
            linear.bias = _load_bias(parts)
        return linear


class PackedLinear(Linear):
    """The CPU's form. `weight` is in the panels of `ops.packed_linear`, and may be narrower than `dtype`."""

    def __init__(self, panels: Tensor, span: range, dtype: torch.dtype) -> None:
        """`span` is the outputs in use. It starts in the first panel, as does the bias, and ends in the last."""
        super().__init__(panels)
        self._span, self._dtype = span, dtype
        self.arena: Arena | None = None  # Whose scratch memory takes the results.

    def __call__(self, x: Tensor) -> Tensor:
        shape = len(x), self._span.stop
        out = self.arena.products(*shape) if self.arena else x.new_empty(shape, dtype=torch.float32)
        y = ops.packed_linear(x.float(), self.weight, self.bias, out).to(self._dtype)
        y = y[:, self._span.start :] if self._span.start else y
        return self.summed_over.all_reduce(y) if self.summed_over else y

    def gated(self, x: Tensor, kind: ops.Activation) -> Tensor:
        if self.arena and self._dtype == torch.float32:
            return ops.gate_into(self(x), kind, self.arena.activations(len(x), len(self._span) // 2))
        return ops.gated_activation(self(x), kind)

    @property
    def nbytes(self) -> int:
        return len(self._span) * self.weight.shape[1] * self.weight.itemsize

    def outputs(self, span: slice) -> "Linear":
        wanted = self._span[span]
        first = wanted.start - wanted.start % PANEL
        panels = self.weight[first // PANEL : -(-wanted.stop // PANEL)]
        part = PackedLinear(panels, range(wanted.start - first, wanted.stop - first), self._dtype)
        part.bias, part.summed_over = None if self.bias is None else self.bias[first : wanted.stop], self.summed_over
        return part

    def lookup(self, indices: Tensor) -> Tensor:
        return self.weight[indices // PANEL, :, indices % PANEL].to(self._dtype)


def _load(parts: Sequence[Projection], inputs: int, columns: range, padding: int = 0) -> Linear:
    weights, sizes = parts[0].weights, [len(part.share) for part in parts]
    outputs, packed = sum(sizes) + padding, weights.device.type == "cpu"
    if packed:
        dtype = reduce(torch.promote_types, (part.weights.matrix_dtype for part in parts))
        matrix = weights.arena.empty(outputs + -outputs % PANEL, len(columns), dtype)
    else:
        matrix = weights.empty(outputs, len(columns))
    *shares, spare = matrix.split([*sizes, len(matrix) - sum(sizes)])
    spare.zero_()
    for part, out in zip(parts, shares, strict=True):
        part.weights.read("weight", part.outputs, inputs, rows=part.share, columns=columns, out=out)
    return PackedLinear(pack(matrix), range(outputs), weights.dtype) if packed else Linear(matrix)


def _load_bias(parts: Sequence[Projection]) -> Tensor:
    bias = torch.cat([part.weights.read("bias", part.outputs, rows=part.share) for part in parts])
    return bias.float() if bias.is_cpu else bias


def pack(matrix: Tensor) -> Tensor:
    """Rearrange [outputs, inputs] into panels, in place: a panel takes the bytes of its own PANEL rows."""
    count, inputs = len(matrix) // PANEL, matrix.shape[1]
    for group in matrix.view(count, PANEL, inputs).split(max(1, _PACKED_AT_ONCE // max(1, PANEL * inputs))):
        group.view(len(group), inputs, PANEL).copy_(group.clone().transpose(1, 2))
    return matrix.view(count, inputs, PANEL)
