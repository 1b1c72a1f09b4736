"""Where a checkpoint keeps each expert: under its number, or as a slice of tensors that hold them all."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from engine.layers.checkpoint import Checkpoint, Scheme
from engine.layers.weights import Weights

_NAMES = ("gate_proj", "up_proj", "down_proj"), ("w1", "w3", "w2")


class ExpertPlaces(NamedTuple):
    gate: Weights
    up: Weights
    down: Weights


def has_separate_experts(weights: Weights) -> bool:
    return (weights / "0").stored


def stored_experts(weights: Weights, count: int) -> list[ExpertPlaces]:
    """In whichever of transformers' layouts is under `weights`."""
    if names := next((names for names in _NAMES if (weights / "0" / names[0]).stored), None):
        return [ExpertPlaces(*(weights / str(index) / name for name in names)) for index in range(count)]
    return fused_experts(weights / "gate_up_proj", weights / "down_proj", count)


def fused_experts(gate_up: Weights, down: Weights, count: int) -> list[ExpertPlaces]:
    """An expert's gate comes first."""
    return list(map(ExpertPlaces, *(slices(part, count) for part in (*gate_up.split(2), down))))


def slices(weights: Weights, count: int) -> list[Weights]:
    """Each expert's projection, of a tensor that is stored as [experts, outputs, inputs]."""
    return [replace(weights, checkpoint=_Slice(weights.checkpoint, index, count)) for index in range(count)]


@dataclass(frozen=True)
class _Slice:
    """Shows one expert as an ordinary projection, whatever its number format."""

    whole: Checkpoint
    index: int
    count: int

    @property
    def is_quantised(self) -> bool:
        return self.whole.is_quantised

    def stored_name(self, name: str) -> str:
        return self.whole.stored_name(self._stored(name))

    def has_prefix(self, prefix: str) -> bool:
        return self.whole.has_prefix(self._stored(prefix))

    def dtype(self, name: str) -> torch.dtype:
        return self.whole.dtype(self._stored(name))

    def describe(self, name: str) -> Tensor | None:
        stored = self.whole.describe(self._stored(name))
        return None if stored is None else stored.new_empty(stored.shape[1:])

    def scheme(self, layer: str) -> Scheme | None:
        return self.whole.scheme(layer)

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...], out: Tensor) -> None:
        self.whole.read(
            self._stored(name), (self.count, *shape), (slice(self.index, self.index + 1), *index), out[None]
        )

    def equal(self, first: str, second: str) -> bool:
        return self.whole.equal(self._stored(first), self._stored(second))

    def skip(self, prefix: str) -> None:
        self.whole.skip(self._stored(prefix))

    def _stored(self, name: str) -> str:
        """transformers 5 calls `down_proj.weight` plain `down_proj`, and its `weight_scale` `down_proj_scale`."""
        layer, _, tensor = name.rpartition(".")
        if not tensor or self.whole.has_prefix(f"{layer}."):
            return name
        return layer + f"_{tensor}".removeprefix("_weight")
