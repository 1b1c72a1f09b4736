"""Check the installed wheel against this machine."""

import argparse
import json
from collections.abc import Iterator
from dataclasses import asdict

from engine.doctor.report import Report, examine


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.add_argument(
        "--graph-memory",
        action="store_true",
        help="also measure the GPU memory that NCCL keeps for CUDA graphs on two ranks, and fail above 512 MiB",
    )


def run(args: argparse.Namespace) -> int:
    report = examine()
    if args.graph_memory and not report.problems:
        from engine.doctor import graph_memory

        report.graph_memory_mib = graph_memory.measure_mib()
        report.problems += filter(None, [graph_memory.verdict(report.graph_memory_mib)])
    if args.json:
        print(json.dumps(asdict(report), indent=2))
    else:
        for label, text in _rows(report):
            print(f"{label:<12} {text}")
    return 1 if report.problems else 0


def _rows(report: Report) -> Iterator[tuple[str, str]]:
    if build := report.build:
        commit = (build["commit"] or "no commit")[:12] + (" with changes" if build["dirty"] else "")
        repeatable = "reproducible" if build["reproducible"] else "not reproducible"
        repeatable += ", debug build" if build.get("debug") else ""
        yield "wheel", f"{build['version']} ({commit}; {build['toolchain']['kind']} toolchain, {repeatable})"
        cuda = build["cuda"]
        on_gpus = f", and CUDA {cuda['version']} for {' '.join(cuda['architectures'])}" if cuda else " only"
        yield "kernels", f"CPU{on_gpus}"
    if build and (torch := report.torch):
        flavour = f"CUDA {torch['cuda']}" if torch["cuda"] else "no CUDA"
        yield "torch", f"{torch['version']} ({flavour}); the wheel needs {build['torch_minimum']} or later"
    if report.cpu_isa:
        yield "CPU", f"{report.cpu_isa} path"
    yield "driver", f"runs up to CUDA {report.driver_cuda}" if report.driver_cuda else "no NVIDIA driver"
    if report.cuda_launch:
        yield "launch", f"{report.cuda_launch} route"
    for gpu in report.gpus:
        code = "code" if gpu["has_code"] else "no code"
        yield "GPU", f"{gpu['name']} ({gpu['architecture']}); the wheel has {code} for it"
    for nccl in report.nccl:
        where = f"{nccl['version']} at {nccl['path']}; " if nccl["version"] else ""
        yield "NCCL", f"{nccl['source']}{' (chosen)' if nccl['chosen'] else ''}: {where}{nccl['reason']}"
    for backend in report.attention_backends:
        yield "attention", f"{backend['name']}: {'usable, ' if backend['usable'] else ''}{backend['reason']}"
    if report.graph_memory_mib is not None:
        yield "graph memory", f"{report.graph_memory_mib} MiB"
    for warning in report.warnings:
        yield "WARNING", warning
    for problem in report.problems:
        yield "PROBLEM", problem
    if not report.problems:
        yield "result", "no problems found"
