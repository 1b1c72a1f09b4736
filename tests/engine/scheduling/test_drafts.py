"""Where drafts come from, and when the scheduler tries them."""

import random

import pytest
from scheduler_world import World, drafting, limits, make_request

from engine.scheduling.plan import Costs
from engine.scheduling.repeats import Repeats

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
