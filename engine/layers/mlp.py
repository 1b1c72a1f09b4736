"""Feed-forward blocks, split over ranks by their inner dimension."""

from collections.abc import Callable
from functools import partial
from typing import Protocol, TypeVar

import torch.nn.functional as F
from torch import Tensor

from engine.errors import ModelError
from engine.layers.formats.loading import input_share
from engine.layers.linear import Linear, Projection
from engine.layers.weights import Weights
from engine.native import ops

_T = TypeVar("_T")

_GATED: dict[str, ops.Activation] = {
    "silu": "silu",
    "gelu": "gelu",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
}
_PLAIN: dict[str, Callable[[Tensor], Tensor]] = {
    "relu": F.relu,
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_new": partial(F.gelu, approximate="tanh"),
    "gelu_pytorch_tanh": partial(F.gelu, approximate="tanh"),
}


def activation(name: str) -> Callable[[Tensor], Tensor]:
    """The function that transformers calls `name`."""
    return _named(_PLAIN, name)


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

    def __init__(self, up: list[Weights], down: Weights, size: int, inner: int, act: str, *, bias: bool) -> None:
        ours = input_share(down, size, inner)
        self._gate = _named(_GATED, act) if len(up) == 2 else None
        self._activation = activation(act)
        parts = [Projection(weights, inner, ours) for weights in up]
        self._up = Linear.split_by_output(parts, size, bias=bias, transient=True)
        self._down = Linear.split_by_input(down, inner, size, ours, bias=bias)
        self.matrices = [self._up, self._down]
        self.step_bytes = self._up.nbytes + self._down.nbytes

    @classmethod
    def gated(cls, weights: Weights, size: int, inner: int, act: str, *, bias: bool = False) -> "MLP":
        return cls([weights / "gate_proj", weights / "up_proj"], weights / "down_proj", size, inner, act, bias=bias)

    def __call__(self, x: Tensor) -> Tensor:
        return self._down(self._up.gated(x, self._gate) if self._gate else self._activation(self._up(x)))
