"""Measure the build, and the installed wheel on the CPU and the GPU. The figures also go to reports/bench/.

With --against, compares the engine's speed and tokens on the CPU with another commit's, and fails if it is slower.
"""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from build_tools.arguments.checkout import ROOT, checkout
from build_tools.arguments.content import Content
from build_tools.arguments.parser import argument, option
from build_tools.automation.against import bench_against
from build_tools.automation.installed import installed
from build_tools.fetch.environments import Environment, locked_environment
from build_tools.making.wheel.build import build_wheel, start_build
from build_tools.making.wheel.options import BuildOptions
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import to_json, write_text
from build_tools.support.machine import gpu_architectures

_REPORTS = ROOT / "reports" / "bench"
# llama.cpp is a fair peer only when it is compiled for this very CPU.
_LLAMA_CPP_FLAGS = ("-DGGML_NATIVE=ON", "-DLLAVA_BUILD=OFF")


def run(
    content: Content,
    parts: list[str] = argument("PART", "build, extension, cpu or gpu (default: all that can run here)", nargs="*"),
    against: str | None = option("REV", "the commit to compare with; both are built without CUDA"),
) -> None:
    if set(parts) == {"extension"}:
        content.refuse("the extension benchmark builds no wheel of Pinion")
    if against is not None:
        if others := [part for part in parts if part != "cpu"]:
            raise UsageError(f"--against compares the engine on the CPU only. Leave out {others[0]}.")
        bench_against(checkout(), content.options(defaults=BuildOptions("pinned", "none", ())), against, _REPORTS)
        return
    possible = {"build": _build, "extension": _extension, "cpu": _cpu} | ({"gpu": _gpu} if gpu_architectures() else {})
    if unknown := [part for part in parts if part not in possible]:
        raise UsageError(f"this machine has no benchmark named {unknown[0]!r}. Choose from: {', '.join(possible)}.")
    options = content.options()
    _REPORTS.mkdir(parents=True, exist_ok=True)
    for part in parts or possible:
        possible[part](options, _REPORTS / f"{part}.json")
    if "cpu" in (parts or possible):
        python, chart = locked_environment(checkout().locks, "bench").python, ROOT / "docs" / "performance.svg"
        _run([python, "-m", "benchmarks.chart", _REPORTS, chart], ROOT)
        print(chart)


def _build(options: BuildOptions, figures: Path) -> None:
    _run([sys.executable, "-m", "benchmarks.build", "--json", figures], ROOT, os.environ | options.variables())


def _extension(options: BuildOptions, figures: Path) -> None:
    _run([sys.executable, "-m", "benchmarks.extension", "--json", figures], ROOT)


def _cpu(options: BuildOptions, figures: Path) -> None:
    settings = ROOT / "benchmarks" / "cpu" / "llama.cmake"
    os.environ["CMAKE_ARGS"] = shlex.join([*_LLAMA_CPP_FLAGS, f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={settings}"])
    with _installed("bench", options) as (environment, folder):
        _run([environment.python, "-m", "benchmarks.cpu", "--json", figures], folder, environment.variables())


def _gpu(options: BuildOptions, figures: Path) -> None:
    results = {}
    with _installed("runtime", options) as (environment, folder):
        for model in sorted((ROOT / "benchmarks" / "models").iterdir()):
            command = ["engine", "bench", str(model), "--load-format", "dummy", "--json"]
            results[model.name] = json.loads(_run(command, folder, environment.variables(), stdout=subprocess.PIPE))
    write_text(figures, to_json(results))
    print(to_json(results), end="")


@contextmanager
def _installed(lock: str, options: BuildOptions) -> Iterator[tuple[Environment, Path]]:
    """An environment with the wheel, and a folder that has benchmarks/ but not the source of the engine."""
    wheel = build_wheel(start_build(checkout(), options), ROOT / "dist")
    with installed(checkout().locks, wheel, lock) as environment:
        (environment.path.parent / "benchmarks").symlink_to(ROOT / "benchmarks")
        yield environment, environment.path.parent


def _run(command: Sequence[str | Path], cwd: Path, env: dict[str, str] | None = None, stdout: int | None = None) -> str:
    if (result := subprocess.run(command, cwd=cwd, env=env, stdout=stdout, text=True)).returncode:
        raise ToolError(f"a benchmark ended with status {result.returncode}. Its output above says why.")
    return result.stdout
