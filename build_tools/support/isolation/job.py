"""What is run, and what came of it."""

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

# Names a file to which a job appends lines for its row of the summary.
NOTE_VARIABLE = "ENGINE_JOB_NOTES"
# How a note starts, after the names of the jobs that passed it on. tests/support/outcome_notes.py writes the first.
FAILED, STAND_IN = "FAILED ", "stand-in weights"
DEFAULT_TIMEOUT = 1800.0


@dataclass(frozen=True)
class Job:
    """A command, run without a shell. `env` is its whole environment, and times are in seconds."""

    name: str
    command: Sequence[str | Path]
    timeout: float
    env: Mapping[str, str] | None = None
    cwd: Path | None = None
    uses_gpu: bool = False
    grace: float = 10.0  # between SIGTERM and SIGKILL
    notes: tuple[str, ...] = ()


class Status(enum.Enum):
    PASSED = "passed"
    FAILED = "failed"
    TIMED_OUT = "timed out"
    INTERRUPTED = "interrupted"
    NOT_RUN = "not run"

    @property
    def is_failure(self) -> bool:
        return self not in (Status.PASSED, Status.NOT_RUN)


@dataclass(frozen=True)
class Result:
    """`exit_code` follows the shell: 128 plus a fatal signal's number, and 127 if the command could not start."""

    name: str
    status: Status
    seconds: float = 0.0
    exit_code: int | None = None
    notes: tuple[str, ...] = ()
    log: Path | None = None

    def __str__(self) -> str:
        """The status in words, with a failure's exit status, and with whatever makes a pass worth less."""
        code = f" (exit {self.exit_code})" if self.status is Status.FAILED and self.exit_code else ""
        return self.status.value + code + (" on stand-in weights" if self.notes_of(STAND_IN) else "")

    def notes_of(self, *kinds: str) -> list[str]:
        return [note for note in self.notes if any(f": {kind}" in f": {note}" for kind in kinds)]
