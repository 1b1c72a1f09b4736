"""What the runner needs of a model."""

from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from torch import Tensor

from engine.attention.batch import Batch
from engine.attention.kv_cache import Cache
from engine.attention.states import RecurrentState


class Model(Protocol):
    cpu_replays: bool
    """Whether a decode step's shapes are the same at every length, so that it can be recorded on the CPU."""
    gpu_graphs: bool
    """Whether a step runs without waiting for the GPU, so that a graph can hold it."""

    @property
    def caches(self) -> Sequence[Cache]: ...

    @property
    def states(self) -> Sequence[RecurrentState]: ...

    @property
    def step_bytes(self) -> int:
        """The size of the matrices that one token goes through."""

    def whole(self, batch: Batch) -> Tensor:
        """Cache every row, and return the head's input for each."""

    def logits(self, hidden: Tensor) -> Tensor:
        """Valid until the model next runs, or is next asked for logits."""


@runtime_checkable
class SplitModel(Model, Protocol):
    """One that can be trimmed: a trunk for every row, and a tail for those whose logits are wanted."""

    @property
    def tail_caches(self) -> Sequence[Cache]: ...

    def trunk(self, batch: Batch) -> Sequence[Tensor]: ...

    def tail(self, batch: Batch, *state: Tensor) -> Tensor: ...
