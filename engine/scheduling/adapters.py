"""LoRA adapters as they travel to the ranks, and the choice of which are held there."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

Kind = Literal["linear", "table", "head"]


class Target(NamedTuple):
    """A matrix that an adapter may change, over all ranks. A table's inputs are its entries."""

    inputs: int
    outputs: int
    kind: Kind
    stored: str
    """Its name in the checkpoint."""


class AdapterRoom(NamedTuple):
    """What a loaded model takes in the way of adapters."""

    slots: int
    max_rank: int
    dtype: str
    targets: Mapping[str, Target]
    idle: frozenset[str] = frozenset()
    """Matrices that are stored and never used."""


@dataclass(frozen=True, eq=False)
class Adapter:
    """It is checked and holds its weights, so nothing that happens to its files matters any more."""

    digest: bytes
    factors: Mapping[str, tuple[NDArray[np.uint8], NDArray[np.uint8]]] = field(repr=False)
    """By target, the bytes of `down[rank, inputs]` and of the scaled `up[rank, outputs]`, in the model's type."""


class AdapterSlots:
    """Steps run in order, so a slot may be loaded anew while a step that reads it is in flight."""

    def __init__(self, count: int) -> None:
        self._count = count
        self._held: dict[bytes, int] = {}  # The longest unused first.
        self._loads: list[tuple[int, Adapter]] = []

    def find(self, adapter: Adapter, busy: Collection[int]) -> int | None:
        """The slot that holds it, or else one that it could have."""
        if adapter.digest in self._held:
            return self._held[adapter.digest]
        if len(self._held) < self._count:
            return len(self._held)
        if len(busy) == self._count:
            return None
        return next(slot for slot in self._held.values() if slot not in busy)

    def take(self, adapter: Adapter, slot: int) -> None:
        if self._held.pop(adapter.digest, None) is None:
            self._held = {digest: other for digest, other in self._held.items() if other != slot}
            self._loads.append((slot, adapter))
        self._held[adapter.digest] = slot

    def take_loads(self) -> list[tuple[int, Adapter]]:
        loads, self._loads = self._loads, []
        return loads
