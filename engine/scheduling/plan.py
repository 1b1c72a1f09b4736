"""The messages between the scheduler and the ranks."""

from array import array
from bisect import bisect_left
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from engine.common.sampling_params import SamplingParams
from engine.scheduling.adapters import Adapter, AdapterRoom

NO_TOKEN = -1
"""What is drawn from logits that hold NaN or an infinity."""
NO_ADAPTER = -1
NO_STATE = -1
MOST_DRAFTING = 32
"""A step of more sequences tries no drafts, and spends no time on weighing them."""


class TailWindows(NamedTuple):
    """What the trim must know of a tail that keeps windows of its own, which the rows before a kept row must fill."""

    groups: frozenset[int]
    """Those that the tail writes."""
    lead: int
    """How many rows before the first kept row go through the tail."""
    unsettled: int
    """For how many rows from such a start the tail's caches may differ from those of a full pass."""


class Costs(NamedTuple):
    """The times of a decode step's parts, each as the bytes that a rank's memory delivers meanwhile."""

    step: float = 0
    """What all its rows share."""
    row: float = 0
    key: float = 0
    """For each position that a row attends to, in each of the `windows`."""
    windows: tuple[int, ...] = ()
    wait: float = 0
    """How long the device idles when a step cannot be planned until the one before is back."""

    def of_row(self, length: int) -> float:
        return self.row + self.key * sum([min(window or length, length) for window in self.windows])


class Limits(NamedTuple):
    """What a loaded model can take."""

    vocab_size: int
    max_model_len: int
    max_num_seqs: int
    max_num_batched_tokens: int
    num_blocks: int
    windows: tuple[int, ...]
    """One for each group of layers that shares a block table; 0 is full attention."""
    steps_in_flight: int
    """2 where the device runs one step while the next is planned."""
    step_bytes: int = 0
    """The weights that every step reads from one device's memory."""
    adapters: AdapterRoom | None = None
    tail: TailWindows | None = None
    num_states: int = 0
    """Slots for sequences' recurrent states, if the model has any."""
    drafted_rows: int = 0
    """The most rows of a step that tries drafts."""
    costs: Costs = Costs()
    draft: "Limits | None" = None
    """Those of the draft model."""
    batch_invariant: bool = False
    """What the option came to, for this model and device."""


class Chunk(NamedTuple):
    """Consecutive tokens of one sequence."""

    tokens: list[int]
    """`~i` stands for the token of the previous step's draw `i`, which only the ranks know yet."""
    start: int
    tables: "list[array[int]]"
    kept: int
    """How many of its last rows need logits."""
    adapter: int = NO_ADAPTER
    """The slot of its adapter."""
    floor: int | None = None
    """With `TailWindows`, the sequence's first position to go through the tail."""
    states: tuple[int, int] | None = None
    """The slot that its recurrent state comes from, or NO_STATE at its start, and the slot that it goes to."""

    @property
    def tail_rows(self) -> int:
        """How many of its last rows the model's tail needs."""
        if self.floor is None:
            return self.kept
        return max(0, len(self.tokens) - max(0, self.floor - self.start))


class Draw(NamedTuple):
    """One token to sample."""

    params: SamplingParams
    seed: int = 0
    banned: frozenset[int] = frozenset()
    history: "tuple[array[int], int] | None" = None
    """For penalties, to start their counts from: the tokens so far, and how many of them are the prompt."""
    penalty_slot: int = -1
    """Where the ranks keep those counts, so that later draws need no history; or -1."""


class Scoring(NamedTuple):
    """Prompt tokens whose log-probabilities are wanted, from consecutive kept rows."""

    row: int
    targets: list[int]
    top: int


@dataclass
class Plan:
    """One step. Chunks of one token come first, and among those, the ones with the same adapter are adjacent.

    Each draft is such a chunk, so a step that tries some is a step of decodes to the ranks.
    """

    chunks: list[Chunk] = field(default_factory=list)
    draws: list[Draw] = field(default_factory=list)
    draw_rows: list[int] = field(default_factory=list)
    """Each draw's row, counted among the step's kept rows."""
    scorings: list[Scoring] = field(default_factory=list)
    copies: list[tuple[int, int]] = field(default_factory=list)
    """Source and destination blocks, copied before anything is written."""
    masked: bool = False
    """The draws wait for `Masks`, which depend on the tokens of the step before. The model need not."""
    loads: list[tuple[int, Adapter]] = field(default_factory=list)
    """Adapters to put into these slots first."""


class Masks(NamedTuple):
    """The tokens that some of a step's draws may choose from."""

    draws: list[int]
    """In rising order."""
    bits: NDArray[np.uint8]
    """A row for each, with token 0 in the lowest bit."""

    def part(self, start: int, count: int) -> "Masks":
        """Those of `count` draws from `start` on, counted from there."""
        first, end = bisect_left(self.draws, start), bisect_left(self.draws, start + count)
        return Masks([draw - start for draw in self.draws[first:end]], self.bits[first:end])


class Score(NamedTuple):
    """A token's log-probability and rank, and the likeliest tokens with theirs. NaN unless all logits are finite."""

    logprob: float
    rank: int
    top: list[tuple[int, float]]


class StepResult(NamedTuple):
    tokens: list[int]
    """One a draw, which may be NO_TOKEN."""
    token_scores: list[Score]
    """One for each draw that asked for log-probabilities."""
    prompt_scores: list[Score]
    """One for each target of each scoring."""
