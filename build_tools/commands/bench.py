"""Measure the build, and the installed wheel on the CPU and the GPU. The figures also go to reports/bench/."""

import argparse
import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from build_tools.cache import Cache
from build_tools.commands.build_wheel import add_content_arguments
from build_tools.environments import Environment, locked_environment, overlay
from build_tools.errors import ToolError, UsageError
from build_tools.files import ROOT, to_json, write_text
from build_tools.machine import gpu_architectures
from build_tools.wheel.build import build_wheel
from build_tools.wheel.options import BuildOptions

_REPORTS = ROOT / "reports" / "bench"
# llama.cpp is a fair peer only when it is compiled for this very CPU.
_LLAMA_CPP_FLAGS = "-DGGML_NATIVE=ON -DLLAVA_BUILD=OFF -DLLAMA_BUILD_COMMON=OFF"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parts = ", ".join(_PARTS)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {parts} (default: all that this machine can run)")
    add_content_arguments(parser)


def run(args: argparse.Namespace) -> int:
    possible = [part for part in _PARTS if part != "gpu" or gpu_architectures()]
    if unknown := [part for part in args.parts if part not in possible]:
        raise UsageError(f"this machine has no benchmark named {unknown[0]!r}. Choose from: {', '.join(possible)}.")
    options = BuildOptions.resolve(args.nccl, args.cuda_archs)
    _REPORTS.mkdir(parents=True, exist_ok=True)
    parts = args.parts or possible
    for part in parts:
        _PARTS[part](options, _REPORTS / f"{part}.json")
    if "cpu" in parts:
        _chart()
    return 0


def _build(options: BuildOptions, figures: Path) -> None:
    command = [sys.executable, "-m", "benchmarks.build", "--json", str(figures)]
    _check(subprocess.run(command, cwd=ROOT, env=os.environ | options.variables()))


def _cpu(options: BuildOptions, figures: Path) -> None:
    os.environ["CMAKE_ARGS"] = _LLAMA_CPP_FLAGS
    with _installed("bench", options) as (environment, folder):
        command = [str(environment.python), "-m", "benchmarks.cpu", "--json", str(figures)]
        _check(subprocess.run(command, cwd=folder, env=environment.variables()))


def _chart() -> None:
    python, chart = locked_environment("bench").python, ROOT / "docs" / "performance.svg"
    _check(subprocess.run([str(python), "-m", "benchmarks.chart", str(_REPORTS), str(chart)], cwd=ROOT))
    print(chart)


def _gpu(options: BuildOptions, figures: Path) -> None:
    results = {}
    with _installed("runtime", options) as (environment, folder):
        for model in sorted((ROOT / "benchmarks" / "models").iterdir()):
            command = ["engine", "bench", str(model), "--load-format", "dummy", "--json"]
            result = subprocess.run(command, cwd=folder, env=environment.variables(), stdout=subprocess.PIPE, text=True)
            _check(result)
            results[model.name] = json.loads(result.stdout)
    write_text(figures, to_json(results))
    print(to_json(results), end="")


@contextmanager
def _installed(lock: str, options: BuildOptions) -> Iterator[tuple[Environment, Path]]:
    """An environment with the wheel, and a folder that has benchmarks/ but not the source of the engine."""
    wheel = build_wheel(options, ROOT / "dist")
    with Cache.from_environment().scratch() as folder:
        environment = overlay(locked_environment(lock), folder / "environment")
        environment.install("--no-deps", "--compile-bytecode", wheel)
        (folder / "benchmarks").symlink_to(ROOT / "benchmarks")
        yield environment, folder


def _check(result: "subprocess.CompletedProcess[str] | subprocess.CompletedProcess[bytes]") -> None:
    if result.returncode:
        raise ToolError(f"a benchmark ended with status {result.returncode}. Its output above says why.")


_PARTS: dict[str, Callable[[BuildOptions, Path], None]] = {"build": _build, "cpu": _cpu, "gpu": _gpu}
