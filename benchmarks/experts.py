"""Shows how evenly a model with dummy weights spreads tokens over its experts, beside an even draw.

Usage: python -m benchmarks.experts [MODEL]

Weights that sent every token to the same few experts would make a benchmark read far less memory than real ones do.
"""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch import Tensor

from engine import LLM
from engine.bench.offline import run_once
from engine.bench.workloads import Workload
from engine.layers.experts import Router
from engine.native.experts import Routes

STEPS = {"a prompt of 4,096": Workload(1, (4096, 4096), (1, 1)), "64 decodes": Workload(64, (128, 128), (16, 16))}


@contextmanager
def watching() -> Iterator[dict[Router, Tensor]]:
    """Each router's latest choices, outside graphs and replays."""
    seen, choose = dict[Router, Tensor](), Router.__call__

    def watched(router: Router, x: Tensor, held: range) -> Routes:
        routes = choose(router, x, held)
        seen[router] = routes.choices
        return routes

    with patch.object(Router, "__call__", watched):
        yield seen


def spread(choices: Tensor, experts: int) -> tuple[int, float]:
    """How many experts were chosen, and the busiest one's load over the mean."""
    loads = choices.flatten().bincount(minlength=experts).float()
    return int(loads.count_nonzero()), float(loads.max() / loads.mean())


def report(llm: LLM) -> Iterator[str]:
    for name, workload in STEPS.items():
        with watching() as seen:
            run_once(llm, workload, seed=0)
        first, choices = next(iter(seen.items()))
        experts, top = first.routing.experts, first.routing.top
        used, loads = zip(
            *(spread(each, experts) for each in seen.values() if each.shape == choices.shape), strict=True
        )
        even = spread(torch.rand(len(choices), experts).topk(top).indices, experts)
        yield (
            f"{name}: each of {len(used)} layers uses {min(used)} to {max(used)} of {experts} experts, and its busiest "
            f"has {min(loads):.1f} to {max(loads):.1f} times the mean load. An even draw: {even[0]} and {even[1]:.1f}."
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", nargs="?", default=Path(__file__).parent / "models" / "qwen3-30b-a3b")
    torch.manual_seed(0)
    with LLM(parser.parse_args().model, load_format="dummy", skip_tokenizer_init=True, enforce_eager=True) as llm:
        print(*report(llm), sep="\n")


if __name__ == "__main__":
    main()
