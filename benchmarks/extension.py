"""Time `build_extension` and `build_matrix` beside plain `pip wheel`s that have the same compilers and torch ready.

Each build starts with nothing compiled, and nothing that is timed downloads anything.
"""

import argparse
import os
import resource
import shlex
import shutil
import sys
import time
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from statistics import geometric_mean

from build_tools.descriptions.extension import Choices
from build_tools.descriptions.locks import Locks
from build_tools.descriptions.pins import read_pins
from build_tools.fetch.store import Store
from build_tools.making.extension.build import plan
from build_tools.making.extension.cuda_home import REAL_NVCC
from build_tools.making.extension.outcomes import Amendments
from build_tools.making.extension.packages import choose_torch
from build_tools.making.extension.shim.files import SOURCE
from build_tools.making.extension.source import fetch_source
from build_tools.making.extension.workspace import prepare
from build_tools.support.errors import ToolError
from build_tools.support.files import to_json, write_text
from build_tools.support.isolation import print_table
from build_tools.support.process import run
from build_tools.support.scratch import scratch_folder

# The first is also built for several Pythons.
PROJECTS = ("torch-spline-conv==1.2.2", "torchsort==0.1.10", "torch-scatter==2.1.2", "torch-cluster==1.6.3")
PYTHONS = ("3.12", "3.10", "3.11", "3.13")
ARCHITECTURE = "9.0"

_EACH, _MEAN, _WARM = 1 / 1.05, 2.0, 10.0  # times as fast as pip, at least


@dataclass(frozen=True)
class Time:
    seconds: float
    cpu_seconds: float  # which other work on the machine disturbs less


@dataclass(frozen=True)
class Row:
    work: str
    pip: Time
    ours: Time
    target: float

    @property
    def ratio(self) -> float:
        return self.pip.seconds / self.ours.seconds


def _timed(name: str, command: Sequence[str | Path], variables: Mapping[str, str]) -> Time:
    def now() -> tuple[float, float]:
        return time.monotonic(), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    start = now()
    run([sys.executable, "-m", *command], env=variables)
    taken = Time(*(after - before for before, after in zip(start, now(), strict=True)))
    print(f"{name}: {taken.seconds:.1f} s, and {taken.cpu_seconds:.1f} s of CPU", file=sys.stderr)
    return taken


def _pip(spec: str, torch: str, python: str, root: Path) -> Time:
    store = Store()
    root.mkdir()
    origin, chosen = fetch_source(spec, store, root / SOURCE), choose_torch(torch, python, True, store)
    recipe, _ = plan(origin, chosen, Choices(python, [ARCHITECTURE], [], {}, {}), [], store, root / SOURCE)
    workspace = prepare(recipe, store, root, Amendments())
    # The compilers themselves take the place of their shims.
    programs = {f"bin/{name}": next(root.glob(f"toolchain/gcc/bin/*-gnu-{name}")) for name in ("gcc", "g++")}
    for name, path in (programs | {"cuda/bin/nvcc": root / REAL_NVCC}).items():
        (root / name).write_text(f'#!/bin/sh\nexec {shlex.quote(str(path))} "$@"\n')
    # So that neither side compiles torch's bytecode.
    run([workspace.python, "-c", "import torch.utils.cpp_extension"], env=workspace.variables)
    pip = ["pip", f"--python={workspace.python}", "wheel", "--no-build-isolation", "--no-deps", f"--wheel-dir={root}"]
    taken = _timed(f"{spec}, pip, Python {python}", [*pip, workspace.project], workspace.variables)
    shutil.rmtree(root)
    return taken


def _ours(name: str, words: Sequence[str | Path], folder: Path) -> Time:
    variables = os.environ | {"ENGINE_COMPILE_CACHE": str(folder / "outputs"), "TORCH_CUDA_ARCH_LIST": ARCHITECTURE}
    return _timed(name, ["build_tools", *words, f"--out={folder / 'dist'}"], variables)


def measure(specs: Sequence[str], torch: str, pythons: Sequence[str], folder: Path) -> list[Row]:
    rows = []
    for number, spec in enumerate(specs):
        words = ["build_extension", spec, f"--torch={torch}", f"--python={pythons[0]}"]
        pip = _pip(spec, torch, pythons[0], folder / "plain")
        rows.append(Row(spec, pip, _ours(spec, words, folder / str(number)), _EACH))
    rows.append(Row(f"{spec} again", pip, _ours(f"{spec} again", words, folder / str(number)), _WARM))
    if len(pythons) > 1:
        pips = [rows[0].pip, *(_pip(specs[0], torch, python, folder / "plain") for python in pythons[1:])]
        source = str(Path(specs[0]).resolve()) if Path(specs[0]).exists() else specs[0]
        axes = f'torch = "{torch}"\npython = {to_json(list(pythons))}\ncuda-archs = "{ARCHITECTURE}"\n'
        write_text(file := folder / "wheels.toml", f"{axes}[[package]]\nsource = {to_json(source)}\n")
        _ours("Its lock", ["build_matrix", file, "--lock-only"], folder / "matrix")
        total = Time(sum(each.seconds for each in pips), sum(each.cpu_seconds for each in pips))
        work = f"{specs[0]} for {len(pythons)} Pythons"
        rows.append(Row(work, total, _ours(work, ["build_matrix", file], folder / "matrix"), len(pips)))
    return rows


def _verdict(ratio: float, target: float) -> list[str]:
    return [f"{ratio:.2f}", f"{target:.2f}", "met" if ratio >= target else "MISSED"]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.extension", description=__doc__)
    parser.add_argument("specs", nargs="*", default=PROJECTS, metavar="SPEC", help="(default: %(default)s)")
    parser.add_argument("--torch", default=read_pins(Locks.own().root.parent)["torch"], help="(default: %(default)s)")
    parser.add_argument("--python", nargs="+", default=PYTHONS, help="with one, no matrix (default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    args = parser.parse_args()
    try:
        with scratch_folder() as folder:
            rows = measure(args.specs, args.torch, args.python, folder)
    except ToolError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    table = [
        [row.work, f"{row.pip.seconds:.1f}", f"{row.ours.seconds:.1f}", *_verdict(row.ratio, row.target)]
        for row in rows
    ]
    mean = geometric_mean(row.ratio for row in rows[: len(args.specs)])
    table.insert(len(args.specs), ["Their geometric mean", "", "", *_verdict(mean, _MEAN)])
    print_table(["Work", "pip, seconds", "Ours", "Times as fast", "Target", ""], table)
    if args.json:
        write_text(args.json, to_json({"format_version": 2, "rows": list(map(asdict, rows))}))


if __name__ == "__main__":
    main()
