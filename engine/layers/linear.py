"""Matrix products, whole or split over ranks."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.layers.formats.matrix import Matrix
from engine.layers.formats.packed import PackedLinear, pack
from engine.layers.weights import Weights
from engine.native import ops
from engine.native.ops import PANEL


class Projection(NamedTuple):
    weights: Weights
    outputs: int
    share: range
    """The outputs that this rank computes."""


class Linear(Matrix):
    """A plain [outputs, inputs] tensor. The static methods load a matrix in the format that suits it and its device."""

    def product(self, x: Tensor) -> Tensor:
        return (ops.skinny_linear if ops.prefers_skinny(x, self.weight) else F.linear)(x, self.weight, self.bias)

    def gated(self, x: Tensor, kind: ops.Activation) -> Tensor:
        if ops.prefers_skinny(x, self.weight):
            return ops.skinny_linear(x, self.weight, self.bias, gated=kind)
        return super().gated(x, kind)

    def outputs(self, span: slice) -> Matrix:
        return Linear(self.weight[span], None if self.bias is None else self.bias[span], self.summed_over)

    def lookup(self, indices: Tensor) -> Tensor:
        return F.embedding(indices, self.weight)

    @staticmethod
    def whole(weights: Weights, inputs: int, outputs: int) -> Matrix:
        return Linear.split_by_output([Projection(weights, outputs, range(outputs))], inputs, bias=False)

    @staticmethod
    def split_by_output(
        parts: Sequence[Projection], inputs: int, *, bias: bool, padding: int = 0, transient: bool = False
    ) -> Matrix:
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
    def split_by_input(weights: Weights, inputs: int, outputs: int, share: range, *, bias: bool) -> Matrix:
        """Each rank multiplies its share of the inputs, and the ranks' results are summed."""
        parts = [Projection(weights, outputs, range(outputs))]
        linear = _load(parts, inputs, share)
        linear.summed_over = weights.group
        if bias and weights.group.rank == 0:
            linear.bias = _load_bias(parts)
        return linear


def _load(parts: Sequence[Projection], inputs: int, columns: range, padding: int = 0) -> Matrix:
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
