"""What every weight format offers."""

from abc import ABC, abstractmethod
from dataclasses import dataclass

from torch import Tensor

from engine.distributed.group import Group
from engine.native import ops
from engine.native.experts import Gate, Groups, PairedGate


@dataclass(eq=False)
class Matrix(ABC):
    """One rank's share of an [outputs, inputs] matrix."""

    weight: Tensor
    """In the format's own layout."""
    bias: Tensor | None = None
    """Float32 on the CPU, and of the model's type on a GPU."""
    summed_over: Group | None = None

    def __call__(self, x: Tensor) -> Tensor:
        y = self.product(x)
        return self.summed_over.all_reduce(y) if self.summed_over else y

    @abstractmethod
    def product(self, x: Tensor) -> Tensor:
        """`x` times this rank's share, plus the bias."""

    def gated(self, x: Tensor, kind: ops.Activation) -> Tensor:
        """The activation of the first half of the outputs, times the second half."""
        return ops.gated_activation(self(x), kind)

    def grouped(self, x: Tensor, groups: Groups, gate: Gate | None) -> Tensor:
        """With this as experts' matrices one below the other, each place's product with that of its own expert."""
        raise NotImplementedError(f"A {type(self).__name__} cannot hold experts.")

    def grouped_with_bias(self, x: Tensor, groups: Groups, bias: Tensor, gate: PairedGate | None) -> Tensor:
        """Likewise. `bias` is [experts, outputs], and is added before the gate."""
        y = self.grouped(x, groups, None)
        y += bias[groups.owners(len(y))]
        return gate(y) if gate else y

    @property
    def nbytes(self) -> int:
        return self.weight.nbytes

    @abstractmethod
    def outputs(self, span: slice) -> "Matrix":
        """Some of the outputs, over the same memory."""

    @abstractmethod
    def lookup(self, indices: Tensor) -> Tensor:
        """These rows of the weight."""
