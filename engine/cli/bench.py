"""Measure speed on fixed workloads."""

import argparse
import json
import time
from dataclasses import asdict
from typing import Any

import psutil

import engine
from engine.bench.workloads import WORKLOADS
from engine.cli.engine_options import add_engine_arguments, engine_options
from engine.config import check
from engine.sampling_params import SamplingParams


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", metavar="MODEL", help="a hub id or a folder")
    parser.add_argument(
        "--workload", action="append", choices=WORKLOADS, help="may be repeated (default: the three of the device)"
    )
    parser.add_argument("--repeats", type=int, default=3, metavar="N", help="timed runs after one warm-up (default: 3)")
    parser.add_argument("--json", action="store_true", help="print the figures as JSON")
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    check.integer("--repeats", args.repeats, 1)
    report = _offline(args)
    if args.json:
        print(json.dumps(report, indent=2))
        return 0
    print(f"process start to first token: {report['first_token_seconds']:.1f} s")
    for name, row in report["workloads"].items():
        line = f"{name}: {row['median']:,.1f} tokens a second (from {row['lowest']:,.1f} to {row['highest']:,.1f})"
        if share := row.get("bandwidth_share"):
            line += f", {share:.0%} of the memory bandwidth ({report['bandwidth'] / 1e9:,.0f} GB/s)"
        print(line)
    return 0


def _offline(args: argparse.Namespace) -> dict[str, Any]:
    from engine.bench import offline

    with engine.LLM(**engine_options(args), skip_tokenizer_init=True) as llm:
        llm.generate({"prompt_token_ids": [0]}, SamplingParams(temperature=0, max_tokens=1), use_tqdm=False)
        first_token = time.time() - psutil.Process().create_time()
        device, weight_bytes = llm.config.device, llm.limits.step_bytes
        rows = {}
        for index, name in enumerate(args.workload or [n for n in WORKLOADS if (device == "cpu") == ("cpu" in n)]):
            first_seed = index * (args.repeats + 1)
            rows[name] = asdict(offline.measure(llm, WORKLOADS[name], range(first_seed, first_seed + args.repeats + 1)))
    report = {"device": device, "first_token_seconds": first_token, "workloads": rows}
    for name in rows.keys() & {"cpu-decode", "gpu-decode"}:
        bandwidth = report["bandwidth"] = offline.memory_bandwidth(device)
        rows[name]["bandwidth_share"] = rows[name]["median"] * weight_bytes / bandwidth
    return report
