"""The scheduler's view of one completion."""

import hashlib
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from itertools import takewhile
from operator import eq

from engine.common.sampling_params import SamplingParams
from engine.scheduling.adapters import Adapter
from engine.scheduling.plan import NO_ADAPTER, NO_STATE, Draw


@dataclass(eq=False, slots=True)
class Sequence:
    tokens: list[int]
    """The prompt, then every sampled token that has come back."""
    params: SamplingParams
    max_length: int
    end_tokens: frozenset[int] = frozenset()
    index: int = 0
    forks: "list[Sequence]" = field(default_factory=list)
    """The request's other completions, which branch off once this one's prompt is computed."""
    banned: frozenset[int] = frozenset()
    """Tokens that are never drawn."""
    banned_first: frozenset[int] = frozenset()
    """Tokens that cannot start the output."""
    salt: bytes = b""
    """Only sequences with the same salt share cached blocks."""
    adapter: Adapter | None = None
    may_draft: bool = True
    first_seed: int = 0
    """Each draw takes the next seed, so that no batch, draft or preemption can shift a request's random stream."""
    prompt_length: int = field(init=False)
    unscored: int = field(default=0, init=False)
    """How many of the prompt's last tokens still need their log-probabilities."""
    cached_tokens: int | None = field(default=None, init=False)
    """The prefix hit at its first admission."""
    uncached: int = field(default=0, init=False)
    """While it waits behind a long prompt: its tokens that the prefix cache lacked when that was looked up."""
    may_borrow: bool = field(default=True, init=False)
    borrowed: bool = field(default=False, init=False)
    """Whether it has taken KV from the prefix cache."""
    held: bool = field(default=False, init=False)
    """It waits for a mask, and is passed over."""

    computed: int = field(default=0, init=False)
    """Positions whose KV is written, or will be by a step already planned."""
    length: int = field(init=False)
    """`tokens`, and the draws that are planned and have not come back."""
    last_draw: int = field(default=0, init=False)
    drafts: list[int] = field(default_factory=list, init=False)
    """Guesses at the draws in flight, all but the last. They count in `computed`, and each has a draw that follows."""
    penalty_slot: int = field(default=-1, init=False)
    """While it runs with penalties, where the ranks count its tokens."""
    plain_draw: Draw | None = field(default=None, init=False)
    """Set where every draw is alike."""

    adapter_slot: int = field(default=NO_ADAPTER, init=False)
    arrival: int = field(default=0, init=False)
    gate: int = field(default=0, init=False)
    """Once it has found no slot for its adapter: the arrival from which on nobody who needs a slot may overtake it."""

    tables: "list[array[int]]" = field(default_factory=list, init=False)
    """For each group of layers, the block of every BLOCK_SIZE positions."""
    released: list[int] = field(default_factory=list, init=False)
    """For each group, how many leading entries fell behind the window. Those are stale."""
    floor: int | None = field(default=None, init=False)
    """With `TailWindows`, the first position that the tail's groups hold."""
    digests: list[bytes] = field(default_factory=list, init=False)
    published: int = field(default=0, init=False)
    """How many leading blocks were offered to the prefix cache."""
    state: int = field(default=NO_STATE, init=False)
    """In a recurrent model, the slot of its state at `computed`."""
    snapshots: list[int] = field(default_factory=list, init=False)
    """The positions ahead, in order, at which a chunk must end so that its state can be kept."""

    def __post_init__(self) -> None:
        self.prompt_length = self.length = len(self.tokens)
        if self.params.seed is not None:
            digest = hashlib.blake2b(repr((self.params.seed, self.index)).encode(), digest_size=8).digest()
            self.first_seed = int.from_bytes(digest, "little") >> 1
        if self.params.greedy and not (self.params.min_tokens or self.params.penalised or self.banned_first):
            self.plain_draw = Draw(self.params, banned=self.banned)
        if self.params.prompt_logprobs is not None and self.index == 0:
            self.unscored = self.prompt_length - 1

    def afresh(self, scored: int) -> "Sequence":
        """A successor that has no step in flight and takes no cached KV. `scored` prompt tokens need no score."""
        successor = replace(self, tokens=self.tokens[: self.prompt_length])
        successor.tokens, successor.length = self.tokens, len(self.tokens)
        successor.unscored = min(successor.unscored, self.prompt_length - scored)
        successor.may_borrow, successor.cached_tokens = False, 0
        return successor

    def seed_at(self, position: int) -> int:
        return self.first_seed + position - self.prompt_length

    def next_chunk(self, budget: int) -> int:
        """How many tokens it can take in one step."""
        return min(budget, (self.snapshots[0] if self.snapshots else self.length) - self.computed)

    @property
    def in_flight(self) -> bool:
        return self.length > len(self.tokens)

    @property
    def first_kept(self) -> int:
        """The first position whose logits are still needed."""
        return self.prompt_length - 1 - self.unscored if self.unscored else self.length - 1


def agreeing(one: Iterable[object], other: Iterable[object]) -> int:
    """The length of their common start."""
    return sum(takewhile(bool, map(eq, one, other)))
