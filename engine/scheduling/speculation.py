"""Whether a step tries drafts, and how many. No clock has a say, so the same calls always give the same steps."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from itertools import accumulate, takewhile
from operator import eq, mul
from statistics import median_low
from typing import NamedTuple

from engine.scheduling.plan import MOST_DRAFTING, Costs, Limits
from engine.scheduling.sequence import Sequence

# The share of its time that the engine may lose on drafts, and how many steps' worth of past gains it may stake.
_ALLOWANCE, _STAKE = 0.015, 4
# Beyond that it is in debt, and takes a source's chances to this power, which leaves only the surest.
_DOUBT = 6
# A source's own word counts as this many tries, and old tries fade once there are the second number of them.
_FIRST_WEIGHT, _MOST_WEIGHT = 3, 16
# After this many tokens, a sequence whose drafts failed gets another go.
_MEMORY = 96
# A sequence is expected to go on for as long as it has so far, and this many tokens.
_HORIZON = 24
# The engine's first drafts are tried as if they were free to get, so that the counters show what a source is worth.
# That is how many, and the most backlog that may be read for them.
_TRIAL, _TRIAL_BACKLOG = 8, 64


class Source(ABC):
    """Guesses how sequences go on. A wrong guess costs time, and changes no token."""

    costs = Costs()
    """Of one more draft for some sequences."""

    @abstractmethod
    def chances(self, sequence: Sequence, most: int) -> list[float]:
        """For each draft that it could give, how often such a one is right if those before it are.

        They are a few round figures, which each sequence corrects from its own tries.
        """

    @abstractmethod
    def draft(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """Follows `chances`. It may leave a sequence out."""

    @abstractmethod
    def forget(self, sequence: Sequence) -> None: ...

    def backlog(self, sequence: Sequence) -> int:
        """How many of its tokens the source must read, at the cost of a row each, before the first draft."""
        return 0

    def forget_prefixes(self) -> None:  # noqa: B027
        """Of sequences that have ended, if it keeps any."""


@dataclass
class _Record:
    """How one sequence's drafts have fared: for each of the source's chances, a better one and its weight."""

    expires: int
    odds: dict[float, tuple[float, int]] = field(default_factory=dict)

    def learn(self, stated: float, hit: bool) -> None:
        chance, weight = self.odds[stated]
        self.odds[stated] = chance + (hit - chance) / (weight + 1), min(weight + 1, _MOST_WEIGHT)


class _Try(NamedTuple):
    start: int
    drafts: list[int]
    stated: list[float]


class Speculation:
    """Weighs the tokens that drafts should bring against their rows, and keeps an account of how that turned out."""

    def __init__(self, source: Source, most: int, limits: Limits) -> None:
        self.source, self._most, self._limits, self._costs = source, most, limits, limits.costs
        self._records: dict[Sequence, _Record] = {}
        self._stated: dict[Sequence, list[float]] = {}
        self._tries: dict[Sequence, _Try] = {}
        self._batch: list[Sequence] = []
        self._credit = self._rest = 0.0
        self._trial = _TRIAL

    def waits(self, running: Collection[Sequence]) -> bool:
        """Whether to plan nothing until the step in flight is back, since drafts follow from its tokens."""
        if any(each.in_flight and each in running for each in self._tries):
            return True
        if self._tries:
            self._settle()
        if self._rest > 0 or len(running) > MOST_DRAFTING or not any(each.in_flight for each in running):
            return False
        decodes = all(each.computed == len(each.tokens) >= each.prompt_length for each in running)
        if not decodes or not self._choose(list(running)):
            return False
        # Should no drafts come of it, the next such wait must first be earned.
        self._credit, self._rest = self._credit - self._costs.wait, self._costs.wait
        return True

    def wanted(self, batch: list[Sequence], rows: int) -> dict[Sequence, int]:
        """Told of every step and its rows. Returns how many drafts to add for each of its sequences."""
        earned = _ALLOWANCE * (self._costs.step + rows * self._costs.row)
        self._credit, self._rest = min(self._credit + earned, _STAKE * earned / _ALLOWANCE), self._rest - earned
        if not len(batch) == rows <= MOST_DRAFTING:
            return {}
        if not all(each.computed == len(each.tokens) == each.length > each.prompt_length for each in batch):
            return {}
        self._batch = batch
        return self._choose(batch)

    def draft(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """For those of `wanted` that have room for them."""
        spent = self._price(wanted) + self.source.costs.row * sum(map(self.source.backlog, wanted))
        drafts, self._rest = self.source.draft(wanted), 0
        for sequence, tokens in drafts.items():
            stated = self._stated[sequence][: len(tokens)]
            record = self._records.setdefault(sequence, _Record(sequence.length + _MEMORY))
            record.odds = {each: (self._believed(each), _FIRST_WEIGHT) for each in stated} | record.odds
            self._tries[sequence] = _Try(sequence.length, tokens[:], stated)
            spent += len(tokens) * self._costs.of_row(sequence.length)
            self._trial -= len(tokens)
        self._credit -= spent
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self.source.forget(sequence)

    def _choose(self, batch: list[Sequence]) -> dict[Sequence, int]:
        """The depth that gives the most tokens for their time, if any beats a plain step."""
        self._stated = {each: self.source.chances(each, self._room(each)) for each in batch}
        if not median_low(map(len, self._stated.values())):
            return {}
        rows = [self._costs.of_row(each.length) for each in batch]
        reaches = [self._reach(each, row, len(batch)) for each, row in zip(batch, rows, strict=True)]
        backlogs = [self.source.backlog(each) if reach else 0 for each, reach in zip(batch, reaches, strict=True)]
        debts = [
            self.source.costs.row * backlog / _to_come(each) for each, backlog in zip(batch, backlogs, strict=True)
        ]
        plain, best, chosen = self._costs.step + sum(rows), 1 + _ALLOWANCE, {}
        for depth in range(1, max(map(len, reaches)) + 1):
            counts, gains = [min(depth, len(reach)) for reach in reaches], [sum(reach[:depth]) for reach in reaches]
            if len(batch) + sum(counts) > self._limits.drafted_rows:
                break
            wanted = {each: count for each, count in zip(batch, counts, strict=True) if count}
            cost = plain + sum(map(mul, counts, rows))
            if self._trial <= 0 or sum(backlogs) > _TRIAL_BACKLOG:
                cost += self._price(wanted) + sum(debt * (1 + gain) for debt, gain in zip(debts, gains, strict=True))
            if (speed := (plain + self._saving(gains, rows)) / cost) > best:
                best, chosen = speed, wanted
        return chosen

    def _room(self, sequence: Sequence) -> int:
        return min(self._most, sequence.max_length - sequence.length - 1) if sequence.may_draft else 0

    def _reach(self, sequence: Sequence, row: float, sharers: int) -> list[float]:
        """The chance that each draft is accepted, for as long as that is worth its row."""
        record = self._records.get(sequence)
        if record and sequence.length > record.expires and self._credit >= 0:
            record.odds, record.expires = {}, sequence.length + _MEMORY
        odds = record.odds if record else {}
        chances = (odds[each][0] if each in odds else self._believed(each) for each in self._stated[sequence])
        least = row / (row + self._costs.step / sharers)
        return list(takewhile(least.__lt__, accumulate(chances, mul)))

    def _believed(self, stated: float) -> float:
        return stated if self._credit >= 0 else stated**_DOUBT

    def _price(self, wanted: dict[Sequence, int]) -> float:
        """Of getting these drafts, and of the device's wait after their step."""
        costs = self.source.costs
        rows = sum(count * costs.of_row(each.length) for each, count in wanted.items())
        return self._costs.wait + costs.wait + max(wanted.values()) * costs.step + rows

    def _saving(self, gains: Collection[float], rows: Iterable[float]) -> float:
        """Each token gained spares a row. A whole step is spared only if most sequences gain one."""
        return median_low(gains) * self._costs.step + sum(map(mul, gains, rows))

    def _settle(self) -> None:
        gains = dict.fromkeys(self._batch, 0)
        for sequence, (start, drafts, stated) in self._tries.items():
            gains[sequence] = hits = agreeing(drafts, drawn := sequence.tokens[start:])
            if record := self._records.get(sequence):
                for place, chance in enumerate(stated[: min(hits + 1, len(drawn))]):
                    record.learn(chance, place < hits)
        self._credit += self._saving(gains.values(), (self._costs.of_row(each.length) for each in gains))
        self._tries = {}


def _to_come(sequence: Sequence) -> int:
    """The tokens over which the cost of a backlog is spread."""
    return max(1, min(sequence.max_length - sequence.length, sequence.length - sequence.prompt_length + _HORIZON))


def agreeing(one: Iterable[int], other: Iterable[int]) -> int:
    """The length of their common start."""
    return sum(takewhile(bool, map(eq, one, other)))
