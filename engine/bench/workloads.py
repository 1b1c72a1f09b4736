"""The workloads behind the published figures. Every request ignores the end token."""

import random
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from types import MappingProxyType
from typing import Any, NamedTuple

from engine.common.inputs import LoRARequest

LOWEST_ID, HIGHEST_ID = 100, 10_000
GREEDY = MappingProxyType({"temperature": 0})
_RECORD = {
    "id": {"type": "integer", "minimum": 0, "maximum": 99_999},
    "name": {"type": "string", "maxLength": 40},
    "status": {"enum": ["open", "paid", "shipped", "returned"]},
    "urgent": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string", "maxLength": 12}, "maxItems": 3},
}
SCHEMA = {
    "type": "array",
    "items": {"type": "object", "properties": _RECORD, "required": list(_RECORD), "additionalProperties": False},
    "minItems": 100,
}
"""No workload reaches its end, and every value is bounded, so that even random weights pass through all its parts."""


class Job(NamedTuple):
    prompt: list[int]
    output_length: int


@dataclass(frozen=True)
class Workload:
    requests: int
    prompt_lengths: tuple[int, int]
    output_lengths: tuple[int, int]
    sampling: Mapping[str, Any] = field(default_factory=GREEDY.copy, hash=False)
    """Fields of SamplingParams, for every request."""
    schema: Mapping[str, Any] | None = field(default=None, hash=False)
    adapters: Sequence[LoRARequest] = field(default=(), hash=False)
    """The requests take them in turn."""
    prefix_length: int = 0
    """Of the tokens before every prompt, which are sent once before the clock starts."""

    @property
    def is_prefill(self) -> bool:
        return self.output_lengths[1] == 1

    def prefix(self) -> list[int]:
        return _tokens(random.Random(f"prefix of {self.prefix_length}"), self.prefix_length)

    def jobs(self, seed: int) -> list[Job]:
        """The seed changes the token ids, so that only the prefix is cached, and never the lengths."""
        lengths, ids, prefix = random.Random(0), random.Random(seed + 1), self.prefix()
        sizes = [
            (lengths.randint(*self.prompt_lengths), lengths.randint(*self.output_lengths)) for _ in range(self.requests)
        ]
        return [Job(prefix + _tokens(ids, prompt), output) for prompt, output in sizes]

    def counted_tokens(self) -> int:
        """What a rate is of: prompt tokens for prefill, and output tokens otherwise."""
        return sum(len(job.prompt) if self.is_prefill else job.output_length for job in self.jobs(0))


def _tokens(ids: random.Random, count: int) -> list[int]:
    return [ids.randint(LOWEST_ID, HIGHEST_ID) for _ in range(count)]


@dataclass(frozen=True)
class Rates:
    """Tokens a second."""

    median: float
    lowest: float
    highest: float

    def __str__(self) -> str:
        return f"{self.median:,.1f} tokens a second (from {self.lowest:,.1f} to {self.highest:,.1f})"

    @classmethod
    def of(cls, rates: list[float]) -> "Rates":
        return cls(statistics.median(rates), min(rates), max(rates))


WORKLOADS = {
    "gpu-decode": Workload(1, (128, 128), (256, 256)),
    "gpu-batch": Workload(256, (100, 1024), (100, 1024)),
    "gpu-burst": Workload(256, (128, 128), (128, 128)),
    "gpu-chat": Workload(32, (128, 128), (256, 256)),
    "gpu-prefill": Workload(16, (4096, 4096), (1, 1)),
    "gpu-16": Workload(16, (1024, 1024), (256, 256)),
    "gpu-64": Workload(64, (1024, 1024), (256, 256)),
    "gpu-prefill-8k": Workload(4, (8000, 8000), (1, 1)),
    "gpu-prefill-32k": Workload(1, (32_000, 32_000), (1, 1)),
    "gpu-prefill-120k": Workload(1, (120_000, 120_000), (1, 1)),
    "gpu-decode-120k": Workload(1, (16, 16), (256, 256), prefix_length=120_000),
    "gpu-documents": Workload(16, (16_000, 16_000), (256, 256)),
    "gpu-shared": Workload(128, (64, 64), (256, 256), prefix_length=8000),
    "cpu-decode": Workload(1, (32, 32), (128, 128)),
    "cpu-batch": Workload(16, (128, 128), (128, 128)),
    "cpu-prefill": Workload(1, (512, 512), (1, 1)),
}
