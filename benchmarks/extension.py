"""Time `build_extension` cold and warm, beside a plain `pip wheel` that has the same compilers and torch ready.

Nothing that is timed downloads anything.
"""

import argparse
import os
import shlex
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path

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

BASELINE, COLD, WARM = "plain pip wheel", "cold", "warm"
ARCHITECTURE = "9.0"


def measure(spec: str, torch: str, python: str, folder: Path) -> dict[str, float]:
    def timed(name: str, command: Sequence[str | Path], variables: Mapping[str, str]) -> float:
        print(f"Timing: {name}", file=sys.stderr)
        start = time.monotonic()
        run([sys.executable, "-m", *command], env=variables)
        return time.monotonic() - start

    store, root = Store(), folder / "plain"
    root.mkdir()
    origin, chosen = fetch_source(spec, store, root / SOURCE), choose_torch(torch, python, True, store)
    recipe, _ = plan(origin, chosen, Choices(python, [ARCHITECTURE], [], {}, {}), [], store, root / SOURCE)
    workspace = prepare(recipe, store, root, Amendments())
    # The compilers themselves take the place of their shims.
    real = {name: next(root.glob(f"toolchain/gcc/bin/*-gnu-{name}")) for name in ("gcc", "g++")}
    programs = {f"bin/{name}": [path] for name, path in real.items()}
    programs["cuda/bin/nvcc"] = [root / REAL_NVCC]
    for name, words in programs.items():
        (root / name).write_text(f'#!/bin/sh\nexec {shlex.join(map(str, words))} "$@"\n')
    # So that neither side compiles torch's bytecode.
    run([workspace.python, "-c", "import torch.utils.cpp_extension"], env=workspace.variables)
    pip = ["pip", f"--python={workspace.python}", "wheel", "--no-build-isolation", "--no-deps", f"--wheel-dir={root}"]
    seconds = {BASELINE: timed(BASELINE, [*pip, workspace.project], workspace.variables)}

    ours = ["build_tools", "build_extension", spec, f"--torch={torch}", f"--python={python}", f"--out={folder}"]
    variables = os.environ | {"ENGINE_COMPILE_CACHE": str(folder / "outputs"), "TORCH_CUDA_ARCH_LIST": ARCHITECTURE}
    return seconds | {name: timed(name, ours, variables) for name in (COLD, WARM)}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.extension", description=__doc__)
    parser.add_argument("spec", nargs="?", default="torchsort==0.1.10", help="(default: %(default)s)")
    parser.add_argument("--torch", default=read_pins(Locks.own().root.parent)["torch"], help="(default: %(default)s)")
    parser.add_argument("--python", default="3.12", help="(default: %(default)s)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the figures there")
    args = parser.parse_args()
    try:
        with scratch_folder() as folder:
            seconds = measure(args.spec, args.torch, args.python, folder)
    except ToolError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(error.exit_status)
    cold, warm = seconds[COLD] / seconds[BASELINE], seconds[BASELINE] / seconds[WARM]
    rows = [
        [BASELINE, f"{seconds[BASELINE]:.1f}", "", ""],
        [COLD, f"{seconds[COLD]:.1f}", f"{cold:.2f} times as long, of 1.1 at most", "met" if cold <= 1.1 else "MISSED"],
        [WARM, f"{seconds[WARM]:.1f}", f"{warm:.0f} times as fast, of 10 at least", "met" if warm >= 10 else "MISSED"],
    ]
    print_table([args.spec, "Seconds", "Against pip", ""], rows)
    if args.json:
        write_text(args.json, to_json({"format_version": 1, "project": args.spec, "seconds": seconds}))


if __name__ == "__main__":
    main()
