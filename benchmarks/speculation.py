"""What speculation gains on real text, what it loses where drafts fail, and what a step with drafts costs."""

import argparse
import colorsys
import gc
import inspect
import statistics
import textwrap
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from engine import LLM, SamplingParams
from engine.bench.offline import run_once
from engine.bench.workloads import WORKLOADS
from engine.cli.command_line import json_value
from engine.loop.drafts import speculation
from engine.scheduling.sequence import Sequence
from engine.scheduling.speculation import DraftSource, Speculation

EDITS: dict[Callable[..., Any], str] = {
    colorsys.rgb_to_hsv: "Rename maxc to highest and minc to lowest.",
    colorsys.rgb_to_hls: "Add a one-line docstring.",
    textwrap.indent: "Add type hints to the signature.",
}
TASKS = {
    "edit": [
        f"```python\n{inspect.getsource(function)}```\n{change} Reply with the whole file."
        for function, change in EDITS.items()
    ],
    "chat": [
        "Why is the sky blue?",
        "Suggest a plan for a weekend in Lisbon.",
        "Write a short, polite email that asks my landlord to mend the heating.",
        "What is the difference between a process and a thread?",
    ],
}
LENGTHS = {"edit": 384, "chat": 128}


@contextmanager
def drafting(llm: LLM, how: Speculation | None) -> Iterator[None]:
    """Both sides then share one load of the weights, and can take short turns."""
    scheduler = llm._engine.scheduler
    scheduler.reset_prefix_cache()
    before, scheduler.speculation = scheduler.speculation, how
    yield
    scheduler.reset_prefix_cache()
    scheduler.speculation = before


def compare(llm: LLM, name: str, turns: list[Callable[[], Any]], how: Speculation | None) -> None:
    """Each turn runs without drafts and with them, in alternating order."""
    seconds: list[list[float]] = [[], []]
    results: list[list[Any]] = [[], []]
    before = llm.get_counters()
    for number, turn in enumerate(turns):
        for side in (0, 1) if number % 2 else (1, 0):
            with drafting(llm, how if side else None):
                start = time.perf_counter()
                results[side].append(turn())
                seconds[side].append(time.perf_counter() - start)
    after, ratios = llm.get_counters(), [plain / drafted for plain, drafted in zip(*seconds, strict=True)]
    plain, drafted = map(sum, seconds)
    tokens = f", tokens {'the same' if results[0] == results[1] else 'differ'}" if results[0][0] else ""
    print(
        f"{name}: {plain:.2f} s without, {drafted:.2f} s with: {plain / drafted:.3f} times the speed "
        f"(turns: median {statistics.median(ratios):.3f}, {min(ratios):.3f} to {max(ratios):.3f}); "
        f"{after.accepted_tokens - before.accepted_tokens} of {after.drafted_tokens - before.drafted_tokens} "
        f"drafts accepted{tokens}",
        flush=True,
    )


def answer(llm: LLM, question: str, params: SamplingParams) -> list[int]:
    return llm.chat([{"role": "user", "content": question}], params, use_tqdm=False)[0].outputs[0].token_ids


def workload(llm: LLM, name: str, seed: int, temperature: float) -> None:
    run_once(llm, replace(WORKLOADS[name], sampling={"temperature": temperature, "seed": seed}), seed)


class Known(DraftSource):
    """Does the work of a real source, and then drafts the given tokens."""

    def __init__(self, real: DraftSource, tokens: list[int]) -> None:
        self._real, self._tokens = real, tokens

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        self._real.chances(sequence, most)
        return [1.0] * most

    def draft(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        return {each: self._tokens[each.length :][:count] for each, count in wanted.items()}

    def forget(self, sequence: Sequence) -> None:
        self._real.forget(sequence)


def step_cost(llm: LLM, context: int, count: int, steps: int = 100) -> None:
    """A bias makes every draft right, which leaves the host the most to do. The prompt's time is taken off."""
    prompt, real = list(range(1000, 1000 + context)), llm._engine.scheduler.speculation
    assert real is not None

    def seconds(tokens: int, how: Speculation | None) -> float:
        params = SamplingParams(temperature=0, max_tokens=1 + tokens, logit_bias={999: 100}, ignore_eos=True)
        with drafting(llm, how):
            start = time.perf_counter()
            llm.generate({"prompt_token_ids": prompt}, params, use_tqdm=False)
            return time.perf_counter() - start

    def step(drafts: int) -> float:
        tokens, before = steps * (1 + drafts), llm.get_counters().accepted_tokens
        how = Speculation(Known(real.source, prompt + [999] * tokens), drafts, llm.limits) if drafts else None
        spent = seconds(tokens, how) - seconds(0, None)
        # The first step is planned before the prompt's token is back, and so has no drafts.
        assert llm.get_counters().accepted_tokens - before >= (steps - 1) * drafts
        return 1000 * spent / steps

    plain, drafted = (statistics.median(step(drafts) for _ in range(3)) for drafts in (0, count))
    print(f"step at {context}: {plain:.3f} ms plain, {drafted:.3f} ms with {count} drafts: {drafted / plain:.3f} times")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.speculation", description=__doc__)
    parser.add_argument("model")
    parser.add_argument("parts", nargs="+", choices=[*TASKS, *WORKLOADS, "step"], metavar="edit|chat|step|WORKLOAD")
    parser.add_argument("--draft", metavar="MODEL", help="default: repeats")
    parser.add_argument("--tokens", type=int, default=4, help="num_speculative_tokens")
    parser.add_argument("--temperature", type=float, default=0)
    parser.add_argument("--repeats", type=int, default=4, help="turns of a workload")
    parser.add_argument("--options", type=json_value, default={}, metavar="JSON", help="for LLM")
    args = parser.parse_args()
    config = {"model": args.draft or "ngram", "num_speculative_tokens": args.tokens}
    with LLM(args.model, speculative_config=config, **args.options) as llm:
        llm.generate({"prompt_token_ids": [1, 2] * 8}, SamplingParams(max_tokens=8), use_tqdm=False)
        gc.collect()  # The full pass that is due after loading would fall to one side.
        for part in args.parts:
            how = speculation(llm.config, llm._engine.executor)
            if part == "step":
                for context in (128, 2048):
                    step_cost(llm, context, args.tokens)
            elif part in TASKS:
                params = SamplingParams(temperature=args.temperature, seed=0, max_tokens=LENGTHS[part])
                compare(llm, part, [partial(answer, llm, question, params) for question in TASKS[part]], how)
            else:
                turns = [partial(workload, llm, part, seed, args.temperature) for seed in range(args.repeats)]
                compare(llm, part, [*turns], how)


if __name__ == "__main__":
    main()
