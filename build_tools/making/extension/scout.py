"""Keeping every core busy under a backend that compiles one file, or one module, at a time.

While the backend starts, which takes one core, a scout runs it on another copy of the source, where each file compiles
to an empty object at once. If the build then leaves cores idle, the scout compiles those files into ccache, the longest
first, and the build finds them there. So nothing that a scout does or fails to do can reach the wheel.
"""

import math
import os
import pickle
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path

import build_tools
from build_tools.fetch.store import Store
from build_tools.making.extension.backend import run_trial
from build_tools.making.extension.native_text import UNITS
from build_tools.making.extension.repack import Attempt
from build_tools.making.extension.shim import turns
from build_tools.making.extension.shim.files import SOURCE, Request, ShimSettings
from build_tools.making.extension.workspace import prepare
from build_tools.support.files import walk
from build_tools.support.isolation import Job
from build_tools.support.isolation.runner import supervised

_POLL_S, _PATIENCE_S = 0.1, 1.0


@contextmanager
def scouting(attempt: Attempt) -> Iterator[None]:
    """The scout, and all that it has started, ends with the block."""
    root = attempt.workspace.root
    settings = ShimSettings.read(root)
    if not (settings.shortcuts and settings.ccache) or min(settings.jobs, _count_units(attempt.source)) < 2:
        yield
        return
    order = root / "scout.pickle"
    order.write_bytes(pickle.dumps((attempt.recipe, attempt.amendments, attempt.source, attempt.store.cache)))
    variables = os.environ | {"PYTHONPATH": str(Path(build_tools.__file__).parent.parent)}
    job = Job("scout", [sys.executable, "-m", __name__, order], math.inf, variables, root / "home", grace=0)
    with supervised(job, root / "scout.log"):
        yield


def _scout(order: Path) -> None:
    recipe, amendments, source, cache = pickle.loads(order.read_bytes())
    build, root = order.parent, order.with_name("scout")
    jobs = ShimSettings.read(build).jobs
    shutil.copytree(source, root / SOURCE, symlinks=True)
    workspace = prepare(recipe, Store(cache, offline=True), root, replace(amendments, jobs=jobs))
    (root / turns.TURNS).rmdir()
    (root / turns.TURNS).symlink_to(build / turns.TURNS)
    run_trial(workspace, recipe.choices.config_settings)  # If it fails, what it asked for until then still counts.
    requests = sorted(Request.read_all(root), key=lambda each: (each.is_cuda, each.size), reverse=True)
    _wait_for_idle_cores(build, jobs, _count_units(source))
    with ThreadPoolExecutor(jobs) as pool:
        pool.map(_compile, requests)


def _wait_for_idle_cores(build: Path, jobs: int, units: int) -> None:
    """While some are compiling, and some of the project's files have not begun."""
    since = time.monotonic()
    while time.monotonic() - since < _PATIENCE_S:
        time.sleep(_POLL_S)
        if not 0 < turns.busy_seats(build, jobs) < jobs or turns.count_begun(build) >= units:
            since = time.monotonic()


def _compile(request: Request) -> None:
    Path(request.folder, request.output).parent.mkdir(parents=True, exist_ok=True)
    subprocess.call(request.command, cwd=request.folder, env=request.variables)


def _count_units(source: Path) -> int:
    return sum(path.suffix in UNITS for path in walk(source))


if __name__ == "__main__":
    _scout(Path(sys.argv[1]))
