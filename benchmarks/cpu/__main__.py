"""Runs Pinion, llama.cpp and transformers in turn on the same weights and threads, and prints their ratios."""

import argparse
import itertools
import json
import logging
import re
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.cpu import contestants, gguf_file, llama
from benchmarks.cpu.contestants import MODEL, Generate, rate
from engine import LLM, SamplingParams
from engine.bench.workloads import WORKLOADS, Job, Rates, Workload
from engine.models.files import ModelFiles
from engine.native import ops

# Rounds of Pinion and llama.cpp, and how many of them transformers joins. It would take most of the time otherwise.
ROUNDS = {"cpu-decode": (5, 1), "cpu-batch": (3, 1), "cpu-prefill": (9, 2)}
TEXTS = ("The capital of France is", "def fibonacci(n):", "Once upon a time, in a small village,", "1, 1, 2, 3, 5,")
# In nats: llama.cpp rounds activations and its KV cache to f16, so it may take either side of a near tie.
NEAR_TIE = 0.1

logger = logging.getLogger("benchmarks")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parser.add_argument("--workload", action="append", choices=ROUNDS, help="may be repeated (default: all)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    args = parser.parse_args()
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)

    files = ModelFiles(MODEL)
    files.fetch_weights()
    with tempfile.TemporaryDirectory() as scratch, LLM(files.folder, device="cpu", skip_tokenizer_init=True) as llm:
        gguf_file.convert(files.folder, Path(scratch, "model.gguf"))
        peer = llama.load(Path(scratch, "model.gguf"))
        reference = AutoModelForCausalLM.from_pretrained(files.folder, dtype=torch.float32)
        report = {
            "format_version": 1,
            "model": MODEL,
            "processor": _processor(),
            "threads": torch.get_num_threads(),
            "isa": ops.cpu_isa(),
            "llama.cpp": llama.describe(),
            "agreement": _check_agreement(llm, peer, files.folder),
            "workloads": {name: _compare(name, llm, peer, reference) for name in args.workload or ROUNDS},
        }
    _print(report)
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(report, indent=2) + "\n")


def _check_agreement(llm: LLM, peer: Any, folder: Path) -> str:
    """Pinion scores llama.cpp's tokens, so that those after a tie are still checked."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    jobs = [Job(tokenizer.encode(text), 32) for text in TEXTS]
    with closing(llama.LlamaCpp(peer, jobs, torch.get_num_threads(), llama.SETTINGS[0])) as generate:
        outputs = generate(jobs)
    gaps = []
    for job, output in zip(jobs, outputs, strict=True):
        params = SamplingParams(max_tokens=1, prompt_logprobs=1)
        (result,) = llm.generate({"prompt_token_ids": job.prompt + output}, params, use_tqdm=False)
        for token, scores in zip(output, (result.prompt_logprobs or [])[len(job.prompt) :], strict=True):
            assert scores is not None
            gaps.append(max(score.logprob for score in scores.values()) - scores[token].logprob)
    if not max(gaps) <= NEAR_TIE:
        raise SystemExit(f"error: llama.cpp chose a token {max(gaps):.2f} nats below the best, so the models differ.")
    return f"{gaps.count(0)} of llama.cpp's {len(gaps)} greedy tokens are Pinion's too"


def _compare(name: str, llm: LLM, peer: Any, reference: Any) -> dict[str, Any]:
    workload, (rounds, with_transformers) = WORKLOADS[name], ROUNDS[name]
    seeds = itertools.count(1000 * list(ROUNDS).index(name))
    settings = _fastest_settings(peer, workload, seeds)
    with closing(llama.LlamaCpp(peer, workload.jobs(0), torch.get_num_threads(), settings)) as theirs:
        programs: dict[str, Generate] = {
            "Pinion": contestants.pinion(llm),
            "llama.cpp": theirs,
            "transformers": contestants.transformers(reference),
        }
        for generate in programs.values():
            generate([Job(job.prompt[:32], 2) for job in workload.jobs(next(seeds))])
        rates: dict[str, list[float]] = {program: [] for program in programs}
        for index, seed in zip(range(rounds), seeds, strict=False):
            # Neither always goes first, in case the machine's speed drifts.
            order = ["Pinion", "llama.cpp"][:: -1 if index % 2 else 1] + ["transformers"] * (index < with_transformers)
            for program in order:
                rates[program].append(rate(programs[program], workload, seed))
            logger.info("%s: %s", name, ", ".join(f"{program} {rates[program][-1]:.1f}" for program in order))
    return {
        "llama.cpp settings": settings._asdict(),
        "rates": {program: {**asdict(Rates.of(values)), "runs": len(values)} for program, values in rates.items()},
        "ratios": {
            program: asdict(Rates.of([ours / other for ours, other in zip(rates["Pinion"], values, strict=False)]))
            for program, values in rates.items()
            if program != "Pinion"
        },
    }


def _fastest_settings(peer: Any, workload: Workload, seeds: Iterator[int]) -> llama.Settings:
    """Try each on a shorter form of the workload."""
    trial = replace(workload, requests=min(workload.requests, 4))
    rates = {}
    for settings in llama.SETTINGS:
        with closing(llama.LlamaCpp(peer, trial.jobs(0), torch.get_num_threads(), settings)) as generate:
            rates[settings] = max(rate(generate, trial, next(seeds)) for _ in range(1 if trial.requests > 1 else 2))
        logger.info("llama.cpp with %s: %.1f", settings, rates[settings])
    return max(rates, key=rates.__getitem__)


def _processor() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else "unknown processor"


def _print(report: dict[str, Any]) -> None:
    print("{model} on {processor}, {threads} threads, {isa}".format_map(report))
    print(report["llama.cpp"], report["agreement"], "Tokens a second, as median (lowest to highest):", sep="\n")
    for name, row in report["workloads"].items():
        for program, rates in row["rates"].items():
            line = f"{name:12} {program:13}" + "{median:7.1f} ({lowest:.1f} to {highest:.1f}, {runs} runs)".format_map(
                rates
            )
            if ratio := row["ratios"].get(program):
                line = f"{line:62}" + "Pinion is {median:.2f}x ({lowest:.2f} to {highest:.2f})".format_map(ratio)
            print(line)


if __name__ == "__main__":
    main()
