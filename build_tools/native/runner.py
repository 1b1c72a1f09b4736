"""The one compile path: from a plan to its shared libraries, with ninja, behind ccache and through the cache."""

import errno
import logging
import os
import re
import shlex
import shutil
from pathlib import Path

import ninja

from build_tools.fetch.store import Store
from build_tools.fetch.torch_headers import torch_headers
from build_tools.native import system, torch_stubs
from build_tools.native.diagnosis import explain_failure
from build_tools.native.jobs import MEMORY_PER_LIBRARY_JOB, fewer_jobs, ran_out_of_memory
from build_tools.native.plan import (
    FORWARDERS_SOURCE,
    REMOTE_CACHE,
    SYMBOLS_SUFFIX,
    TORCH_INCLUDE,
    TORCH_STUB_SOURCE,
    WORKING_FOLDER,
    Plan,
)
from build_tools.support.console import log, progress
from build_tools.support.errors import ToolError
from build_tools.support.files import fingerprint, move, walk, write_text
from build_tools.support.machine import job_count
from build_tools.support.process import run
from build_tools.support.timing import Timings

# Each nvcc compiles two architectures at once, which keeps the cores busy while the last files finish.
_NVCC_THREADS = 2
_NEARLY_FULL = 32 << 20
_FEW_FILES = 5  # as after an edit, when their names say what it touched
_STATISTICS = "ccache.log"
_FINISHED = re.compile(r"\[\d+/\d+\] ")  # how ninja starts the line of a step that has ended


def compile_libraries(plan: Plan, store: Store, timings: Timings) -> list[Path]:
    """The libraries, in the cache, each beside its symbols. No stale object or file date can reach them."""
    toolchain, names = plan.toolchain, [library.file for library in plan.libraries]

    def fill(entry: Path) -> None:
        with store.cache.scratch() as folder:
            with timings.phase("toolchain"):
                toolchain.provide(store, folder, plan.project.pins.settings.oldest_cuda_architecture)
                _write_sources(plan, torch_headers(store, plan.torch.version, plan.torch.headers_sha256), folder)
            with timings.phase("compile"):
                _run_ninja(plan, folder, store.cache.folder("ccache"), job_count(MEMORY_PER_LIBRARY_JOB))
            timings.compiled = _report(plan, folder / _STATISTICS)
            for name in (*names, *(name + SYMBOLS_SUFFIX for name in names)):
                move(folder / name, entry / name)
            if not toolchain.is_pinned:
                system.note_outside_files(folder, entry)

    # What may hold another machine's objects has a name of its own, so a build that must compile for itself misses it.
    key = f"{'shared-' if plan.remote_storage else ''}kernels-{fingerprint(plan.inputs)}"
    entry = store.cache.entry("libraries", key, fill, lambda it: toolchain.is_pinned or system.is_current(it))
    return [entry / name for name in names]


def _write_sources(plan: Plan, include: Path, folder: Path) -> None:
    headers = {f"{TORCH_INCLUDE}/{file.relative_to(include)}": file.read_bytes() for file in walk(include)}
    texts = headers.values()
    stubs = {TORCH_STUB_SOURCE: torch_stubs.stand_in(texts), FORWARDERS_SOURCE: torch_stubs.cuda_forwarders(texts)}
    for name, content in {**plan.files, **headers, **stubs}.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
        os.utime(folder / name, (0, 0))  # CUDA's line information holds the date of each file.


def _run_ninja(plan: Plan, folder: Path, ccache_dir: Path, jobs: int) -> None:
    """Show what the compilers say. ninja's own lines, and the command of a step that failed, go to the log."""
    count, said = sum(map(len, plan.libraries.values())), [""]
    log.info("Compiling %d files with %s, %d at a time", count, plan.toolchain.record["compiler"], jobs)
    write_text(folder / "build.ninja", _ninja_file(plan, jobs))
    (folder / "tmp").mkdir(exist_ok=True)
    variables = {**plan.toolchain.variables, **ccache_variables(ccache_dir, folder / "tmp")}
    variables |= {"TMPDIR": "tmp", "PWD": WORKING_FOLDER, "CCACHE_STATSLOG": str(folder / _STATISTICS)}
    if plan.remote_storage:
        variables |= {"CCACHE_REMOTE_STORAGE": plan.remote_storage, "CCACHE_NAMESPACE": "shared"}

    def show(line: str) -> None:
        advance(is_finished := bool(_FINISHED.match(line)))
        is_detail = is_finished or line.startswith(("FAILED: ", "ninja: build stopped"))
        is_command = said[-1].startswith("FAILED: ")
        log.log(logging.DEBUG if is_detail or is_command else logging.WARNING, "%s", line)
        said.append(line)

    try:
        with progress("Compiling", len(plan.steps)) as advance:
            run([ninja_program(), f"-j{jobs}"], cwd=folder, env=variables, watch=show)
    except ToolError:
        if shutil.disk_usage(folder).free < _NEARLY_FULL:  # Not every tool in the chain says so.
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), str(folder)) from None
        if not ran_out_of_memory(output := "\n".join(said)):
            left_out_cuda = any(each.cuda and not plan.uses_nvcc(each) for each in plan.libraries)
            raise ToolError(explain_failure(output, plan.files, left_out_cuda=left_out_cuda)) from None
        _run_ninja(plan, folder, ccache_dir, fewer_jobs(jobs))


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


def _ninja_file(plan: Plan, jobs: int) -> str:
    # No source changes in its new folder, so it needs no header dependencies. ccache follows those, by content.
    lines, toolchain = ["rule run", "  command = $words", "  description = $title"], plan.toolchain
    for step in plan.steps:
        command = list(step.command)
        if toolchain.nvcc and command[0] == toolchain.nvcc.program:
            command.append(f"--threads={min(jobs, _NVCC_THREADS)}")
        if step.source and toolchain.ccache:
            command[:0] = ["env", f"CCACHE_COMPILERCHECK=string:{toolchain.identity}{step.unseen}", toolchain.ccache]
        lines += [
            f"build {_path(step.output)}: run {' '.join(map(_path, step.inputs))}",
            f"  words = {shlex.join(command).replace('$', '$$')}",
            f"  title = {_path(step.source or step.output)}",
        ]
    return "\n".join(lines) + "\n"


def _path(name: str) -> str:
    return re.sub(r"[$ :]", r"$\g<0>", name)


def _report(plan: Plan, statistics: Path) -> list[str]:
    """The sources that a compiler really ran on. ccache's log has a line `# SOURCE` for each, then its counters."""
    calls = ("\n" + statistics.read_text(encoding="utf-8")).split("\n# ") if statistics.exists() else []

    def counted(*counters: str) -> set[str]:
        return {call.partition("\n")[0] for call in calls if set(counters).intersection(call.splitlines())}

    if fetched := len(counted("remote_storage_hit")):
        log.info("%d of them came from the remote cache.", fetched)
    if failed := len(counted("remote_storage_error", "remote_storage_timeout")):
        log.warning("Warning: the remote cache failed for %d files. Check %s and its server.", failed, REMOTE_CACHE)
    sources = {step.source for step in plan.steps if step.source}
    compiled = sorted(sources - (counted("direct_cache_hit", "preprocessed_cache_hit") - counted("cache_miss")))
    level = logging.INFO if len(compiled) <= _FEW_FILES else logging.DEBUG
    log.log(level, "Compiled: %s", ", ".join(compiled) or "nothing, as every object was in the cache")
    return compiled
