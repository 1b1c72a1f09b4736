"""Drives the real scheduler against a model of the cache that knows what every slot holds."""

import random
import sys
from collections import Counter, deque

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine import SamplingParams
from engine.config import BLOCK_SIZE
from engine.scheduling.adapters import Adapter, AdapterRoom
from engine.scheduling.block_manager import peak_blocks
from engine.scheduling.draft_model import DraftModel
from engine.scheduling.plan import Costs, Limits, Replay
from engine.scheduling.repeats import Repeats
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence
from engine.scheduling.speculation import Speculation

ADAPTERS = [Adapter(bytes([number]), {}) for number in range(4)]


def next_token(history, index):
    return hash((history, index)) % 3


def make_request(tokens, max_tokens, n=1, adapter=None, **fields):
    params = SamplingParams(n=n, **fields)
    shared = {"adapter": adapter, "salt": adapter.digest if adapter else b""}
    sequences = [
        Sequence(list(tokens), params, len(tokens) + max_tokens, index=i, first_seed=i << 32, **shared)
        for i in range(n)
    ]
    sequences[0].forks = sequences[1:]
    return sequences


class Drafter:
    """The draft model's ranks. It can guess only from what its slots hold, and is then wrong now and then."""

    def __init__(self, limits, wrong):
        self.limits, self.wrong, self.slots, self.steps, self.rows = limits, wrong, {}, 0, 0

    def __call__(self, plans):
        steps, self.steps = [[]], self.steps + len(plans)
        for plan in plans:
            assert sum(len(chunk.tokens) for chunk in plan.chunks) <= self.limits.max_num_batched_tokens
            rows = [self.read(chunk, steps[-1]) for chunk in plan.chunks]
            pairs = [(rows[row], draw) for row, draw in zip(plan.draw_rows, plan.draws, strict=True)]
            steps.append([(next_token(row, draw.seed >> 32) + self.wrong(row)) % 3 for row, draw in pairs])
        return steps[1:]

    def read(self, chunk, previous):
        def slots(position):
            return [(table[position // BLOCK_SIZE], position % BLOCK_SIZE) for table in chunk.tables]

        history = self.slots[slots(chunk.start - 1)[-1]][1] if chunk.start else ()
        assert len(history) == chunk.start
        for position in range(chunk.start):
            for group, (slot, window) in enumerate(zip(slots(position), self.limits.windows, strict=True)):
                assert 0 < window <= chunk.start - position or self.slots[slot] == (group, history[: position + 1])
        for position, token in enumerate(chunk.tokens, chunk.start):
            history, self.rows = (*history, previous[~token] if token < 0 else token), self.rows + 1
            self.slots.update({slot: (group, history) for group, slot in enumerate(slots(position))})
        return history


class World:
    """A slot holds the whole history of the token written there, as real KV depends on all of it."""

    def __init__(self, limits, *, prefix_caching=True, drafts=0, wrong=lambda _: False):
        self.drafter = limits.draft and Drafter(limits.draft, wrong)
        self.source = DraftModel(limits, self.drafter, prefix_caching=prefix_caching) if limits.draft else Repeats(1, 4)
        speculation = Speculation(self.source, drafts, limits) if drafts else None
        self.limits, self.scheduler = limits, Scheduler(limits, prefix_caching=prefix_caching, speculation=speculation)
        self.late, self.steps, self.rows = lambda: False, 0, 0
        self.slots, self.previous, self.in_flight = {}, [], deque()
        self.live, self.scored, self.counted = set(), Counter(), {}
        self.adapters, self.loads, self.states = {-1: None}, 0, {}

    def add(self, sequences):
        self.live.update(sequences)
        self.scheduler.add(sequences[0])

    def finish(self, sequence):
        if sequence in self.live:
            self.live.remove(sequence)
            self.scheduler.finish(sequence)

    def step(self):
        while len(self.in_flight) < self.limits.steps_in_flight and (step := self.scheduler.schedule()):
            self.in_flight.append((step, self.run(step)))
            if step.drawn and step.drawn[-1].drafts and self.late():  # As when a draft's mask does not come.
                self.scheduler.take_back(step.drawn[-1])
        assert self.in_flight or not self.live, "stuck"
        if self.in_flight:
            step, tokens = self.in_flight.popleft()
            for sequence, token in zip(step.drawn, tokens, strict=True):
                if sequence in self.live and sequence.in_flight:
                    assert token == next_token(tuple(sequence.tokens), sequence.index)
                    self.scheduler.advance(sequence, token)
                    # Some end early, as on an end token, with a step already planned.
                    if len(sequence.tokens) == sequence.max_length or sequence.tokens[-4:] == [2, 1, 2, 1]:
                        self.finish(sequence)
        self.check_references()

    def drain(self):
        for _ in range(20_000):
            if not self.live and not self.in_flight:
                return
            self.step()
        raise AssertionError("a request never ended")

    def run(self, step):
        plan = step.plan
        assert sum(len(chunk.tokens) for chunk in plan.chunks) <= self.limits.max_num_batched_tokens
        drafted = any(sequence.drafts for sequence in step.drawn)
        most = self.limits.drafted_rows if drafted else self.limits.max_num_seqs
        assert max(len(plan.chunks), len(plan.draws)) <= most
        self.steps, self.rows = self.steps + 1, self.rows + sum(len(chunk.tokens) for chunk in plan.chunks)
        blocks = Counter(block for pair in plan.copies for block in pair)
        for source, target in plan.copies:
            assert blocks[target] == 1
            self.slots.update({(target, i): self.slots.get((source, i)) for i in range(BLOCK_SIZE)})
        owners = {id(sequence.tables): sequence for sequence in self.scheduler.running}
        histories, written = [], set()
        self.adapters.update(plan.loads)
        self.loads += len(plan.loads)
        assert max(self.adapters) < self.limits.adapters.slots
        for chunk in plan.chunks:
            assert self.adapters[chunk.adapter] is owners[id(chunk.tables)].adapter
            fed = [self.previous[~token] if token < 0 else token for token in chunk.tokens]
            owner = owners[id(chunk.tables)]
            histories.append((*(owner.tokens + owner.drafts)[: chunk.start], *fed))
            assert len(histories[-1]) < owner.max_length
            for position in range(chunk.start, len(histories[-1])):
                for group, table in enumerate(chunk.tables):
                    slot = table[position // BLOCK_SIZE], position % BLOCK_SIZE
                    assert slot not in written
                    written.add(slot)
                    self.slots[slot] = group, histories[-1][: position + 1]
                    if self.in_tail(group) and chunk.floor and position < chunk.floor + self.limits.replay.unsettled:
                        # It is not computed, or is computed from a window cut short, so is of use to no other start.
                        self.slots[slot] += ("skipped" if position < chunk.floor else chunk.floor,)
            if chunk.floor and chunk.kept:
                assert chunk.floor + self.limits.replay.lead <= len(histories[-1]) - chunk.kept
        if self.limits.num_states:
            self.move_states(plan.chunks, histories)
        # Whoever shares a block that is being written must find there just what it would have written itself.
        for sequence in self.scheduler.running:
            ran = next((c for c in plan.chunks if c.tables is sequence.tables), None)
            self.check_readable(sequence, ran.start if ran else sequence.computed)
        rows = [h[: len(h) - back] for c, h in zip(plan.chunks, histories, strict=True) for back in range(c.kept)[::-1]]
        for sequence, (row, targets, _) in zip(step.scored, plan.scorings, strict=True):
            for offset, target in enumerate(targets):
                self.scored[sequence] += 1
                assert [*rows[row + offset], target] == sequence.tokens[: self.scored[sequence] + 1]
        tokens = [next_token(rows[row], s.index) for row, s in zip(plan.draw_rows, step.drawn, strict=True)]
        self.previous = tokens or self.previous
        for draw, row, token in zip(plan.draws, plan.draw_rows, tokens, strict=True):
            if draw.params.penalised:
                self.count(draw, rows[row], token)
        return tokens

    def move_states(self, chunks, histories):
        """All of a step's sequences run at once, so none may write a slot that another reads or writes."""
        users = Counter(slot for chunk in chunks for slot in set(chunk.states))
        for chunk, history in zip(chunks, histories, strict=True):
            (source, target), adapter = chunk.states, self.adapters[chunk.adapter]
            assert users[target] == 1
            assert 0 <= target < self.limits.num_states
            assert self.states[source] == (adapter, history[: chunk.start]) if chunk.start else source == -1
            self.states[target] = adapter, history

    def count(self, draw, history, token):
        assert -bool(draw.history) <= draw.slot < self.limits.max_num_seqs
        assert (tuple(draw.history[0]) if draw.history else self.counted[draw.slot]) == history
        self.counted[draw.slot] = (*history, token)

    def in_tail(self, group):
        return self.limits.replay and group in self.limits.replay.groups

    def check_readable(self, sequence, first_query):
        for group, (table, window) in enumerate(zip(sequence.tables, self.limits.windows, strict=True)):
            first = max(0, first_query - window + 1) if window else 0
            first = max(first, sequence.floor) if self.in_tail(group) else first
            for position in range(first, min(sequence.computed, len(sequence.tokens))):
                held = self.slots[table[position // BLOCK_SIZE], position % BLOCK_SIZE]
                assert held[:2] == (group, tuple(sequence.tokens[: position + 1]))
                assert held[2:] in [(), (sequence.floor,)]

    def check_references(self):
        held = Counter(
            block
            for sequence in self.scheduler.running
            for table, released in zip(sequence.tables, sequence.released, strict=True)
            for block in table[released:]
        )
        assert held == self.scheduler.blocks.pool.references
        assert all(len(s.tables[0]) == -(-s.computed // BLOCK_SIZE) for s in self.scheduler.running)
        assert all(0 <= block < self.limits.num_blocks for block in held)
        if states := self.scheduler.blocks.states:
            assert Counter(sequence.state for sequence in self.scheduler.running) == states.pool.references


def limits(blocks, windows=(0,), *, seqs=8, tokens=64, in_flight=1, slots=1, replay=None, states=0):
    room = AdapterRoom(slots, 1, "float32", {})
    return Limits(3, 4096, seqs, tokens, blocks, windows, in_flight, adapters=room, replay=replay, num_states=states)


def drafting(plain, costs, draft_blocks=0, draft_costs=Costs()):  # noqa: B008
    """With blocks for one, a draft model is the source, and otherwise repeats are."""
    draft = plain._replace(vocab_size=100, num_blocks=draft_blocks, windows=(18, 0), costs=draft_costs)
    rows = min(24, plain.max_num_batched_tokens)
    return plain._replace(vocab_size=100, drafted_rows=rows, costs=costs, draft=draft if draft_blocks else None)


EXACT, BOUNDED = Replay(frozenset({2}), lead=24, unsettled=16), Replay(frozenset({2}), lead=8, unsettled=16)


arrivals = st.tuples(
    st.integers(0, 1), st.integers(0, 60), st.integers(1, 20), st.integers(1, 30), st.integers(1, 4), st.booleans()
)


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    events=st.lists(st.one_of(arrivals, arrivals, st.integers(0, 20)), min_size=4, max_size=16),
    cache=st.sampled_from(
        [(windows, None) for windows in [(0,), (20,), (1, 0), (17, 17, 0)]] + [((9, 0, 9), EXACT), ((9, 0, 9), BOUNDED)]
    ),
    tokens=st.sampled_from([1, 7, 16, 33, 200]),
    spare=st.sampled_from([0, 0, 1, 3, 40]),
    in_flight=st.integers(1, 2),
    prefix_caching=st.booleans(),
    adapters=st.sampled_from([[None], [None, *ADAPTERS], ADAPTERS[:3]]),
    states=st.sampled_from([0, 0, 0, 1, 3, 20]),
    drafts=st.sampled_from([0, 1, 4, 20]),
    draft_blocks=st.sampled_from([0, 9, 14, 100]),
)
def test_every_request_ends_on_its_own_kv_and_no_block_leaks(
    events, cache, tokens, spare, in_flight, prefix_caching, adapters, states, drafts, draft_blocks
):
    windows, replay = cache
    longest = max((e[1] + e[2] + e[3] - 1 for e in events if isinstance(e, tuple)), default=1)
    blocks = peak_blocks(windows, longest, tokens) + spare
    plain = limits(blocks, windows, seqs=6, tokens=tokens, in_flight=in_flight, slots=2, replay=replay, states=states)
    world = World(
        drafting(plain, Costs(step=1, row=0.001), draft_blocks),
        prefix_caching=prefix_caching,
        drafts=0 if states else drafts,
        wrong=lambda history: hash(history) % 7 == 0,
    )
    world.late = lambda: world.steps % 5 == 0
    requests, aborted = [], set()
    for index, event in enumerate(events):
        if isinstance(event, tuple):
            stem, shared, own, max_tokens, n, scored = event
            prompt = [stem] * shared + [10 + index] * own
            fields = {"prompt_logprobs": 0 if scored else None, "presence_penalty": own % 2}
            requests.append(make_request(prompt, max_tokens, n, adapters[index % len(adapters)], **fields))
            world.add(requests[-1])
        elif requests:
            for _ in range(event):
                world.step()
            for sequence in requests[event % len(requests)] if event % 2 else ():
                aborted.add(sequence)
                world.finish(sequence)
            if event % 5 == 0:
                world.scheduler.reset_prefix_cache()
    world.drain()
    assert world.scheduler.blocks.pool.num_free == blocks
    assert not draft_blocks or world.source.blocks.pool.num_free == draft_blocks
    for first in {request[0] for request in requests} - aborted:
        assert world.scored[first] == (0 if first.params.prompt_logprobs is None else first.prompt_length - 1)


def test_completions_share_the_prompt_and_copy_only_its_last_block():
    world = World(limits(100))
    world.add(make_request(range(10, 50), 4, n=4))
    world.step()
    assert len(world.scheduler.blocks.pool.references) == 3
    world.step()
    assert len(world.scheduler.blocks.pool.references) == 2 + 4


@pytest.mark.parametrize(
    ("replay", "length", "carries_on", "cached", "floor"),
    [
        (EXACT, 20, False, 16, 0),  # Nothing was trimmed, so the tail's windows are cached too.
        (EXACT, 100, False, 64, 75),  # They are not, so the hit stops short of the replay rows.
        (BOUNDED, 100, False, 80, 91),
        (EXACT, 120, True, 128, 0),  # The next turn finds those that the reply filled.
    ],
)
def test_a_prefix_hit_brings_the_tails_windows_or_leaves_rows_to_fill_them(replay, length, carries_on, cached, floor):
    world = World(limits(100, (9, 0, 9), replay=replay))
    (first,) = make_request(range(10, 10 + length), 10)
    world.add([first])
    world.drain()
    (second,) = make_request(first.tokens if carries_on else first.tokens[:length], 1)
    world.add([second])
    world.drain()
    assert (second.cached_tokens, second.floor) == (cached, floor)


def test_a_sliding_group_holds_an_eighth_at_eight_times_its_window():
    world = World(limits(1000, (256, 0), tokens=512))
    (sequence,) = make_request(range(10, 10 + 8 * 256 - 2), 10)
    world.add([sequence])
    while len(sequence.tokens) < 8 * 256:
        world.step()
    sliding, full = (len(table) - gone for table, gone in zip(sequence.tables, sequence.released, strict=True))
    assert (sliding, full, len(world.scheduler.blocks.pool.references)) == (17, 128, 145)


def test_the_newest_running_request_is_preempted_and_keeps_its_place_in_the_queue():
    world = World(limits(6, seqs=2))
    older, newer, queued = (make_request([token] * 32, 40) for token in (10, 11, 12))
    for request in (older, newer, queued):
        world.add(request)
    while not world.scheduler.counters.preemptions:
        world.step()
    assert (list(world.scheduler.running), list(world.scheduler.waiting)) == (older, newer + queued)
    world.drain()


def test_a_prompt_that_fits_only_in_part_waits_and_is_computed_once():
    world = World(limits(6, tokens=16))
    world.add(make_request([10] * 32, 16))
    world.add(make_request([11] * 80, 1))
    world.drain()
    assert world.scheduler.counters.preemptions == 0


def test_waiting_requests_are_batched_by_adapter_so_that_each_is_loaded_once():
    world = World(limits(100, seqs=16, slots=2))
    for index in range(16):
        world.add(make_request([10 + index], 3, adapter=ADAPTERS[index % 4]))
    world.step()
    assert Counter(sequence.adapter for sequence in world.scheduler.running) == dict.fromkeys(ADAPTERS[:2], 4)
    world.drain()
    assert world.loads == 4


def test_a_stream_of_requests_for_a_held_adapter_starves_neither_another_nor_the_base():
    world = World(limits(100))
    world.add(make_request([10], 3, adapter=ADAPTERS[0]))
    world.add(other := make_request([11], 3, adapter=ADAPTERS[1]))
    for step in range(7):
        world.step()
        world.add(make_request([12 + step], 3, adapter=ADAPTERS[0]))
        if step == 0:
            world.add(plain := make_request([9], 1))
        assert step < 1 or plain[0] not in world.live
    assert other[0] not in world.live
    world.drain()


def test_the_adapter_that_was_used_longest_ago_gives_up_its_slot():
    world = World(limits(100, slots=2))
    for number in (0, 1, 0, 2, 0):
        world.add(make_request([10], 1, adapter=ADAPTERS[number]))
        world.drain()
    assert world.loads == 3


def test_eviction_shortens_a_cached_prefix_from_its_end():
    world = World(limits(4))
    first, other, again = (make_request(prompt, 1) for prompt in ([10] * 49, [11] * 20, [10] * 49))
    for request in (first, other, again):
        world.add(request)
        world.drain()
    assert again[0].cached_tokens == 2 * BLOCK_SIZE


@pytest.mark.parametrize("abort", [False, True])
def test_scheduling_work_is_linear_in_the_queue(abort):
    def lines_run(count):
        scheduler = Scheduler(limits(24, seqs=16), prefix_caching=True)
        sequences = [make_request([index], 1)[0] for index in range(count)]
        lines = 0

        def trace(*_):
            nonlocal lines
            lines += 1
            return trace

        previous = sys.gettrace()
        sys.settrace(trace)
        try:
            for sequence in sequences:
                scheduler.add(sequence)
            for sequence in sequences[::-2] if abort else ():
                scheduler.finish(sequence)
            while step := scheduler.schedule():
                for sequence in step.drawn:
                    scheduler.finish(sequence)
        finally:
            sys.settrace(previous)
        assert not scheduler.waiting
        return lines

    assert lines_run(10_000) < 10.5 * lines_run(1_000)


def test_a_short_request_does_not_wait_for_the_whole_of_a_long_prompt():
    world = World(limits(100, tokens=32))
    (long,), (short,) = make_request(range(10, 1010), 1), make_request([5] * 8, 8)
    world.add([long])
    world.step()
    world.add([short])
    while short in world.live:
        world.step()
    assert long.computed < long.prompt_length
    world.drain()


@pytest.mark.parametrize("lengths", [[5] * 6, [100], [3000, 5]], ids=["a burst", "over a step", "behind another"])
def test_shorter_requests_start_while_a_long_prompt_is_read(lengths):
    world = World(limits(500))
    long, *others = (make_request([index] * length, 1) for index, length in enumerate([3000, *lengths]))
    for request in (long, *others):
        world.add(request)
    for _ in range(5):
        world.step()
    assert {each.length for each in world.live} == {3000}
    world.drain()


def test_the_next_turn_of_a_cached_conversation_starts_while_a_long_prompt_is_read():
    world = World(limits(500))
    world.add(make_request([1] * 1000, 1))
    world.drain()
    world.add(make_request([2] * 3000, 1))
    world.add(make_request([1] * 1020, 1))
    for _ in range(3):
        world.step()
    assert {each.length for each in world.live} == {3000}


@pytest.mark.parametrize(("company", "chunk"), [(0, 3000), (1, 1000)])
def test_far_into_a_prompt_its_chunks_shrink_only_while_others_wait_for_them(company, chunk):
    scheduler = Scheduler(limits(4000, tokens=3000)._replace(max_model_len=60_000), prefix_caching=False)
    (long,) = make_request([10] * 59_000, 1)
    scheduler.add(long)
    while long.computed < 48_000:
        scheduler.schedule()
    for _ in range(company):
        scheduler.add(*make_request([5] * 8, 8))
    scheduler.schedule()
    before = long.computed
    scheduler.schedule()
    assert long.computed - before == chunk


@pytest.mark.parametrize("in_flight", [1, 2])
def test_a_short_request_does_not_wait_for_choices_that_overfill_the_cache(in_flight):
    world = World(limits(24, seqs=16, in_flight=in_flight))
    world.finish = lambda each: len(each.tokens) == each.max_length and World.finish(world, each)
    many, (short,) = make_request([10] * 8, 120, n=12), make_request([5] * 40, 8)
    world.add(many)
    while world.scheduler.counters.preemptions < 4:
        world.step()
    world.add([short])
    for _ in range(12):
        world.step()
    assert world.live == set(many)
    world.drain()


CPU, GPU = Costs(0.85, 0.15), Costs(1, 0.01, wait=0.08)


def speedup(costs, source, *, batch=1, calls=1, prompt=32, output=128, right=0.0):
    """By the costs' own reckoning, of calls with `batch` prompts each. A draft model is `right` this often."""
    times, small = [], Costs(0.08 * costs.step, 0.08 * costs.row)
    for drafts in (0, 4):
        plain = limits(400, seqs=64, tokens=192, in_flight=2 if costs.wait else 1)
        world = World(
            drafting(plain, costs, 800 * (source == "model"), small),
            drafts=drafts,
            wrong=lambda history: random.Random(hash(history)).random() >= right,
        )
        world.finish = lambda each, world=world: len(each.tokens) == each.max_length and World.finish(world, each)
        world.check_readable, waits = lambda *_: None, 0
        for call in range(calls):
            for index in range(batch):
                world.add(make_request([10 + call, 10 + index] * (prompt // 2), output))
            while world.live or world.in_flight:
                world.step()
                waits += not world.in_flight
        drafted = world.drafter.rows * small.row + world.drafter.steps * small.step if world.drafter else 0
        times.append(world.steps * costs.step + world.rows * costs.row + waits * costs.wait + drafted)
    return times[0] / times[1]


@pytest.mark.parametrize("costs", [CPU, GPU], ids=["cpu", "gpu"])
@pytest.mark.parametrize("source", ["repeats", "model"])
@pytest.mark.parametrize(
    "workload",
    [{"output": 256}, {"calls": 20, "output": 16}, {"batch": 8}, {"calls": 8, "prompt": 400, "output": 4}],
    ids=str,
)
def test_drafts_that_fail_cost_under_three_percent(costs, source, workload):
    assert speedup(costs, source, **workload) > 0.97


@pytest.mark.parametrize("costs", [CPU, GPU], ids=["cpu", "gpu"])
def test_drafts_that_are_mostly_right_gain_and_a_large_batch_tries_none(costs):
    assert speedup(costs, "model", right=0.8) > 1.5
    assert speedup(costs, "model", right=1, batch=40, prompt=4, output=8) == 1


@pytest.mark.parametrize(
    ("tokens", "drafts"),
    [
        ([1, 2, 3, 4, 5, 6, 9, 3, 7, 2, 3], [4, 5, 6]),  # The longest match,
        ([1, 2, 7, 1, 2, 8, 1, 2], [8, 1, 2]),  # and of those the latest.
        ([5, 1, 2, 1, 2], [1, 2, 1]),
        ([1, 2, 3], []),
    ],
)
def test_a_repeat_goes_on_as_it_did_before(tokens, drafts):
    repeats, (sequence,) = Repeats(1, 4), make_request(tokens, 9)
    assert repeats.draft({sequence: len(repeats.chances(sequence, 3))}) == {sequence: drafts}
