"""The slots of recurrent states, and the snapshots of them that the prefix cache needs."""

from engine.config import BLOCK_SIZE
from engine.scheduling.block_pool import BlockPool
from engine.scheduling.plan import NO_STATE
from engine.scheduling.sequence import Sequence

# A chat template may drop the last few tokens of a prompt, such as an opening <think>, from the next turn's.
_UNSTABLE_END = 8


class StateSlots:
    """A state cannot be wound back, so a prefix is of use only as far as a snapshot of it was kept.

    A step reads a state from one slot and writes it to another wherever the first is a snapshot or is shared with a
    fork, so neither needs a copy.
    """

    def __init__(self, slots: int) -> None:
        self.pool = BlockPool(slots)
        self._sources: dict[Sequence, int] = {}
        self._due: set[bytes] = set()

    def attach(self, sequence: Sequence, cached: int, followed: int) -> None:
        """Start from the snapshot at `computed`.

        Others may branch where its cached KV ends, and where the next in the queue stops following its tokens.
        """
        if sequence.computed:
            slot = self.pool.find(_digest(sequence))
            assert slot is not None
            sequence.state = slot
            self.pool.share(slot)
        near_end = (sequence.length - _UNSTABLE_END) // BLOCK_SIZE * BLOCK_SIZE
        places = {cached, min(followed, near_end), near_end}
        sequence.snapshots = sorted(at for at in places if at > sequence.computed)

    def foresee(self, sequence: Sequence) -> None:
        """Note the snapshot, if any, with which its chunk ends in the step that is being planned."""
        if sequence.snapshots and sequence.snapshots[0] == sequence.computed:
            self._due.add(_digest(sequence))

    def gains_by_waiting(self, sequence: Sequence) -> bool:
        """Whether that step keeps a later snapshot of its tokens. Unlike KV, one can be read only in the next."""
        ahead = sequence.digests[sequence.computed // BLOCK_SIZE : sequence.first_kept // BLOCK_SIZE]
        return not self._due.isdisjoint(ahead)

    def has_snapshot(self, digest: bytes) -> bool:
        return self.pool.find(digest) is not None

    def fork(self, parent: Sequence, child: Sequence) -> None:
        child.state = parent.state
        self.pool.share(child.state)

    def has_room(self, sequence: Sequence) -> bool:
        return self.pool.num_free > 0 or self.pool.references.get(sequence.state) == 1

    def make_writable(self, sequence: Sequence) -> None:
        if self.pool.references.get(sequence.state) == 1 and not self.pool.is_published(sequence.state):
            return
        if self.pool.num_free:
            self._sources[sequence], sequence.state = sequence.state, self.pool.allocate()
        else:  # Losing the snapshot costs less than a preemption.
            self.pool.withdraw(_digest(sequence))

    def take_move(self, sequence: Sequence) -> tuple[int, int]:
        """Its source and target. Call it once the step is chosen, so that no other part of it gets either."""
        source = self._sources.pop(sequence, sequence.state)
        if source not in (sequence.state, NO_STATE):
            self.pool.release(source)
        if sequence.snapshots and sequence.snapshots[0] == sequence.computed:
            del sequence.snapshots[0]
            self._due.discard(_digest(sequence))
            self.pool.publish(_digest(sequence), sequence.state)
        return source, sequence.state

    def free(self, sequence: Sequence) -> None:
        if sequence.state != NO_STATE:
            self.pool.release(sequence.state)
        sequence.state, sequence.snapshots = NO_STATE, []


def _digest(sequence: Sequence) -> bytes:
    return sequence.digests[sequence.computed // BLOCK_SIZE - 1]
