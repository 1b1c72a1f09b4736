"""Whether a step tries drafts, and how many. No clock has a say, so the same calls always give the same steps."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field

from engine.scheduling.plan import MOST_DRAFTING, Costs, Limits
from engine.scheduling.sequence import Sequence, agreeing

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


class DraftSource(ABC):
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


@dataclass(slots=True)
class _Record:
    """How one sequence's drafts have fared: for each of the source's chances, a better one and its weight."""

    expires: int
    odds: dict[float, tuple[float, int]] = field(default_factory=dict)


@dataclass(slots=True)
class _Offer:
    """What the source has for one sequence in one step."""

    sequence: Sequence
    start: int
    stated: list[float]
    row: float
    """The cost of each of its rows."""
    source_row: float = 0
    backlog: int = 0
    chances: list[float] = field(default_factory=list)
    """As far as they are worth a row."""
    drafts: list[int] = field(default_factory=list)


class Speculation:
    """Weighs the tokens that drafts should bring against their rows, and keeps an account of how that turned out.

    A GPU idles while it does, hence the plain loops.
    """

    def __init__(self, source: DraftSource, most: int, limits: Limits) -> None:
        self.source, self._most, self._limits, self._costs = source, most, limits, limits.costs
        self._records: dict[Sequence, _Record] = {}
        self._offers: list[_Offer] = []
        self._tried: list[Sequence] = []
        self._credit = self._rest = 0.0
        self._trial = _TRIAL

    def waits(self, running: Collection[Sequence]) -> bool:
        """Whether to plan nothing until the step in flight is back, since drafts follow from its tokens."""
        if any(each.in_flight and each in running for each in self._tried):
            return True
        if self._tried:
            self._settle()
        if self._rest > 0 or len(running) > MOST_DRAFTING or not any(each.in_flight for each in running):
            return False
        decodes = all(each.computed == len(each.tokens) >= each.prompt_length for each in running)
        if not decodes or not self._choose(running):
            return False
        # Should no drafts come of it, the next such wait must first be earned.
        self._credit, self._rest = self._credit - self._costs.wait, self._costs.wait
        return True

    def wanted(self, batch: Collection[Sequence], rows: int) -> dict[Sequence, int]:
        """Told of every step and its rows. Returns how many drafts to add for each of its sequences."""
        earned = _ALLOWANCE * (self._costs.step + rows * self._costs.row)
        self._credit, self._rest = min(self._credit + earned, _STAKE * earned / _ALLOWANCE), self._rest - earned
        if not len(batch) == rows <= MOST_DRAFTING:
            return {}
        if not all(each.computed == len(each.tokens) == each.length > each.prompt_length for each in batch):
            return {}
        depth = self._choose(batch)
        return {offer.sequence: min(depth, len(offer.chances)) for offer in self._offers if depth and offer.chances}

    def draft(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """For those of `wanted` that have room for them."""
        drafts, costs = self.source.draft(wanted), self.source.costs
        self._tried, self._rest = list(drafts), 0
        self._credit -= self._costs.wait + costs.wait + max(wanted.values()) * costs.step
        for offer in self._offers:
            if offer.sequence in wanted:
                offer.drafts = drafts.get(offer.sequence, [])[:]
                self._credit -= len(offer.drafts) * (offer.row + offer.source_row) + offer.backlog * costs.row
                self._trial -= len(offer.drafts)
        return drafts

    def forget(self, sequence: Sequence) -> None:
        self._records.pop(sequence, None)
        self.source.forget(sequence)

    def _choose(self, batch: Collection[Sequence]) -> int:
        """The depth that gives the most tokens for their time, or 0 if none beats a plain step."""
        offers = self._offers = [self._offer(each, len(batch)) for each in batch]
        depths = [len(offer.chances) for offer in offers]
        if not _most_have(depths):
            return 0
        costs, source = self._costs, self.source.costs
        pays = self._trial <= 0 or sum([offer.backlog for offer in offers]) > _TRIAL_BACKLOG
        # A backlog is paid off by the tokens that are still to come.
        debts = [pays * offer.backlog and offer.backlog * source.row / _to_come(offer.sequence) for offer in offers]
        worth = costs.step + sum([offer.row for offer in offers])
        cost, rows = worth + sum(debts) + pays * (costs.wait + source.wait), len(offers)
        reaches, gains, best, chosen = [1.0] * len(offers), [0.0] * len(offers), 1 + _ALLOWANCE, 0
        for depth in range(max(depths)):
            cost += pays * source.step
            for place, offer in enumerate(offers):
                if depth < depths[place]:
                    reach = reaches[place] = reaches[place] * offer.chances[depth]
                    gains[place] += reach
                    worth += reach * offer.row
                    cost += offer.row + pays * offer.source_row + reach * debts[place]
                    rows += 1
            if rows > self._limits.drafted_rows:
                break
            if (speed := (worth + _most_have(gains) * costs.step) / cost) > best:
                best, chosen = speed, depth + 1
        return chosen

    def _offer(self, sequence: Sequence, sharers: int) -> _Offer:
        length = sequence.length
        room = min(self._most, sequence.max_length - length - 1) if sequence.may_draft else 0
        offer = _Offer(sequence, length, self.source.chances(sequence, room), self._costs.of_row(length))
        record = self._records.get(sequence)
        if not record or (length > record.expires and self._credit >= 0):
            record = self._records[sequence] = _Record(length + _MEMORY)
        reach, least, doubt = (
            1.0,
            offer.row / (offer.row + self._costs.step / sharers),
            1 if self._credit >= 0 else _DOUBT,
        )
        for stated in offer.stated:
            chance = record.odds[stated][0] if stated in record.odds else stated**doubt
            if (reach := reach * chance) <= least:
                break
            offer.chances.append(chance)
        if offer.chances:
            offer.source_row, offer.backlog = self.source.costs.of_row(length), self.source.backlog(sequence)
        return offer

    def _settle(self) -> None:
        """Each token gained spares a row, and a whole step is spared only if most sequences gain one."""
        gains = []
        for offer in self._offers:
            drawn = offer.sequence.tokens[offer.start :]
            gains.append(hits := agreeing(offer.drafts, drawn))
            self._credit += hits * offer.row
            if record := self._records.get(offer.sequence):
                for place in range(min(hits + 1, len(offer.drafts), len(drawn))):
                    chance, weight = record.odds.get(offer.stated[place]) or (offer.chances[place], _FIRST_WEIGHT)
                    chance += ((place < hits) - chance) / (weight + 1)
                    record.odds[offer.stated[place]] = chance, min(weight + 1, _MOST_WEIGHT)
        self._credit += _most_have(gains) * self._costs.step
        self._tried = []


def _most_have(amounts: Iterable[float]) -> float:
    """The lower median."""
    ordered = sorted(amounts)
    return ordered[(len(ordered) - 1) // 2]


def _to_come(sequence: Sequence) -> int:
    """The tokens over which the cost of a backlog is spread."""
    return max(1, min(sequence.max_length - sequence.length, sequence.length - sequence.prompt_length + _HORIZON))
