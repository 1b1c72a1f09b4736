"""Runs Pinion, llama.cpp and transformers in turn on the same weights and threads, width for width."""

import argparse
import json
import logging
import re
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from benchmarks.cpu import gguf_file, llama, quality
from benchmarks.cpu.comparison import compare, logger
from benchmarks.cpu.contestants import MODEL, WIDTHS
from engine import LLM, SamplingParams
from engine.bench.workloads import Job
from engine.checkpoints.files import ModelFiles
from engine.native import ops

ROUNDS = {"cpu-decode": 5, "cpu-batch": 3, "cpu-prefill": 7}
TEXTS = ("The capital of France is", "def fibonacci(n):", "Once upon a time, in a small village,", "1, 1, 2, 3, 5,")
# In nats: llama.cpp rounds activations and its KV cache to f16, so it may take either side of a near tie.
NEAR_TIE = 0.1


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.cpu", description=__doc__)
    parts = [*ROUNDS, "perplexity"]
    parser.add_argument("--workload", action="append", choices=parts, help="may be repeated (default: all)")
    parser.add_argument("--width", action="append", choices=WIDTHS, help="may be repeated (default: all)")
    parser.add_argument(
        "--shape",
        type=Path,
        metavar="FOLDER",
        help="use random weights for the config.json of this Llama",
    )
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures to this file")
    args = parser.parse_args()
    if args.shape and "perplexity" in (args.workload or ()):
        parser.error("random weights have no perplexity to compare. Leave out --shape.")
    if args.shape and not (args.shape / "config.json").is_file():
        parser.error(f"{args.shape} holds no config.json.")
    logger.addHandler(logging.StreamHandler())
    logger.setLevel(logging.INFO)
    parts = args.workload or (list(ROUNDS) if args.shape else parts)
    report = _measure(parts, list(dict.fromkeys(args.width or WIDTHS)), args.shape)
    _print(report)
    if args.json:
        args.json.parent.mkdir(parents=True, exist_ok=True)
        args.json.write_text(json.dumps(report, indent=2) + "\n")


def _measure(parts: list[str], widths: list[str], shape: Path | None) -> dict[str, Any]:
    with ExitStack() as stack:
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        folder, source = _random_model(shape, scratch) if shape else _real_model(), scratch / "source.gguf"
        gguf_file.convert(folder, source)
        kinds = dict.fromkeys(kind for width in widths for kind in WIDTHS[width].peers)
        paths = {kind: llama.requantise(source, kind) for kind in kinds}
        peers = {kind: llama.load(path) for kind, path in paths.items()}
        ours = {
            width: stack.enter_context(LLM(folder, device="cpu", skip_tokenizer_init=True, **WIDTHS[width].options))
            for width in widths
        }
        report: dict[str, Any] = {
            "format_version": 2,
            "model": f"{shape.resolve().name} with random weights" if shape else MODEL,
            "processor": _processor(),
            "threads": torch.get_num_threads(),
            "isa": ops.cpu_isa(),
            "llama.cpp": llama.describe(),
        }
        reference = None
        if "float32" in ours:
            if not shape:  # Random weights make every token a near tie.
                report["agreement"] = _check_agreement(ours["float32"], peers["F16"], folder)
            reference = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        report["workloads"] = {
            name: compare(name, ROUNDS[name], ours, peers, reference) for name in parts if name in ROUNDS
        }
        report["quality"] = _quality(ours, peers, paths, folder) if "perplexity" in parts else {}
    return report


def _real_model() -> Path:
    files = ModelFiles(MODEL)
    files.fetch_weights()
    return files.folder


def _random_model(shape: Path, folder: Path) -> Path:
    torch.manual_seed(0)
    config = AutoConfig.from_pretrained(shape)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)  # type: ignore[no-untyped-call]
    model.save_pretrained(folder)
    return folder


def _quality(
    ours: Mapping[str, LLM], peers: Mapping[str, Any], paths: Mapping[str, Path], folder: Path
) -> dict[str, Any]:
    windows, rows = quality.text_windows(folder), {}
    for width, llm in ours.items():
        kind = WIDTHS[width].peers[0]
        weights, size = gguf_file.matrix_size(paths[kind])
        rows[width] = {
            "Pinion": {"perplexity": quality.pinion(llm, windows), "bits": 8 * llm.limits.step_bytes / weights},
            f"llama.cpp {kind}": {"perplexity": quality.llama_cpp(peers[kind], windows), "bits": 8 * size / weights},
        }
        logger.info("%s: %s", width, rows[width])
    return rows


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


def _processor() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return found[1] if found else "unknown processor"


def _print(report: dict[str, Any]) -> None:
    print("{model} on {processor}, {threads} threads, {isa}".format_map(report))
    print(*(report[key] for key in ("llama.cpp", "agreement") if key in report), sep="\n")
    for name, rows in report["workloads"].items():
        print(f"{name}, in tokens a second, as median (lowest to highest):")
        for width, row in rows.items():
            for program, rates in row["rates"].items():
                label = f"{program} {row['llama.cpp type']}" if program == "llama.cpp" else program
                line = (
                    f"  {width:9} {label:15}"
                    + "{median:7.1f} ({lowest:.1f} to {highest:.1f}, {runs} runs)".format_map(rates)
                )
                if ratio := row["ratios"].get(program):
                    line = f"{line:66}" + "Pinion is {median:.2f}x ({lowest:.2f} to {highest:.2f})".format_map(ratio)
                print(line)
    for width, row in report["quality"].items():
        for program, figures in row.items():
            print(
                f"{width:11} {program:15}"
                + "perplexity {perplexity:.3f} at {bits:.2f} bits a weight".format_map(figures)
            )


if __name__ == "__main__":
    main()
