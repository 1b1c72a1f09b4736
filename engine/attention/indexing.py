"""Which compressed entries each row attends to."""

import math
from bisect import bisect_right
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import accumulate

import torch
from torch import Tensor

from engine.attention.batch import Batch
from engine.attention.entries import NO_SLOT, EntryCache, sequences_of_rows
from engine.native import sparse


@dataclass(frozen=True)
class Search:
    """Scores the entries that a row can see and keeps the best, for a few rows at a time."""

    cache: EntryCache
    """Each of its entries ends with the key that is scored."""
    block: int = 1
    """How many entries make a candidate."""
    nominates: bool = False
    """Whether it fills the candidates, where a later search keeps within them."""

    def __call__(
        self, batch: Batch, queries: Tensor, weights: Tensor, chosen: Tensor, candidates: Tensor | None = None
    ) -> None:
        """Fill `chosen` with slots. A row with too few to choose from gets NO_SLOT among them."""
        keys, table = self.cache.entries[..., -queries.shape[2] :], batch.tables[self.cache.group]
        sequences = sequences_of_rows(batch)
        visible = ((batch.positions + 1) // self.cache.ratio).masked_fill_(batch.slots[0] < 0, 0)
        chosen.fill_(NO_SLOT)
        nominated, limits = (candidates, None) if self.nominates else (None, candidates)
        if nominated is not None:
            nominated.fill_(-1)
        most = math.inf if limits is None else limits.shape[1] * self.block
        for rows, width, alone in self._pieces(batch, sparse.scores_at_once(queries), most):
            within = limits[rows] if limits is not None and width > most else None
            columns = int(min(width + -width % self.block, most))
            owners = sequences[rows][:1] if alone else sequences[rows]
            scores = sparse.index_scores(
                queries[rows], weights[rows], keys, table, owners, visible[rows], within, self.block, columns
            )
            if nominated is not None:
                self._nominate(scores, visible[rows], nominated[rows])
            best, entries = scores.topk(min(chosen.shape[1], columns), sorted=False)
            if within is not None:
                entries = within.gather(1, entries // self.block) * self.block + entries % self.block
            found, per_block = best > -math.inf, keys.shape[1]
            entries *= found
            slots = table[owners[:, None], entries // per_block] * per_block + entries % per_block
            chosen[rows, : slots.shape[1]] = slots.where(found, NO_SLOT)

    def _nominate(self, scores: Tensor, visible: Tensor, out: Tensor) -> None:
        """A block counts as much as its best entry, and the newest is always taken."""
        by_block = scores.unflatten(1, (-1, self.block)).amax(2)
        numbers = torch.arange(by_block.shape[1], device=scores.device)
        by_block.masked_fill_(numbers == (visible[:, None] - 1) // self.block, math.inf)
        best, blocks = by_block.topk(min(out.shape[1], len(numbers)), sorted=False)
        out[:, : blocks.shape[1]] = blocks.where(best > -math.inf, -1)

    def _pieces(self, batch: Batch, room: int, most: float) -> Iterator[tuple[slice, int, bool]]:
        """Some rows, the most entries that one of them sees, and whether they are all of one sequence."""
        ends, lengths, ratio = list(accumulate(batch.query_counts)), batch.key_counts, self.cache.ratio
        step = max(1, room // int(min(max(lengths) // ratio + 1, most)))
        for start in range(0, ends[-1], step):
            stop = min(start + step, ends[-1])
            first, last = bisect_right(ends, start), bisect_right(ends, stop - 1)
            if width := max([*lengths[first:last], lengths[last] - (ends[last] - stop)]) // ratio:
                yield slice(start, stop), width, first == last
