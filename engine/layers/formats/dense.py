"""Matrices of 16 or 32 bits on a GPU."""

import torch.nn.functional as F
from torch import Tensor

from engine.layers.formats.matrix import Matrix
from engine.native import ops
from engine.native.experts import Gate, Groups, grouped_linear


class DenseMatrix(Matrix):
    def product(self, x: Tensor) -> Tensor:
        return (ops.skinny_linear if ops.prefers_skinny(x, self.weight) else F.linear)(x, self.weight, self.bias)

    def gated(self, x: Tensor, kind: ops.Activation) -> Tensor:
        if ops.prefers_skinny(x, self.weight):
            return ops.skinny_linear(x, self.weight, self.bias, gated=kind)
        return super().gated(x, kind)

    def grouped(self, x: Tensor, groups: Groups, gate: Gate | None) -> Tensor:
        return grouped_linear(x, groups, self.weight, gate)

    def outputs(self, span: slice) -> Matrix:
        return type(self)(self.weight[span], None if self.bias is None else self.bias[span], self.summed_over)

    def lookup(self, indices: Tensor) -> Tensor:
        return F.embedding(indices, self.weight)


class OrderedMatrix(DenseMatrix):
    """One whose product with a row has the same bits among any other rows."""

    def product(self, x: Tensor) -> Tensor:
        return ops.ordered_linear(x, self.weight, self.bias)

    def gated(self, x: Tensor, kind: ops.Activation) -> Tensor:
        return (
            ops.ordered_linear(x, self.weight, None, gated=kind) if self.bias is None else Matrix.gated(self, x, kind)
        )
