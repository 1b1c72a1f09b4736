"""Block tables: growth, sliding windows, prefix hits and copy-on-write."""

import hashlib
from array import array
from bisect import bisect_right
from collections import Counter
from itertools import accumulate

from engine.config import BLOCK_SIZE
from engine.scheduling.block_pool import BlockPool
from engine.scheduling.plan import TailWindows
from engine.scheduling.sequence import Sequence, agreeing
from engine.scheduling.states import StateSlots


def blocks_for(tokens: int) -> int:
    return -(-tokens // BLOCK_SIZE)


def peak_blocks(windows: tuple[int, ...], length: int, chunk: int) -> int:
    """The most blocks that a sequence holds on its way to `length` tokens, `chunk` at a time."""
    whole = blocks_for(length)
    return sum(min(whole, blocks_for(window + chunk - 2) + 1) if window else whole for window in windows)


def _behind(window: int, position: int) -> int:
    """How many leading blocks no query from `position` on can see."""
    return max(0, position - window + 1) // BLOCK_SIZE if window else 0


class BlockManager:
    """Every group of layers draws on one pool, so what a sliding group gives back can serve any other."""

    def __init__(
        self,
        num_blocks: int,
        windows: tuple[int, ...],
        tail: TailWindows | None,
        *,
        prefix_caching: bool,
        num_states: int = 0,
    ) -> None:
        self.pool = BlockPool(num_blocks)
        self.states = StateSlots(num_states) if num_states else None
        self._windows = windows
        self._tail = tail or TailWindows(frozenset(), 0, 0)
        self._slides = any(windows)
        self._prefix_caching = prefix_caching
        self._copies: list[tuple[int, int]] = []
        # A copy holds on to its source until the step is planned, or another copy could be given it to overwrite.
        self._sources: Counter[int] = Counter()

    def attach(self, sequence: Sequence, follower: Sequence | None = None) -> None:
        """Give a sequence its tables, starting with the longest cached prefix. `follower` is the next in the queue."""
        count, matched, found, floor = self._look_up(sequence)
        sequence.borrowed |= count > 0
        sequence.computed = count * BLOCK_SIZE
        sequence.published = count
        sequence.released = [_behind(window, sequence.computed) for window in self._windows]
        if self._tail.groups:
            # A hit that goes past the floor has brought the tail's windows along. Any other has no use for them.
            sequence.floor = 0 if sequence.computed > floor else floor
            for group in self._tail.groups if sequence.floor else ():
                sequence.released[group] = count
        sequence.tables = [array("i", (block or 0 for block in blocks[:count])) for blocks in found]
        self._share(sequence)
        if self.states and self._prefix_caching:
            theirs = self._digests(follower, follower.first_kept // BLOCK_SIZE) if follower else []
            self.states.attach(sequence, matched * BLOCK_SIZE, agreeing(sequence.digests, theirs) * BLOCK_SIZE)

    def uncached(self, sequence: Sequence) -> int:
        """How many of a waiting sequence's tokens it would have to compute."""
        return sequence.length - self._look_up(sequence)[0] * BLOCK_SIZE

    def fork(self, parent: Sequence, child: Sequence) -> None:
        child.computed, child.published, child.borrowed = parent.computed, parent.published, parent.borrowed
        child.tables = [table[:] for table in parent.tables]
        child.released, child.digests = parent.released[:], parent.digests[:]
        child.floor = parent.floor
        self._share(child)
        if self.states:
            self.states.fork(parent, child)

    def extend(self, sequence: Sequence, count: int) -> bool:
        """Make the next `count` positions writable. False means that there is no room."""
        if self.states and not self.states.has_room(sequence):
            return False
        if self._slides:
            self._slide(sequence)
        last = sequence.computed // BLOCK_SIZE
        growth = blocks_for(sequence.computed + count) - len(sequence.tables[0])
        # Only the first write after a fork can land in a shared block.
        shared = []
        if sequence.computed == sequence.prompt_length and sequence.computed % BLOCK_SIZE:
            shared = [t for t in sequence.tables if self.pool.references[t[last]] - self._sources[t[last]] > 1]
        if growth or shared:
            if growth * len(self._windows) + len(shared) > self.pool.num_free:
                return False
            for table in shared:
                source, table[last] = table[last], self.pool.allocate()
                self._copies.append((source, table[last]))
                self._sources[source] += 1
            for table in sequence.tables:
                table.extend(self.pool.allocate() for _ in range(growth))
        if self.states:
            self.states.make_writable(sequence)
        return True

    def resize(self, sequence: Sequence, length: int) -> bool:
        """Take or give back the blocks of drafts, which follow a writable position. False means no room."""
        count = blocks_for(length)
        if (count - len(sequence.tables[0])) * len(self._windows) > self.pool.num_free:
            return False
        for table in sequence.tables:
            while len(table) < count:
                table.append(self.pool.allocate())
            while len(table) > count:
                self.pool.release(table.pop())
        return True

    def publish(self, sequence: Sequence) -> None:
        """Offer newly filled blocks to the prefix cache.

        They may be hit in the very step that fills them, since a layer writes all of its KV before it reads any.
        """
        full = min(sequence.computed, len(sequence.tokens)) // BLOCK_SIZE
        if not self._prefix_caching or full <= sequence.published:
            return
        digests = self._digests(sequence, full)
        settled = blocks_for(sequence.floor + self._tail.unsettled) if sequence.floor else 0
        for group, table in enumerate(sequence.tables):
            first = max(sequence.published, sequence.released[group], settled if group in self._tail.groups else 0)
            for index in range(first, full):
                self.pool.publish((group, digests[index]), table[index])
        sequence.published = full
        if self.states:
            self.states.foresee(sequence)

    def withdraw(self, sequence: Sequence) -> None:
        """Take every prefix of a sequence out of the prefix cache."""
        for digest in sequence.digests:
            for group in range(len(self._windows)):
                self.pool.withdraw((group, digest))
            if self.states:
                self.states.pool.withdraw(digest)

    def forget_prefixes(self) -> None:
        """Empty the prefix cache. Running sequences keep their blocks."""
        self.pool.withdraw_all()
        if self.states:
            self.states.pool.withdraw_all()

    def free(self, sequence: Sequence) -> None:
        # Last block first, so that eviction shortens a cached prefix from its end.
        for table, released in zip(sequence.tables, sequence.released, strict=True):
            for block in reversed(table[released:]):
                self.pool.release(block)
        sequence.tables, sequence.released, sequence.computed = [], [], 0
        if self.states:
            self.states.free(sequence)

    def take_copies(self) -> list[tuple[int, int]]:
        copies, self._copies = self._copies, []
        self._sources.clear()
        for source, _ in copies:
            self.pool.release(source)
        return copies

    def _look_up(self, sequence: Sequence) -> tuple[int, int, list[list[int | None]], int]:
        """The blocks of the hit, those that match even with no recurrent state, each group's finds, and the floor."""
        borrows = self._prefix_caching and sequence.may_borrow
        floor = 0 if sequence.unscored else max(0, sequence.first_kept - self._tail.lead)
        counts, found = self._prefixes(sequence, floor) if borrows else ([], [[] for _ in self._windows])
        kept = (n for n in reversed(counts) if not self.states or self.states.has_snapshot(sequence.digests[n - 1]))
        return next(kept, 0), max(counts, default=0), found, floor

    def _share(self, sequence: Sequence) -> None:
        for table, released in zip(sequence.tables, sequence.released, strict=True):
            for block in table[released:]:
                self.pool.share(block)

    def _slide(self, sequence: Sequence) -> None:
        for group, window in enumerate(self._windows):
            behind = _behind(window, sequence.computed)
            for index in range(sequence.released[group], behind):
                self.pool.release(sequence.tables[group][index])
            sequence.released[group] = max(behind, sequence.released[group])

    def _prefixes(self, sequence: Sequence, floor: int) -> tuple[list[int], list[list[int | None]]]:
        """Each number of leading blocks after which every group finds all that its window can see.

        The tail's groups see nothing before `floor`.
        """
        limit = sequence.first_kept // BLOCK_SIZE
        digests = self._digests(sequence, limit)[:limit]
        found = [[self.pool.find((group, digest)) for digest in digests] for group in range(len(self._windows))]
        counts = list(range(1, limit + 1))
        for group, (blocks, window) in enumerate(zip(found, self._windows, strict=True)):
            excused = floor // BLOCK_SIZE if group in self._tail.groups else 0
            if window:
                misses = list(accumulate((index if block is None else -1 for index, block in enumerate(blocks)), max))
                counts = [n for n in counts if n <= excused or misses[n - 1] < _behind(window, n * BLOCK_SIZE)]
            elif None in blocks:
                del counts[bisect_right(counts, max(excused, blocks.index(None))) :]
        return counts, found

    @staticmethod
    def _digests(sequence: Sequence, count: int) -> list[bytes]:
        """Each covers its block and all before it. A collision would serve one user's KV to another, hence sha256."""
        digests = sequence.digests
        digest = digests[-1] if digests else sequence.salt
        tokens = array("i", sequence.tokens[len(digests) * BLOCK_SIZE : count * BLOCK_SIZE])
        data, size = tokens.tobytes(), tokens.itemsize * BLOCK_SIZE
        for start in range(0, len(data), size):
            digests.append(digest := hashlib.sha256(digest + data[start : start + size]).digest())
        return digests
