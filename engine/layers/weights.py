"""How layers read their weights."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor

from engine.layers.adapters import Adapters, TargetShare, target_name
from engine.layers.checkpoint import Checkpoint
from engine.layers.runtime import Runtime
from engine.scheduling.adapters import Kind, Target


@dataclass(frozen=True)
class Weights:
    """A place in a checkpoint, and how to read it. `weights / "mlp"` goes one level down."""

    checkpoint: Checkpoint
    runtime: Runtime
    device: torch.device
    dtype: torch.dtype
    prefix: str = ""
    transposed: bool = False
    """Matrices are stored as [inputs, outputs]."""
    part: tuple[int, int] = (0, 1)
    """This projection is part `i` of `n` equal ones that are stored as one."""
    adapters: Adapters | None = None

    def __truediv__(self, name: str) -> "Weights":
        return replace(self, prefix=f"{self.prefix}{name}." if name else self.prefix)

    def first_of(self, *names: str) -> "Weights":
        """The level that this checkpoint uses, where several are in circulation."""
        return self / next((name for name in names if (self / name).stored), names[0])

    @property
    def stored(self) -> bool:
        return self.checkpoint.has_prefix(self.prefix)

    def skip(self) -> None:
        self.checkpoint.skip(self.prefix)
        if self.adapters:
            self.adapters.skip(self.prefix)

    def target(
        self, kind: Kind, inputs: int, outputs: int, ours: range, stored: "Weights | None" = None
    ) -> TargetShare:
        """This place as an adapter names it. A tied matrix is `stored` in another."""
        index, parts = self.part
        whole = Target(inputs, parts * outputs, kind, self.checkpoint.stored_name((stored or self).prefix + "weight"))
        return TargetShare(
            target_name(self.prefix), whole, range(index * outputs + ours.start, index * outputs + ours.stop)
        )

    def split(self, parts: int) -> list["Weights"]:
        return [replace(self, part=(index, parts)) for index in range(parts)]

    @property
    def matrix_dtype(self) -> torch.dtype:
        """The type to keep this place's matrix in. The CPU widens 16-bit weights as it goes, which loses nothing."""
        if self.device.type != "cpu" or self.dtype != torch.float32:
            return self.dtype
        stored = self.checkpoint.dtype(self.prefix + "weight")
        return stored if stored.itemsize == 2 else self.dtype

    def empty(self, *shape: int) -> Tensor:
        return torch.empty(shape, dtype=self.dtype, device=self.device)

    def read(
        self,
        name: str,
        *shape: int,
        rows: range | None = None,
        columns: range | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Load a vector or an [outputs, inputs] matrix, or only some of its rows or columns."""
        spans = [range(size) if span is None else span for size, span in zip(shape, (rows, columns), strict=False)]
        out = self.empty(*map(len, spans)) if out is None else out
        offset = self.part[0] * shape[0]
        stored = (self.part[1] * shape[0], *shape[1:])
        index = (slice(offset + spans[0].start, offset + spans[0].stop), *(slice(s.start, s.stop) for s in spans[1:]))
        if self.transposed:
            self.checkpoint.read(self.prefix + name, stored[::-1], index[::-1], out.t())
        else:
            self.checkpoint.read(self.prefix + name, stored, index, out)
        return out
