"""Times programs in turn on one workload, and sets each of Pinion's widths against llama.cpp's."""

import itertools
import logging
import statistics
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from typing import Any

import torch

from benchmarks.cpu import contestants, llama
from benchmarks.cpu.contestants import WIDTHS, Generate, rate
from engine import LLM
from engine.bench.workloads import WORKLOADS, Job, Rates, Workload

logger = logging.getLogger("benchmarks")


def compare(
    name: str, rounds: int, ours: Mapping[str, LLM], peers: Mapping[str, Any], reference: Any
) -> dict[str, Any]:
    """A row for each width. transformers, if given, runs once beside float32, as it would take most of the time."""
    workload, seeds = WORKLOADS[name], itertools.count(1000 * list(WORKLOADS).index(name))
    settings = {kind: _fastest_settings(kind, peer, workload, seeds) for kind, peer in peers.items()}
    with ExitStack() as stack:
        programs: dict[str, Generate] = {}
        for width, llm in ours.items():
            programs[width] = contestants.pinion(llm)
            for kind in [kind for kind in WIDTHS[width].peers if kind not in programs]:
                context = llama.LlamaCpp(peers[kind], workload.jobs(0), torch.get_num_threads(), settings[kind])
                programs[kind] = stack.enter_context(closing(context))
        if reference:
            programs["transformers"] = contestants.transformers(reference)
        for generate in programs.values():
            generate([Job(job.prompt[:32], 2) for job in workload.jobs(next(seeds))])
        rates: dict[str, list[float]] = {program: [] for program in programs}
        for index, seed in zip(range(rounds), seeds, strict=False):
            # None always goes first, in case the machine's speed drifts.
            order = [program for program in programs if program != "transformers" or not index][
                :: -1 if index % 2 else 1
            ]
            for program in order:
                rates[program].append(rate(programs[program], workload, seed))
            logger.info("%s: %s", name, ", ".join(f"{program} {rates[program][-1]:.1f}" for program in order))
    return {width: _row(width, rates, settings) for width in ours}


def _row(width: str, rates: Mapping[str, list[float]], settings: Mapping[str, llama.Settings]) -> dict[str, Any]:
    kind = max(WIDTHS[width].peers, key=lambda kind: statistics.median(rates[kind]))
    others = {"llama.cpp": rates[kind]}
    if width == "float32" and "transformers" in rates:
        others["transformers"] = rates["transformers"]
    return {
        "llama.cpp type": kind,
        "llama.cpp settings": settings[kind]._asdict(),
        "rates": {
            program: {**asdict(Rates.of(values)), "runs": len(values)}
            for program, values in {"Pinion": rates[width], **others}.items()
        },
        "ratios": {
            program: asdict(Rates.of([ours / other for ours, other in zip(rates[width], values, strict=False)]))
            for program, values in others.items()
        },
    }


def _fastest_settings(kind: str, peer: Any, workload: Workload, seeds: Iterator[int]) -> llama.Settings:
    """Try each on a shorter form of the workload."""
    trial = replace(workload, requests=min(workload.requests, 4))
    rates = {}
    for settings in llama.SETTINGS:
        with closing(llama.LlamaCpp(peer, trial.jobs(0), torch.get_num_threads(), settings)) as generate:
            rates[settings] = max(rate(generate, trial, next(seeds)) for _ in range(1 if trial.requests > 1 else 2))
        logger.info("llama.cpp's %s with %s: %.1f", kind, settings, rates[settings])
    return max(rates, key=rates.__getitem__)
