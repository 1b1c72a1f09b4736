"""Running the project's tests, so that the step names those that failed."""

import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path

from build_tools.support import machine
from build_tools.support.isolation import NOTE_VARIABLE, pass_on

_WORKER_BYTES, _MOST_WORKERS = 4 * 2**30, 4


def sharing_options() -> list[str]:
    """pytest's options for sharing a whole suite among processes. Not for GPU tests, which measure its memory."""
    workers = min(_MOST_WORKERS, machine.job_count(_WORKER_BYTES))
    # xdist would put files with few tests last. Those build wheels, so one worker would finish long after.
    return [f"--numprocesses={workers}", "--dist=loadfile", "--no-loadscope-reorder"]


def run_pytest(python: Path, arguments: Sequence[str | Path], cwd: Path, variables: Mapping[str, str]) -> int:
    """Return pytest's exit status. No test runs twice: a race in a kernel fails only now and then."""
    with tempfile.NamedTemporaryFile("r", prefix="notes-", encoding="utf-8") as file:
        command = [python, "-m", "pytest", *arguments]
        status = subprocess.run(command, cwd=cwd, env={**variables, NOTE_VARIABLE: file.name}).returncode
        notes = file.read().splitlines()
    if status < 0:
        notes.append(f"pytest died of signal {-status}. The end of the log shows in which test")
    pass_on(notes, failed=status != 0)
    return status
