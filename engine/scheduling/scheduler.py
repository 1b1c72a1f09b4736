"""Continuous batching: first come, first served, with chunked prefill and preemption by recomputation."""

import itertools
import math
from array import array
from collections import OrderedDict
from collections.abc import Iterator
from dataclasses import dataclass, field

from engine.config import BLOCK_SIZE
from engine.scheduling.adapters import AdapterSlots
from engine.scheduling.block_manager import BlockManager, peak_blocks
from engine.scheduling.plan import NO_ADAPTER, Chunk, Draw, Limits, Plan, Scoring
from engine.scheduling.sequence import Sequence
from engine.scheduling.speculation import Speculation

# How far a step looks past sequences that wait for an adapter's slot, or for their turn to be read at length.
_MOST_OVERTAKEN = 1024
# How many waiting tokens a long prompt's step hashes, to learn how much of them is cached.
_MOST_LOOKED_UP = 2**18
# About the position from which attention costs a token more than the rest of a model does.
_DOUBLE_COST = 24_000
SHARE = 0.75
"""The part of the engine that one request may keep while others wait."""


@dataclass
class Counters:
    prompt_tokens: int = 0
    cached_prompt_tokens: int = 0
    preemptions: int = 0
    drafted_tokens: int = 0
    accepted_tokens: int = 0


@dataclass
class Step:
    """A plan, with the sequence behind each of its draws and scorings. One with drafts has several draws in a row."""

    plan: Plan = field(default_factory=Plan)
    drawn: list[Sequence] = field(default_factory=list)
    scored: list[Sequence] = field(default_factory=list)


class Scheduler:
    """`schedule` may run one step ahead of `advance`."""

    def __init__(
        self,
        limits: Limits,
        *,
        prefix_caching: bool,
        counters: Counters | None = None,
        speculation: Speculation | None = None,
    ) -> None:
        self.limits, self.speculation = limits, speculation
        self.blocks = BlockManager(
            limits.num_blocks,
            limits.windows,
            limits.tail,
            prefix_caching=prefix_caching,
            num_states=limits.num_states,
        )
        self.counters = counters or Counters()
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}
        self._free_penalty_slots: list[int] = []
        self._new_penalty_slots = itertools.count()
        self._adapters = AdapterSlots(limits.adapters.slots if limits.adapters else 0)
        self._arrivals = itertools.count(1)

    def add(self, sequence: Sequence) -> None:
        sequence.arrival = next(self._arrivals)
        self.waiting[sequence] = None

    def add_first(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def advance(self, sequence: Sequence, token: int) -> None:
        """Record the token of a draw. If it is not the draft, the sequence's later draws are no longer in flight."""
        sequence.tokens.append(token)
        if sequence.drafts and sequence.drafts[0] == token:
            del sequence.drafts[0]
            self.counters.accepted_tokens += 1
        elif sequence.drafts:
            self._drop_drafts(sequence, len(sequence.drafts))
        if not len(sequence.tokens) % BLOCK_SIZE:
            self.blocks.publish(sequence)

    def finish(self, sequence: Sequence) -> None:
        """Steps run in order, so its blocks and slot may be handed on while one that uses them is in flight."""
        self.waiting.pop(sequence, None)
        self.running.pop(sequence, None)
        self.blocks.free(sequence)
        self._free_penalty_slot(sequence)
        if self.speculation:
            self.speculation.forget(sequence)

    def take_back(self, sequence: Sequence) -> None:
        """Forget its last draw in the newest step. If that is its only one there, hold it."""
        if sequence.drafts:
            self._drop_drafts(sequence, 1)
        else:
            sequence.length -= 1
            sequence.held = True
            self._preempt(sequence)

    def reset_prefix_cache(self) -> None:
        self.blocks.forget_prefixes()
        if self.speculation:
            self.speculation.source.forget_prefixes()

    def set_aside(self, sequences: list[Sequence]) -> None:
        """If others wait, these leave their seats and blocks, and go to the end of the queue."""
        if sequences and not all(each.held for each in self.waiting):
            for sequence in filter(self.running.__contains__, sequences):
                self._preempt(sequence)
                self.waiting.move_to_end(sequence)

    def schedule(self) -> Step | None:
        """Plan the next step, or return None when nothing can run until an earlier one is back."""
        if self.speculation and self.speculation.waits(self.running):
            return None
        self._make_way()
        budget = self.limits.max_num_batched_tokens
        preemptions = self.counters.preemptions
        chosen: list[tuple[Sequence, int]] = []
        for sequence in list(self.running):
            if not budget or sequence not in self.running:
                break
            if sequence.held or (sequence.length >= sequence.max_length and sequence.in_flight):
                continue
            count = sequence.length - sequence.computed
            mid_block = 0 < sequence.computed % BLOCK_SIZE < BLOCK_SIZE - 1
            if count == 1 and mid_block and sequence.computed > sequence.prompt_length:
                # The commonest case by far needs nothing of the block manager, and this loop is the host's main cost.
                sequence.computed += 1
                chosen.append((sequence, 1))
                budget -= 1
                continue
            count = sequence.next_chunk(self._share(sequence, budget))
            while sequence in self.running and not self.blocks.extend(sequence, count):
                self._preempt(next(reversed(self.running)))
            if sequence in self.running:
                chosen.append(self._take(sequence, count))
                budget -= count
        if preemptions == self.counters.preemptions:
            chosen += self._admit(budget)
        if chosen and self.speculation:
            self._add_drafts(self.speculation, chosen)
        return self._step(chosen) if chosen else None

    def _add_drafts(self, speculation: Speculation, chosen: list[tuple[Sequence, int]]) -> None:
        """They take only blocks that are free, and so preempt nobody."""
        batch, counts = zip(*chosen, strict=True)
        wanted = speculation.wanted(batch, sum(counts))
        if wanted := {each: n for each, n in wanted.items() if self.blocks.resize(each, each.computed + n)}:
            drafts = speculation.draft(wanted)
            for sequence in wanted:
                sequence.drafts = drafts.get(sequence, [])
                self.blocks.resize(sequence, sequence.computed + len(sequence.drafts))
                self.counters.drafted_tokens += len(sequence.drafts)

    def _drop_drafts(self, sequence: Sequence, count: int) -> None:
        """Their KV stays behind the sequence's end, where nothing reads it before it is written again."""
        del sequence.drafts[-count:]
        sequence.length -= count
        sequence.computed -= count
        self.blocks.resize(sequence, sequence.computed)

    def _free_penalty_slot(self, sequence: Sequence) -> None:
        if sequence.penalty_slot >= 0:
            self._free_penalty_slots.append(sequence.penalty_slot)
            sequence.penalty_slot = -1

    def _make_way(self) -> None:
        """Choices that outgrew the cache would head the queue until all have ended. A smaller request goes first."""
        if not self.waiting or (params := next(iter(self.waiting)).params).n == 1:
            return
        other = next((each for each in self.waiting if each.params is not params and not each.held), None)
        if other is None or other.params.n >= params.n:
            return
        choices = [each for each in self.running if each.params is params]
        sizes = itertools.accumulate(_blocks_held(each, own=each is not choices[0]) for each in choices)
        surplus = [each for each, size in zip(choices, sizes, strict=True) if size > SHARE * self.limits.num_blocks]
        for sequence in reversed(surplus):
            if sequence is not choices[0]:
                self._preempt(sequence)
        if surplus:
            self.add_first(other)

    def _share(self, sequence: Sequence, budget: int) -> int:
        """Everyone waits for a step, so among others a prompt takes fewer tokens as they grow dearer."""
        whole = self.limits.max_num_batched_tokens
        most = -(-whole // (1 + sequence.computed // _DOUBLE_COST)) if len(self.running) > 1 else whole
        if sequence.length - sequence.computed > most:
            budget -= self._left_to_others(sequence, budget // 2)
        return min(budget, most)

    def _left_to_others(self, long: Sequence, most: int) -> int:
        """A prompt of many steps leaves room for those that run behind it, and for far shorter ones, which go next."""
        behind = itertools.takewhile(lambda each: each is not long, reversed(self.running))
        needs = sum(each.length - each.computed for each in behind if not each.held)
        short, seats = max(most, (long.length - long.computed) // 4), self.limits.max_num_seqs - len(self.running)
        ahead: list[Sequence] = []
        looked_up = 0
        for each in itertools.islice(self.waiting, _MOST_OVERTAKEN):
            if needs >= most or len(ahead) >= seats:
                break
            if not each.uncached and looked_up < _MOST_LOOKED_UP:
                each.uncached = self.blocks.uncached(each)
                looked_up += each.length
            if (work := each.uncached or each.length) <= short and not each.held:
                ahead.append(each)
                needs += work
        for each in reversed(ahead):
            self.add_first(each)
        return min(most, needs)

    def _admit(self, budget: int) -> list[tuple[Sequence, int]]:
        admitted: list[tuple[Sequence, int]] = []
        if not self.waiting:
            return admitted
        seats = self.limits.max_num_seqs - sum(1 + len(sequence.forks) for sequence in self.running)
        for sequence, slot, follower in self._in_turn() if seats and budget else ():
            seats -= 1 + len(sequence.forks)
            if seats < 0 or not budget or sequence.in_flight:
                break
            self.blocks.attach(sequence, follower)
            count = sequence.next_chunk(budget)
            early = self.blocks.states and self.blocks.states.gains_by_waiting(sequence)
            if early or not (self._has_room(sequence) and self.blocks.extend(sequence, count)):
                self.blocks.free(sequence)
                break
            if sequence.cached_tokens is None:
                sequence.cached_tokens = sequence.computed
                self.counters.prompt_tokens += sequence.prompt_length
                self.counters.cached_prompt_tokens += sequence.computed
            if sequence.adapter:
                self._adapters.take(sequence.adapter, slot)
            sequence.adapter_slot = slot
            self.running[sequence] = None
            admitted.append(self._take(sequence, count))
            budget -= count
        for sequence, _ in admitted:
            del self.waiting[sequence]
            sequence.uncached = 0
        return admitted

    def _in_turn(self) -> Iterator[tuple[Sequence, int, Sequence | None]]:
        """The waiting sequences whose adapter has a slot or can get one, with that slot and the next in the queue.

        One that finds none is overtaken by those that were waiting then, so that the adapters in the slots get full
        batches. Later ones that need a slot stay behind it, so the slots drain and it cannot starve.
        """
        busy = {sequence.adapter_slot for sequence in self.running} - {NO_ADAPTER} if self.limits.adapters else set()
        gate, overtaken = math.inf, 0
        for sequence, follower in itertools.zip_longest(self.waiting, itertools.islice(self.waiting, 1, None)):
            if sequence.held:
                continue
            if sequence.adapter is None:
                yield sequence, NO_ADAPTER, follower
            elif sequence.arrival < gate and (slot := self._adapters.find(sequence.adapter, busy)) is not None:
                busy.add(slot)
                yield sequence, slot, follower
            else:
                sequence.gate = sequence.gate or next(self._arrivals)
                gate, overtaken = min(gate, sequence.gate), overtaken + 1
                if overtaken == _MOST_OVERTAKEN:
                    return

    def _has_room(self, sequence: Sequence) -> bool:
        """A prompt that fits only in part would be computed, preempted and computed again."""
        peak = peak_blocks(self.limits.windows, sequence.length, self.limits.max_num_batched_tokens)
        return peak - _blocks_held(sequence) <= self.blocks.pool.num_free

    def _take(self, sequence: Sequence, count: int) -> tuple[Sequence, int]:
        sequence.computed += count
        self.blocks.publish(sequence)
        return sequence, count

    def _preempt(self, sequence: Sequence) -> None:
        self.finish(sequence)
        self.add_first(sequence)
        self.counters.preemptions += 1

    def _step(self, chosen: list[tuple[Sequence, int]]) -> Step:
        step = Step()
        plan = step.plan
        plan.copies, plan.loads = self.blocks.take_copies(), self._adapters.take_loads()
        rows, states = 0, self.blocks.states
        for sequence, count in sorted(chosen, key=lambda pair: (pair[1], pair[0].adapter_slot)):
            end = sequence.computed
            tokens = sequence.tokens[end - count : end] or [~sequence.last_draw]
            kept = max(0, end - sequence.first_kept) if sequence.unscored else int(end == sequence.length)
            move = states.take_move(sequence) if states else None
            plan.chunks.append(
                Chunk(tokens, end - count, sequence.tables, kept, sequence.adapter_slot, sequence.floor, move)
            )
            if kept and sequence.unscored:
                targets = sequence.tokens[end - kept + 1 : end + 1]
                plan.scorings.append(Scoring(rows, targets, sequence.params.prompt_logprobs or 0))
                step.scored.append(sequence)
                sequence.unscored -= len(targets)
            rows += kept
            if end == sequence.length:
                self._draw(step, sequence, rows - 1)
                while sequence.forks:
                    self._branch(step, sequence, sequence.forks.pop(0), rows - 1)
            for token in sequence.drafts:
                plan.chunks.append(
                    Chunk([token], sequence.computed, sequence.tables, 1, sequence.adapter_slot, sequence.floor)
                )
                sequence.computed += 1
                self._draw(step, sequence, rows)
                rows += 1
        return step

    def _branch(self, step: Step, parent: Sequence, child: Sequence, row: int) -> None:
        child.cached_tokens, child.adapter_slot = parent.cached_tokens, parent.adapter_slot
        self.blocks.fork(parent, child)
        self.running[child] = None
        self._draw(step, child, row)

    def _draw(self, step: Step, sequence: Sequence, row: int) -> None:
        draw = sequence.plain_draw or self._next_draw(sequence)
        sequence.last_draw = len(step.drawn)
        sequence.length += 1
        step.drawn.append(sequence)
        step.plan.draws.append(draw)
        step.plan.draw_rows.append(row)

    def _next_draw(self, sequence: Sequence) -> Draw:
        params, produced, history = sequence.params, sequence.length - sequence.prompt_length, None
        if sequence.drafts and params.penalised:
            # A slot's counts cannot be taken back, so each of these draws brings its own.
            self._free_penalty_slot(sequence)
            history = array("i", (sequence.tokens + sequence.drafts)[: sequence.length]), sequence.prompt_length
        elif sequence.penalty_slot < 0 and params.penalised:
            # It is the first draw since an admission or since drafts, so no token is in flight.
            free = self._free_penalty_slots
            sequence.penalty_slot = free.pop() if free else next(self._new_penalty_slots)
            history = array("i", sequence.tokens), sequence.prompt_length
        banned = sequence.banned if produced else sequence.banned | sequence.banned_first
        return Draw(
            params,
            seed=sequence.seed_at(sequence.length),
            banned=banned | sequence.end_tokens if produced < params.min_tokens else banned,
            history=history,
            penalty_slot=sequence.penalty_slot,
        )


def _blocks_held(sequence: Sequence, *, own: bool = False) -> int:
    """`own` leaves out those of the prompt, which a request's choices share."""
    shared = own * sequence.prompt_length // BLOCK_SIZE
    return sum(max(0, len(t) - max(gone, shared)) for t, gone in zip(sequence.tables, sequence.released, strict=True))
