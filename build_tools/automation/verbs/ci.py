"""Run the Buildkite steps on this machine, or print their pipeline.

The steps are those of .buildkite/steps.toml that the diff against the merge base calls for.
"""

import os
import sys

from build_tools.arguments.checkout import ROOT
from build_tools.arguments.parser import flag, option
from build_tools.automation.ci import local, pipeline
from build_tools.automation.ci.changes import find_changes
from build_tools.automation.ci.selection import select, select_by_key
from build_tools.automation.ci.table import TABLE, read_table
from build_tools.automation.dist_tests.models import listed_models
from build_tools.support import machine
from build_tools.support.console import log
from build_tools.support.containers import runtime


def run(
    dry_run: bool = flag("print the pipeline for Buildkite, and run nothing"),
    all: bool = flag("ignore the diff, and take every step of an ordinary build", one_of="steps"),
    step: list[str] = option(
        "KEY", "only this step and those whose artifacts it uses, whatever the diff; may be repeated", one_of="steps"
    ),
    base: str | None = option("REV", "the branch to compare with (default: origin's, or else main)", one_of="steps"),
) -> int:
    table = read_table(ROOT / TABLE, listed_models())
    changes = find_changes(ROOT, os.environ, run_all=all or bool(step), base=base)
    steps = select_by_key(table, step) if step else select(table, changes)
    if not changes.everything:
        log.info("Files: %s", changes.summary)
    width = max((len(each.key) for each in steps), default=0)
    for each in steps:
        log.info("%-*s  because %s", width, each.key, each.reason)

    conditions = ["release"] if changes.occasion == "release" else []
    if dry_run:
        text = pipeline.render(steps, conditions, attest=changes.on_main or changes.occasion == "release")
        sys.stdout.buffer.write(f"{text}\n".encode())  # UTF-8 in any locale
        return 0
    if any(each.needs_container or "container" in each.options for each in steps) and not runtime.why_unavailable():
        conditions.append("container")
    return local.run_steps(ROOT, steps, [*conditions, "gpu"] if machine.gpu_architectures() else conditions)
