"""Running a plan with ninja, behind ccache."""

import errno
import logging
import os
import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

import ninja

from build_tools.native.diagnosis import explain_failure
from build_tools.native.plan import WORKING_FOLDER, Plan, Step
from build_tools.native.remote_cache import VARIABLE
from build_tools.native.toolchain import Toolchain
from build_tools.support.console import log, progress
from build_tools.support.errors import ToolError
from build_tools.support.machine import job_count
from build_tools.support.process import run

_MEMORY_PER_JOB = 2 << 30
# Each nvcc compiles two architectures at once, which keeps the cores busy while the last files finish.
_NVCC_THREADS = 2
_NEARLY_FULL = 32 << 20
_FINISHED = re.compile(r"\[\d+/\d+\] ")  # how ninja starts the line of a step that has ended


def run_plan(plan: Plan, folder: Path, ccache_dir: Path) -> list[str]:
    """Run its steps in `folder`, and return the sources that a compiler really ran on."""
    steps, toolchain, jobs = plan.steps, plan.toolchain, job_count(_MEMORY_PER_JOB)
    sources = [step.source for step in steps if step.source]
    log.info("Compiling %d files with %s, %d at a time", len(sources), toolchain.record["compiler"], jobs)
    (folder / "build.ninja").write_text(_ninja_file(steps, toolchain, jobs), encoding="utf-8")
    (folder / "tmp").mkdir()
    variables = {
        **toolchain.variables,
        "TMPDIR": "tmp",
        "PWD": WORKING_FOLDER,
        **ccache_variables(ccache_dir, folder / "tmp"),
        "CCACHE_STATSLOG": str(folder / "ccache.log"),
    }
    _run_ninja(plan, folder, jobs, variables)
    statistics = folder / "ccache.log"
    if fetched := _counted(statistics, "remote_storage_hit"):
        log.info("%d of them came from the remote cache.", len(fetched))
    if failed := _counted(statistics, "remote_storage_error", "remote_storage_timeout"):
        log.warning("Warning: the remote cache failed for %d files. Check %s and its server.", len(failed), VARIABLE)
    return sorted(set(sources) - _counted(statistics, "direct_cache_hit", "preprocessed_cache_hit"))


def _run_ninja(plan: Plan, folder: Path, jobs: int, variables: Mapping[str, str]) -> None:
    """Show what the compilers say. ninja's own lines, and the command of a step that failed, go to the log."""
    said, command = [""], [ninja_program(), f"-j{jobs}"]

    def show(line: str) -> None:
        advance(is_finished := bool(_FINISHED.match(line)))
        is_detail = is_finished or line.startswith(("FAILED: ", "ninja: build stopped"))
        is_command = said[-1].startswith("FAILED: ")
        log.log(logging.DEBUG if is_detail or is_command else logging.WARNING, "%s", line)
        said.append(line)

    try:
        with progress("Compiling", len(plan.steps)) as advance:
            run(command, cwd=folder, env=variables, watch=show)
    except ToolError:
        if shutil.disk_usage(folder).free < _NEARLY_FULL:  # Not every tool in the chain says so.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)) from None
        left_out_cuda = any(each.cuda and not plan.uses_nvcc(each) for each in plan.libraries)
        raise ToolError(explain_failure("\n".join(said), plan.files, left_out_cuda=left_out_cuda)) from None


def ccache_variables(ccache_dir: Path, temporary: Path) -> dict[str, str]:
    return {
        "CCACHE_NOHASHDIR": "1",
        "CCACHE_CONFIGPATH": "/dev/null",
        "CCACHE_DIR": str(ccache_dir),
        "CCACHE_TEMPDIR": str(temporary),
        "CCACHE_IGNOREOPTIONS": "--threads=*",
        # The sources were written a moment ago, by us, and do not change.
        "CCACHE_SLOPPINESS": "include_file_ctime,include_file_mtime",
    }


def ninja_program() -> str:
    # Under pip's build isolation the package does not know where its program is, and PATH does.
    if found := shutil.which("ninja", path=ninja.BIN_DIR or None):
        return found
    raise ToolError("the ninja package is installed without its program. Reinstall it.")


def _ninja_file(steps: Sequence[Step], toolchain: Toolchain, jobs: int) -> str:
    # It runs once, in a new folder, so it needs no header dependencies. ccache follows those, by content.
    lines = ["rule run", "  command = $words", "  description = $title"]
    for step in steps:
        command = list(step.command)
        if toolchain.nvcc and command[0] == toolchain.nvcc.program:
            command.append(f"--threads={min(jobs, _NVCC_THREADS)}")
        if step.source and toolchain.ccache:
            command = [
                "env",
                f"CCACHE_COMPILERCHECK=string:{toolchain.identity}{step.unseen}",
                toolchain.ccache,
                *command,
            ]
        lines += [
            f"build {_path(step.output)}: run {' '.join(map(_path, step.inputs))}",
            f"  words = {shlex.join(command).replace('$', '$$')}",
            f"  title = {_path(step.source or step.output)}",
        ]
    return "\n".join(lines) + "\n"


def _path(name: str) -> str:
    return name.replace("$", "$$").replace(" ", "$ ").replace(":", "$:")


def _counted(statistics: Path, *counters: str) -> set[str]:
    """The sources that raised one of ccache's counters. Its log has a line `# SOURCE` for each call, and then those."""
    calls = ("\n" + statistics.read_text(encoding="utf-8")).split("\n# ") if statistics.exists() else []
    return {call.partition("\n")[0] for call in calls if set(counters).intersection(call.splitlines())}
