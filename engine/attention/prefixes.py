"""Finds the cached blocks that a step's decodes share, and plans how a GPU reads them once.

The sequences' block tables form a tree. Each branch that several follow is cut into pieces: some of those sequences,
and a range of keys. A prefill kernel takes a piece's queries through its keys together, and leaves a record for each.
The decode kernel then reads only a sequence's own keys, and merges its records in the order of their keys.
"""

from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from engine.attention.kv_cache import Cache, LayerCache
from engine.config import BLOCK_SIZE

# A second kernel, and the coarser graphs of such steps, pay once they save each layer this much reading.
WORTH_BYTES = 128 * 2**20
_MAX_DEPTH = 4
_LEAST_BLOCKS = 8
# The prefill kernels' tile, and what starting on a piece costs, in keys.
_TILE_ROWS, _TILE_KEYS, _START_KEYS = 128, 128, 256
_MAX_WAVES, _MAX_CUTS = 3, 64

Tables = Sequence["array[int]"]
"""A sequence's blocks in each KV group."""


class Lines(NamedTuple):
    """A plan, in the order of PrefixLine in csrc/common/arguments.h. On the device each line is padded with zeros."""

    first_members: Sequence[int]
    """This and the next three have an entry for each piece, longest first."""
    member_counts: Sequence[int]
    starts: Sequence[int]
    ends: Sequence[int]
    sequences: Sequence[int]
    """This and the next have one for each member of a piece."""
    records: Sequence[int]
    own_starts: Sequence[int]
    """Each sequence's first key that no piece holds."""
    first_records: Sequence[int]
    """Of each sequence, and then their total."""


class PrefixPlan(NamedTuple):
    lines: Lines
    spare: int

    def size(self, sequences: int) -> int:
        """A length that holds the lines of any plan for this many, so that a graph can take them all."""
        return _MAX_DEPTH * sequences + self.spare


class _Span(NamedTuple):
    members: list[int]
    start: int
    end: int


@dataclass(frozen=True)
class PrefixPlanner:
    groups: tuple[int, ...]
    """The KV groups without a window. Sequences share what they have in common in all of them."""
    worth: int
    """The fewest keys that a plan must save. It is the same on every rank, since a plan changes a step's padding."""
    band: int
    """How many sequences fill a tile."""
    wave: int
    """How many pieces fill the GPU."""

    @classmethod
    def of(cls, caches: Sequence[Cache], ranks: int, multiprocessors: int) -> "PrefixPlanner | None":
        whole = [cache for cache in caches if isinstance(cache, LayerCache) and not cache.window]
        if not whole:
            return None
        return cls(
            groups=tuple({cache.group for cache in whole}),
            worth=WORTH_BYTES * BLOCK_SIZE * ranks // (2 * whole[0].elements),
            band=max(1, _TILE_ROWS // whole[0].group_size),
            wave=max(1, multiprocessors // whole[0].kv_heads),
        )

    def length_to_share(self, sequences: int) -> int:
        """Of a prefix that is sure to get a plan when this many have it."""
        return self.worth // max(1, sequences - 1) + _LEAST_BLOCKS * BLOCK_SIZE

    def plan(self, tables: Sequence[Tables], positions: Sequence[int]) -> PrefixPlan | None:
        """For decodes at these positions, or None if they share too little."""
        if sum(positions) - max(positions, default=0) < self.worth:
            return None
        first = self.groups[0]
        heads = [each[first][_LEAST_BLOCKS - 1] for each in tables if len(each[first]) > _LEAST_BLOCKS]
        if len(set(heads)) == len(heads):
            return None
        full = [position // BLOCK_SIZE for position in positions]
        branches = list(self._branches(tables, full, range(len(tables)), 0, _MAX_DEPTH))
        if sum((len(members) - 1) * (end - start) for members, start, end in branches) < max(1, self.worth):
            return None
        pieces = min((self._cut(branches, waves) for waves in range(1, _MAX_WAVES + 1)), key=self._duration)
        return PrefixPlan(_lines(pieces, len(tables)), _MAX_WAVES * self.wave * self.band + 1)

    def _branches(
        self, tables: Sequence[Tables], full: list[int], members: Sequence[int], start: int, depth: int
    ) -> Iterator[_Span]:
        """Of sequences that agree up to block `start`, and have `full` whole blocks before their new token."""
        ahead, followers = slice(start, start + _LEAST_BLOCKS), defaultdict(list)
        for member in members:
            if full[member] >= ahead.stop:
                followers[b"".join([tables[member][group][ahead] for group in self.groups])].append(member)
        for each in followers.values():
            if len(each) > 1:
                end = min(full[member] for member in each)
                for group in self.groups:
                    end = _common_length([tables[member][group] for member in each], end)
                yield _Span(each, start * BLOCK_SIZE, end * BLOCK_SIZE)
                if depth > 1:
                    yield from self._branches(tables, full, each, end, depth - 1)

    def _cut(self, branches: list[_Span], waves: int) -> list[_Span]:
        """Into pieces of like length, which fill the GPU at most this many times unless the branches alone do."""
        bands = [
            _Span(members[first : first + self.band], start, end)
            for members, start, end in branches
            for first in range(0, len(members), self.band)
        ]
        total, pieces = sum(end - start for _, start, end in bands), list[_Span]()
        for members, start, end in bands:
            cuts = max(1, min((end - start) * waves * self.wave // total, _MAX_CUTS))
            step = -((start - end) // (cuts * _TILE_KEYS)) * _TILE_KEYS
            pieces += (_Span(members, *keys) for keys in pairwise([*range(start, end, step), end]))
        return sorted(pieces, key=lambda piece: piece.start - piece.end)

    def _duration(self, pieces: list[_Span]) -> int:
        return sum(_START_KEYS + end - start for _, start, end in pieces[:: self.wave])


def _common_length(tables: Tables, most: int) -> int:
    # What the first and the last in sorted order have in common, all have.
    differs = np.array(min(tables)[:most]) != np.array(max(tables)[:most])
    return int(differs.argmax()) if differs.any() else most


def _lines(pieces: list[_Span], count: int) -> Lines:
    members, starts, ends = zip(*pieces, strict=True)
    counts = list(map(len, members))
    sequences, each_end = np.concatenate(members), np.repeat(ends, counts)
    own_starts = np.zeros(count, int)
    np.maximum.at(own_starts, sequences, each_end)
    records = np.lexsort((each_end, sequences)).argsort()
    first_records = [0, *np.bincount(sequences, minlength=count).cumsum().tolist()]
    firsts = [0, *accumulate(counts[:-1])]
    return Lines(firsts, counts, starts, ends, sequences.tolist(), records.tolist(), own_starts.tolist(), first_records)
