"""Normalisation, fused with the residual sum before it."""

from abc import ABC, abstractmethod

from torch import Tensor

from engine.layers.weights import Weights
from engine.native import ops


class Norm(ABC):
    @abstractmethod
    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        """With a residual, `x` is added to it in place and the sum is normalised."""

    def with_residual(self, x: Tensor, residual: Tensor | None) -> tuple[Tensor, Tensor]:
        """The normalised sum and the sum. With no residual yet, `x` becomes it."""
        return self(x, residual), x if residual is None else residual


class RMSNorm(Norm):
    def __init__(self, weights: Weights | None, size: int, eps: float, *, offset: float = 0.0) -> None:
        self.weight = weights.read("weight", size) if weights else None
        self.eps, self.offset = eps, offset
        self._first: Tensor | None = None

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps, offset=self.offset, residual=residual, first=self._first)

    def after(self, first: "RMSNorm | None") -> "RMSNorm":
        """From now on, `x` passes this norm of the same kind before it joins the residual, in the same kernel."""
        self._first = first.weight if first else None
        return self


class LayerNorm(Norm):
    def __init__(self, weights: Weights | None, size: int, eps: float) -> None:
        self._weight = weights.read("weight", size) if weights else None
        self._bias = weights.read("bias", size) if weights else None
        self._eps = eps

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        return ops.layer_norm(x, self._weight, self._bias, self._eps, residual=residual)
