"""Feed-forward blocks, split over ranks by their inner dimension."""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

import torch.nn.functional as F
from torch import Tensor

from engine.errors import ModelError
from engine.layers import linear
from engine.layers.formats.loading import Projection, input_share
from engine.layers.weights import Weights
from engine.native import ops
from engine.native.experts import Gate

_T = TypeVar("_T")

_GATED: dict[str, ops.Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    **{name: partial(ops.activation, kind=kind) for name, kind in _GATED.items()},
}


def activation(name: str) -> Callable[[Tensor], Tensor]:
    """The function that transformers calls `name`."""
    return _named(_PLAIN, name)


def gate_named(name: str, limit: float = 0) -> Gate:
    """A limit of 0 is none."""
    return Gate(_named(_GATED, name), limit or math.inf)


def _named(supported: dict[str, _T], name: str) -> _T:
    if name not in supported:
        raise ModelError(f"The activation {name!r} is not supported. These are: {', '.join(supported)}.")
    return supported[name]


class FeedForward(Protocol):
    """What a layer runs after its attention."""

    @property
    def step_bytes(self) -> int:
        """The size of the matrices that one token goes through."""

    def __call__(self, x: Tensor, /) -> Tensor:
        """A new tensor, already summed over ranks."""


class MLP:
    """Gated when `up` holds two projections, the gate first."""

    def __init__(
        self, up: list[Weights], down: Weights, size: int, inner: int, act: str, *, bias: bool, limit: float = 0
    ) -> None:
        ours = input_share(down, size, inner)
        self._gate = gate_named(act, limit) if len(up) == 2 else None
        self._activation = activation(act)
        parts = [Projection(weights, inner, ours) for weights in up]
        self._up = linear.split_by_output(parts, size, bias=bias, transient=True)
        self._down = linear.split_by_input(down, inner, size, ours, bias=bias)
        self.matrices = [self._up, self._down]
        self.step_bytes = self._up.nbytes + self._down.nbytes

    @classmethod
    def gated(cls, weights: Weights, size: int, inner: int, act: str, *, bias: bool = False) -> "MLP":
        return cls([weights / "gate_proj", weights / "up_proj"], weights / "down_proj", size, inner, act, bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._inner(x))

    def own_part(self, x: Tensor) -> Tensor:
        """This rank's term of the result."""
        return self._down.product(self._inner(x))

    def _inner(self, x: Tensor) -> Tensor:
        if self._gate and self._gate.limit == math.inf:
            return self._up.gated(x, self._gate.activation)
        return (self._gate or self._activation)(self._up(x))
