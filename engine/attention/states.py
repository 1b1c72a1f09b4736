"""What recurrent layers keep: tensors of one size for each sequence, however long it is."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor


@dataclass(eq=False)
class RecurrentState:
    """What a layer states. `Batch.states` says which slot holds each sequence's."""

    shapes: list[tuple[int, ...]]
    """Of each float32 tensor, on this rank."""
    tensors: list[Tensor] = field(init=False)
    """[slots, *shape]."""


class StatePool:
    """A slot has room for one sequence's state in every layer."""

    def __init__(self, states: Sequence[RecurrentState], device: torch.device) -> None:
        self._states, self._device = states, device
        self.slot_bytes = sum(math.prod(shape) for state in states for shape in state.shapes) * torch.float32.itemsize
        self.allocate(1)

    def allocate(self, slots: int) -> None:
        """A slot is written before it is read, so on a CPU an unused one costs nothing."""
        for state in self._states:
            state.tensors = [
                torch.empty((slots, *shape), dtype=torch.float32, device=self._device) for shape in state.shapes
            ]
