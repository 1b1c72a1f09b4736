"""Matrices of 16 or 32 bits on a GPU."""

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.layers.formats.matrix import Matrix
from engine.native import ops
from engine.native.experts import Gate, Groups, grouped_linear

# From this many places an expert, torch's grouped product is faster on the GPUs for which it has a kernel of its own.
_MANY_PLACES = 64
_GROUPED_CAPABILITY = (9, 0)


class DenseMatrix(Matrix):
    def product(self, x: Tensor) -> Tensor:
        return (ops.skinny_linear if ops.prefers_skinny(x, self.weight) else F.linear)(x, self.weight, self.bias)

    def gated(self, x: Tensor, kind: ops.Activation) -> Tensor:
        if ops.prefers_skinny(x, self.weight):
            return ops.skinny_linear(x, self.weight, self.bias, gated=kind)
        return super().gated(x, kind)

    def grouped(self, x: Tensor, groups: Groups, gate: Gate | None) -> Tensor:
        if not self._suits_torch(groups.places(x), len(groups.ends)):
            return grouped_linear(x, groups, self.weight, gate)
        y = F.grouped_mm(groups.gather(x), self.weight.unflatten(0, (len(groups.ends), -1)).mT, offs=groups.ends)
        return gate(y) if gate else y

    def outputs(self, span: slice) -> Matrix:
        return DenseMatrix(self.weight[span], None if self.bias is None else self.bias[span], self.summed_over)

    def lookup(self, indices: Tensor) -> Tensor:
        return F.embedding(indices, self.weight)

    def _suits_torch(self, places: int, experts: int) -> bool:
        return (
            places >= _MANY_PLACES * experts
            and self.weight.dtype == torch.bfloat16
            and self.weight.shape[1] % 8 == len(self.weight) // experts % 8 == 0
            and torch.cuda.get_device_capability(self.weight.device) == _GROUPED_CAPABILITY
        )
