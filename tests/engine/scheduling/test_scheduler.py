"""Drives the real scheduler against a model of the cache that knows what every slot holds."""

import sys
from collections import Counter

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scheduler_world import World, drafting, limits, make_request

from engine.config import BLOCK_SIZE
from engine.scheduling.adapters import Adapter
from engine.scheduling.block_manager import peak_blocks
from engine.scheduling.plan import Costs, TailWindows
from engine.scheduling.scheduler import Scheduler

ADAPTERS = [Adapter(bytes([number]), {}) for number in range(4)]


EXACT, BOUNDED = TailWindows(frozenset({2}), lead=24, unsettled=16), TailWindows(frozenset({2}), lead=8, unsettled=16)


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
    windows, tail = cache
    longest = max((e[1] + e[2] + e[3] - 1 for e in events if isinstance(e, tuple)), default=1)
    blocks = peak_blocks(windows, longest, tokens) + spare
    plain = limits(blocks, windows, seqs=6, tokens=tokens, in_flight=in_flight, slots=2, tail=tail, states=states)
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
    ("tail", "length", "carries_on", "cached", "floor"),
    [
        (EXACT, 20, False, 16, 0),  # Nothing was trimmed, so the tail's windows are cached too.
        (EXACT, 100, False, 64, 75),  # They are not, so the hit stops short of the tail's rows.
        (BOUNDED, 100, False, 80, 91),
        (EXACT, 120, True, 128, 0),  # The next turn finds those that the reply filled.
    ],
)
def test_a_prefix_hit_brings_the_tails_windows_or_leaves_rows_to_fill_them(tail, length, carries_on, cached, floor):
    world = World(limits(100, (9, 0, 9), tail=tail))
    (first,) = make_request(range(10, 10 + length), 10)
    world.add([first])
    world.drain()
    (second,) = make_request(first.tokens if carries_on else first.tokens[:length], 1)
    world.add([second])
    world.drain()
    assert (second.cached_tokens, second.floor) == (cached, floor)


@pytest.mark.parametrize("states", [0, 20])
@pytest.mark.parametrize("tokens", [48, 1000])
@pytest.mark.parametrize("own", [0, 40])
def test_requests_that_arrive_together_compute_their_common_prefix_once(states, tokens, own):
    world = World(limits(200, tokens=tokens, states=states))
    requests = [make_request([10] * 140 + [11 + index] * own, 1) for index in range(5)]
    for request in requests:
        world.add(request)
    world.drain()
    assert [first.cached_tokens for (first,) in requests] == [0, 128, 128, 128, 128]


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
