"""Whether one program is slower than another, on a machine whose own speed wanders.

The two take turns in short runs, so that each pair meets the same machine. A block is several pairs after a fresh
load, and gives one ratio: their median. The noise is measured between blocks, and so includes luck in memory layout.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from build_tools.support.console import log

PAIRS = 8
FEWEST_BLOCKS, MOST_BLOCKS = 4, 24
# Two processes that run the same code differ by a little for as long as they live.
TOLERATED = 1.04
# A pass must rule out a slowdown of this size.
RULED_OUT = 1.10
# Student's t at 99.5%, by the least number of blocks that it holds for.
_T = {4: 5.85, 5: 4.61, 6: 4.04, 7: 3.71, 8: 3.50, 10: 3.25, 13: 3.06, 17: 2.93}


class Contestant(Protocol):
    def load(self) -> Sequence[str]:
        """Start afresh, and name the workloads."""

    def seconds(self, workload: str) -> float: ...


@dataclass(frozen=True)
class Ratio:
    """New time over old, and the interval that holds it with 99% confidence."""

    value: float
    low: float
    high: float
    blocks: int

    @classmethod
    def of(cls, blocks: Sequence[float]) -> "Ratio":
        logs = list(map(math.log, blocks))
        t = min(value for least, value in _T.items() if least <= len(logs))
        mean, noise = statistics.fmean(logs), t * statistics.stdev(logs) / math.sqrt(len(logs))
        return cls(math.exp(mean), math.exp(mean - noise), math.exp(mean + noise), len(logs))

    @property
    def verdict(self) -> Literal["slower", "no slower", "too noisy"]:
        if self.low > TOLERATED:
            return "slower"
        return "no slower" if self.high < RULED_OUT else "too noisy"


def compare(old: Contestant, new: Contestant) -> dict[str, Ratio]:
    """Each workload runs until it has a verdict, or for MOST_BLOCKS."""
    blocks: dict[str, list[float]] = {}
    ratios: dict[str, Ratio] = {}
    for number in range(1, MOST_BLOCKS + 1):
        old.load()
        undecided = [name for name in new.load() if name not in ratios or ratios[name].verdict == "too noisy"]
        for name in undecided:
            blocks.setdefault(name, []).append(_block(old.seconds, new.seconds, name))
        log.info("Block %d: %s", number, ", ".join(f"{name} {blocks[name][-1]:.3f}" for name in undecided))
        if number >= FEWEST_BLOCKS:
            ratios = {name: Ratio.of(values) for name, values in blocks.items()}
            if all(ratio.verdict != "too noisy" for ratio in ratios.values()):
                break
    return ratios


def _block(old: Callable[[str], float], new: Callable[[str], float], workload: str) -> float:
    ratios = []
    for _ in range(PAIRS // 2):  # Each goes first as often as the other.
        first_old, first_new, second_new, second_old = (run(workload) for run in (old, new, new, old))
        ratios += [first_new / first_old, second_new / second_old]
    return statistics.median(ratios)
