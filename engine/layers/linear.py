"""Matrix products, whole or split over ranks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch.nn.functional as F
from torch import Tensor

from engine.distributed.group import Group
from engine.layers.weights import Weights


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
        y = F.linear(x, self.weight, self.bias)
        return self.summed_over.all_reduce(y) if self.summed_over else y

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    def outputs(self, span: slice) -> "Linear":
        """Some of the outputs, over the same memory."""
        return Linear(self.weight[span], None if self.bias is None else self.bias[span], self.summed_over)

    @classmethod
    def whole(cls, weights: Weights, inputs: int, outputs: int) -> "Linear":
        return cls(weights.read("weight", outputs, inputs))

    @classmethod
    def split_by_output(cls, parts: Sequence[Projection], inputs: int, *, bias: bool) -> "Linear":
        """Several projections of one input as a single product, of which each rank computes its shares."""
        sizes = [len(part.share) for part in parts]
        weight = parts[0].weights.empty(sum(sizes), inputs)
        for part, out in zip(parts, weight.split(sizes), strict=True):
            part.weights.read("weight", part.outputs, inputs, rows=part.share, out=out)
        if not bias:
            return cls(weight)
        biases = parts[0].weights.empty(sum(sizes))
        for part, out in zip(parts, biases.split(sizes), strict=True):
            part.weights.read("bias", part.outputs, rows=part.share, out=out)
        return cls(weight, biases)

    @classmethod
    def split_by_input(cls, weights: Weights, inputs: int, outputs: int, share: range, *, bias: bool) -> "Linear":
        """Each rank multiplies its share of the inputs, and the ranks' results are summed."""
        weight = weights.read("weight", outputs, inputs, columns=share)
        adds_bias = bias and weights.group.rank == 0
        return cls(weight, weights.read("bias", outputs) if adds_bias else None, weights.group)
