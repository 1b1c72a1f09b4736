"""Time `nox -s build_wheel` from an empty cache to an unchanged tree, beside a plain isolated `pip wheel .`.

The commit at HEAD is built, in temporary clones and with caches of their own.
"""

import json
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from build_tools.arguments.checkout import ROOT
from build_tools.arguments.content import CrossContent
from build_tools.arguments.parser import Parser, call
from build_tools.making.wheel.options import BuildOptions
from build_tools.support.errors import ToolError
from build_tools.support.files import to_json, write_text
from build_tools.support.isolation import print_table
from build_tools.support.process import run

BASELINE = "plain pip wheel"
EMPTY = "empty cache"
UNCHANGED = "nothing changed"
PYTHON = "one Python file changed"
KERNEL = "one kernel file changed"
CLONE = "new clone, warm cache"


@dataclass
class Measurement:
    seconds: float
    phases: dict[str, float] = field(default_factory=dict)
    cpu_seconds: dict[str, float] = field(default_factory=dict)
    compiled: list[str] = field(default_factory=list)
    peak_memory: int = 0


def measure(options: BuildOptions, folder: Path) -> tuple[dict[str, Measurement], str]:
    """Each scenario's figures, and the kernel file that was changed."""
    results = {}

    def clone(name: str) -> Path:
        run(["git", "clone", "--quiet", ROOT, folder / name])
        return folder / name

    def timed(scenario: str, command: Sequence[str | Path], tree: Path, variables: dict[str, str]) -> float:
        print(f"Timing: {scenario}", file=sys.stderr)
        start = time.monotonic()
        run([sys.executable, "-m", *command], cwd=tree, env=os.environ | {"ENGINE_COMPILE_CACHE": ""} | variables)
        return time.monotonic() - start

    def build(scenario: str, tree: Path) -> None:
        command = ["nox", "-s", "build_wheel", "--", "--timings", str(folder / "timings.json")]
        caches = {"ENGINE_BUILD_CACHE": str(folder / "cache"), "UV_CACHE_DIR": str(folder / "uv")}
        seconds = timed(scenario, command, tree, options.variables() | caches)
        inner = json.loads((folder / "timings.json").read_text())
        results[scenario] = Measurement(
            seconds, inner["seconds"], inner["cpu_seconds"], inner["compiled"], inner["peak_memory"]
        )

    # It has nothing compiled to reuse, as a build in a new temporary folder has not, and bundles no NCCL.
    plain = BuildOptions("system", "none", options.architectures).variables()
    plain["ENGINE_BUILD_CACHE"] = str(folder / "baseline-cache")
    pip = ["pip", "wheel", "--no-deps", "--wheel-dir", str(folder / "baseline-wheel"), "."]
    results[BASELINE] = Measurement(timed(BASELINE, pip, clone("baseline"), plain))

    tree = clone("first")
    build(EMPTY, tree)
    for scenario in (UNCHANGED, PYTHON):  # These are short, so one run is mostly noise.
        runs = []
        for turn in range(5):
            if scenario == PYTHON:
                _append(tree / "engine/__init__.py", f"CHANGED = {turn}")
            build(scenario, tree)
            runs.append(results[scenario])
        results[scenario] = sorted(runs, key=lambda each: each.seconds)[len(runs) // 2]
    kernels = sorted(tree.glob("csrc/cuda/*.cu" if options.architectures else "csrc/cpu/*.cpp"), key=_size)
    kernel = kernels[len(kernels) // 2]
    _append(kernel, "[[gnu::used]] static const int changed = 1;")
    build(KERNEL, tree)
    build(CLONE, clone("second"))
    return results, kernel.relative_to(tree).as_posix()


def targets(results: dict[str, Measurement], kernel: str) -> list[tuple[str, str, str, bool]]:
    """Rows of scenario, target, what was measured, and whether that meets it."""
    seconds = {name: result.seconds for name, result in results.items()}
    speedup = {name: seconds[BASELINE] / each for name, each in seconds.items()}
    share = seconds[UNCHANGED] / seconds[EMPTY]
    busy = results[EMPTY].cpu_seconds["compile"] / results[EMPTY].phases["compile"] / len(os.sched_getaffinity(0))
    memory = max(result.peak_memory for result in results.values()) / 1e6
    python_files, kernel_files = results[PYTHON].compiled, results[KERNEL].compiled
    return [
        (EMPTY, "at most 240 s", f"{seconds[EMPTY]:.0f} s", seconds[EMPTY] <= 240),
        (EMPTY, "cores 90% busy while compiling", f"{busy:.0%}", busy >= 0.9),
        (UNCHANGED, "at most 2% of an empty cache", f"{share:.1%}", share <= 0.02),
        (UNCHANGED, "at most 2 s", f"{seconds[UNCHANGED]:.1f} s", seconds[UNCHANGED] <= 2),
        (PYTHON, "no compiler runs", f"{len(python_files)} files", "compile" not in results[PYTHON].phases),
        (PYTHON, "20 times the baseline's speed", f"{speedup[PYTHON]:.1f} times", speedup[PYTHON] >= 20),
        (PYTHON, "at most 3 s", f"{seconds[PYTHON]:.1f} s", seconds[PYTHON] <= 3),
        (KERNEL, "only that file compiles", ", ".join(kernel_files), kernel_files == [kernel]),
        (CLONE, "10 times the baseline's speed", f"{speedup[CLONE]:.1f} times", speedup[CLONE] >= 10),
        (CLONE, "under 60 s", f"{seconds[CLONE]:.1f} s", seconds[CLONE] < 60),
        ("all", "the driver under 300 MB", f"{memory:.0f} MB", memory < 300),
    ]


def report(results: dict[str, Measurement], kernel: str) -> None:
    phases = ["inputs", "nccl", "toolchain", "compile", "pack", "audit", "deliver"]
    rows = []
    for name, result in results.items():
        start_up = result.seconds - sum(result.phases.values()) if result.phases else None
        figures = [result.seconds, start_up, *map(result.phases.get, phases)]
        rows.append([name, *("" if figure is None else f"{figure:.1f}" for figure in figures)])
    print_table(["Seconds", "total", "start-up", *phases], rows)
    verdicts = [[*row, "met" if met else "MISSED"] for *row, met in targets(results, kernel)]
    print_table(["Scenario", "Target", "Measured", ""], verdicts)


def _size(path: Path) -> int:
    return path.stat().st_size


def _append(path: Path, line: str) -> None:
    path.write_text(f"{path.read_text()}\n{line}\n")


def main() -> None:
    parser = Parser(prog="python -m benchmarks.build", description=__doc__)
    parser.declare(CrossContent)
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    args = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory(prefix="pinion-bench-") as folder:
            results, kernel = measure(call(CrossContent, vars(args)).options(), Path(folder))
    except ToolError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    report(results, kernel)
    if args.json:
        seconds = {name: result.seconds for name, result in results.items()}
        details = {name: asdict(result) for name, result in results.items()}
        write_text(args.json, to_json({"format_version": 1, "seconds": seconds, "details": details}))


if __name__ == "__main__":
    main()
