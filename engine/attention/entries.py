"""Paged caches of plain vectors, which their readers reach by slot."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from engine.attention.backend import Backend
from engine.attention.batch import Batch
from engine.attention.kv_cache import Cache
from engine.config import BLOCK_SIZE
from engine.native import ops

NO_SLOT = -1


@dataclass(eq=False)
class EntryCache(Cache):
    """One vector for every `ratio` tokens. Every rank holds all of it."""

    size: int
    window: int
    ratio: int = 1
    dtype: torch.dtype | None = None
    may_start_late: bool = False
    entries: Tensor = field(init=False)
    """[blocks, entries in a block, size]. A slot counts through the first two axes."""

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [(BLOCK_SIZE // self.ratio, self.size)]

    def place(self, *tensors: Tensor) -> None:
        (self.entries,) = tensors

    def write(self, values: Tensor, batch: Batch) -> None:
        """`values` has a row for each token. Only that of an entry's last token is kept."""
        slots = batch.slots[self.group][:, None]
        if self.ratio > 1:
            # The entry is cut into a piece for each of its tokens' slots.
            slots = (slots + _steps_back(self.ratio, slots)).masked_fill_((slots + 1) % self.ratio != 0, NO_SLOT)
        pieces = values.view(slots.numel(), 1, -1)
        cache = self.entries.view(len(self.entries), BLOCK_SIZE, 1, -1)
        ops.write_kv(pieces, pieces, cache, cache, slots.flatten())

    def recent(self, batch: Batch, backend: Backend) -> Tensor:
        """[rows, window] slots, which end with the row's own. NO_SLOT stands before a sequence's start."""
        if (key := ("recent", self.group)) not in batch.memo:
            batch.memo[key] = batch.positions.new_empty((len(batch.positions), self.window))
            backend.by_sequence(self._locate, batch, batch.memo[key])
        slots: Tensor = batch.memo[key]
        return slots

    def _locate(self, batch: Batch, out: Tensor) -> None:
        if (key := ("reach", self.window, self.in_tail)) not in batch.memo:
            sequences = sequences_of_rows(batch)[:, None]
            positions = batch.positions[:, None] + _steps_back(self.window, out)
            first = batch.floors[sequences] if self.in_tail and batch.floors is not None else 0
            missing = (positions < first) | (batch.slots[0][:, None] < 0)
            batch.memo[key] = sequences, positions.clamp_(min=0) // BLOCK_SIZE, positions % BLOCK_SIZE, missing
        sequences, blocks, offsets, missing = batch.memo[key]
        torch.add(offsets, batch.tables[self.group][sequences, blocks], alpha=BLOCK_SIZE, out=out)
        out.masked_fill_(missing, NO_SLOT)


def sequences_of_rows(batch: Batch) -> Tensor:
    """Padding counts as part of the last."""
    if "sequences" not in batch.memo:
        rows = torch.arange(len(batch.positions), dtype=torch.int32, device=batch.positions.device)
        batch.memo["sequences"] = torch.searchsorted(batch.query_start[1:-1], rows, right=True, out_int32=True)
    sequences: Tensor = batch.memo["sequences"]
    return sequences


def _steps_back(count: int, like: Tensor) -> Tensor:
    return torch.arange(1 - count, 1, dtype=like.dtype, device=like.device)
