"""The judgement of `bench --against`, on made-up times. The real ones belong to the benchmark itself."""

import random

import pytest

from build_tools.__main__ import main
from build_tools.automation.against import Change, judge
from build_tools.automation.slowdown import compare
from build_tools.support.errors import ToolError


class Machine:
    """Its speed wanders, a load is lucky or not, and one run in twenty is held up."""

    def __init__(self, seed, luck=0.015):
        self.random, self.pace, self.luck = random.Random(seed), 1.0, luck


class Program:
    def __init__(self, machine, **costs):
        self.machine, self.costs = machine, {"decode": 1, "prefill": 1} | costs

    def load(self):
        self.luck = self.machine.random.lognormvariate(0, self.machine.luck)
        return list(self.costs)

    def seconds(self, workload):
        chance = self.machine.random
        self.machine.pace *= chance.lognormvariate(0, 0.03)
        delay = chance.lognormvariate(0, 0.03) * (3 if chance.random() < 0.05 else 1)
        return self.costs[workload] * self.luck * self.machine.pace * delay


@pytest.mark.parametrize(("cost", "verdict"), [(0.7, "no slower"), (1, "no slower"), (1.15, "slower")])
def test_only_a_real_slowdown_fails(cost, verdict):
    for seed in range(50):
        machine = Machine(seed)
        ratios = compare(Program(machine), Program(machine, prefill=cost))
        assert {name: ratio.verdict for name, ratio in ratios.items()} == {"decode": "no slower", "prefill": verdict}


@pytest.mark.parametrize(
    ("luck", "cost", "message"), [(0.01, 1.15, "beyond the noise: prefill"), (0.5, 1.07, "quieter")]
)
def test_a_slowdown_fails_by_name_and_noise_is_no_pass(luck, cost, message):
    machine = Machine(0, luck)
    with pytest.raises(ToolError, match=message):
        judge(compare(Program(machine), Program(machine, prefill=cost)), "abc")


@pytest.mark.parametrize(
    ("last", "said"),
    [
        ([(3, -2.0), (4, -1.0)], "no token changed, nor any bit"),
        ([(3, -2.0), (4, -1.25)], "no token changed, log-probabilities moved by up to 2.5e-01"),
        ([(5, -2.0), (6, -9.0)], "tokens changed in 1 of 2"),
    ],
)
def test_a_changed_token_is_told_from_a_changed_bit(last, said):
    assert str(Change.between([[(1, -1.0)], [(3, -2.0), (4, -1.0)]], [[(1, -1.0)], last])) == said


def test_only_the_cpu_is_compared(capsys):
    assert main(["bench", "build", "--against", "HEAD"]) == 2
    assert "Leave out build" in capsys.readouterr().err
