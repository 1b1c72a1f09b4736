"""Runs chosen steps on this machine, in order, each in an isolated process tree."""

import os
import shutil
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from build_tools.automation.ci.table import ARTIFACTS, Step
from build_tools.support.cache import exclusive
from build_tools.support.isolation import Job, Result, Status, Suite

REPORTS = Path("reports/ci")

# A step that is itself an isolated runner needs time to stop its own jobs and containers.
_GRACE_SECONDS = 60


def run_steps(root: Path, steps: Sequence[Step], conditions: Collection[str]) -> int:
    """Run the steps in the working tree, print a table of the results, and return the exit status.

    `conditions` has "gpu" if this machine has one, and "container" if Docker or podman can be used.
    """
    results: dict[str, Result] = {}
    lock = exclusive(root / ARTIFACTS / ".lock", "run", "use another checkout")
    with lock, Suite("ci", root / REPORTS, echo=True) as suite:
        for step in steps:
            if obstacle := _obstacle(step, conditions, results):
                results[step.key] = suite.skip(step.key, obstacle)
                continue
            if step.output:
                # Later steps must never find an earlier run's wheel here.
                shutil.rmtree(root / step.output, ignore_errors=True)
                (root / step.output).mkdir()
            results[step.key] = suite.run(_job(root, step, conditions))
    return suite.exit_status


def _obstacle(step: Step, conditions: Collection[str], results: Mapping[str, Result]) -> str | None:
    if step.when in ("main", "release") or step.approval:
        return "runs only on Buildkite"
    if step.agents.gpu and "gpu" not in conditions:
        return "needs a GPU"
    if step.needs_container and "container" not in conditions:
        return "needs Docker or podman"
    if missing := [key for key in step.inputs if results[key].status is not Status.PASSED]:
        return f"needs the artifacts of {missing[0]}, which did not pass"
    return None


def _job(root: Path, step: Step, conditions: Collection[str]) -> Job:
    on_host = "container" in step.options and "container" not in conditions
    return Job(
        step.key,
        # Buildkite's own default shell.
        ["bash", "-e", "-c", step.command(conditions)],
        timeout=step.minutes * 60,
        env={**os.environ, **step.env},
        cwd=root,
        uses_gpu=step.agents.gpu or "TEST_DIST_MODEL" in step.env,
        grace=_GRACE_SECONDS,
        notes=("on the host, as there is no Docker or podman",) if on_host else (),
    )
