"""Running benchmarks/ on the build and on the installed wheel."""

import json
import os
import shlex
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from build_tools.descriptions.project import Project
from build_tools.fetch.environments import Environment, locked_environment, overlay
from build_tools.making.wheel.build import build_wheel, start_build
from build_tools.making.wheel.options import BuildOptions
from build_tools.support.cache import Cache
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import to_json, write_text
from build_tools.support.machine import gpu_architectures

# llama.cpp is a fair peer only when it is compiled for this very CPU.
_LLAMA_CPP_FLAGS = ("-DGGML_NATIVE=ON", "-DLLAVA_BUILD=OFF")


def run_benchmarks(project: Project, options: BuildOptions, parts: Sequence[str], reports: Path) -> None:
    """No `parts` means all that this machine can run."""
    possible = [part for part in PARTS if part != "gpu" or gpu_architectures()]
    if unknown := [part for part in parts if part not in possible]:
        raise UsageError(f"this machine has no benchmark named {unknown[0]!r}. Choose from: {', '.join(possible)}.")
    reports.mkdir(parents=True, exist_ok=True)
    for part in parts or possible:
        PARTS[part](project, options, reports / f"{part}.json")
    if "cpu" in (parts or possible):
        _chart(project, reports)


def _build(project: Project, options: BuildOptions, figures: Path) -> None:
    _run([sys.executable, "-m", "benchmarks.build", "--json", figures], project.root, os.environ | options.variables())


def _extension(project: Project, options: BuildOptions, figures: Path) -> None:
    _run([sys.executable, "-m", "benchmarks.extension", "--json", figures], project.root)


def _cpu(project: Project, options: BuildOptions, figures: Path) -> None:
    settings = project.root / "benchmarks" / "cpu" / "llama.cmake"
    os.environ["CMAKE_ARGS"] = shlex.join([*_LLAMA_CPP_FLAGS, f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={settings}"])
    with _installed(project, "bench", options) as (environment, folder):
        _run([environment.python, "-m", "benchmarks.cpu", "--json", figures], folder, environment.variables())


def _chart(project: Project, reports: Path) -> None:
    python, chart = locked_environment(project.locks, "bench").python, project.root / "docs" / "performance.svg"
    _run([python, "-m", "benchmarks.chart", reports, chart], project.root)
    print(chart)


def _gpu(project: Project, options: BuildOptions, figures: Path) -> None:
    results = {}
    with _installed(project, "runtime", options) as (environment, folder):
        for model in sorted((project.root / "benchmarks" / "models").iterdir()):
            command = ["engine", "bench", str(model), "--load-format", "dummy", "--json"]
            results[model.name] = json.loads(_run(command, folder, environment.variables(), stdout=subprocess.PIPE))
    write_text(figures, to_json(results))
    print(to_json(results), end="")


@contextmanager
def _installed(project: Project, lock: str, options: BuildOptions) -> Iterator[tuple[Environment, Path]]:
    """An environment with the wheel, and a folder that has benchmarks/ but not the source of the engine."""
    wheel = build_wheel(start_build(project, options), project.root / "dist")
    with Cache.from_environment().scratch() as folder:
        environment = overlay(locked_environment(project.locks, lock), folder / "environment")
        environment.install("--no-deps", "--compile-bytecode", wheel)
        (folder / "benchmarks").symlink_to(project.root / "benchmarks")
        yield environment, folder


def _run(command: Sequence[str | Path], cwd: Path, env: dict[str, str] | None = None, stdout: int | None = None) -> str:
    if (result := subprocess.run(command, cwd=cwd, env=env, stdout=stdout, text=True)).returncode:
        raise ToolError(f"a benchmark ended with status {result.returncode}. Its output above says why.")
    return result.stdout


PARTS: dict[str, Callable[[Project, BuildOptions, Path], None]] = {
    "build": _build,
    "extension": _extension,
    "cpu": _cpu,
    "gpu": _gpu,
}
