"""A series of isolated jobs that ends in a report, however it ends."""

import re
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from pathlib import Path

from build_tools.support.console import log
from build_tools.support.disk import raise_if_full, raise_if_said_full
from build_tools.support.errors import UsageError
from build_tools.support.isolation import gpu
from build_tools.support.isolation.job import FAILED, STAND_IN, Job, Result, Status
from build_tools.support.isolation.report import log_tail, pass_on, print_table, shortened, write_junit
from build_tools.support.isolation.runner import exit_on_signals, run_isolated

_TAIL_LINES = 200
# For a job that named no failed test itself: the lines of pytest's summary, and the verbs' own errors.
_ERROR_LINE = re.compile(r"^(?:FAILED |ERROR |error: ).*", re.MULTILINE)


@dataclass
class Suite:
    """Runs jobs in turn, each with a log in `folder`. On exit it prints a table and writes `junit.xml` there."""

    name: str
    folder: Path
    echo: bool = False  # Show the jobs' output as it comes, and not only the end of a failed job's.
    gpu_timeout: float = 60.0
    results: list[Result] = field(default_factory=list)
    _gpu_baseline: dict[str, int] = field(default_factory=dict)
    _signals: ExitStack = field(default_factory=ExitStack)

    def __enter__(self) -> "Suite":
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # An earlier run's report must not be taken for this one's if this one is killed.
            (self.folder / "junit.xml").unlink(missing_ok=True)
        except OSError as error:
            raise_if_said_full(str(error))
            raise UsageError(f"cannot write reports to {self.folder}: {error.strerror}. Use another folder.") from None
        self._signals.enter_context(exit_on_signals())
        return self

    def __exit__(self, *_: object) -> None:
        with self._signals:
            if self.results:
                try:
                    write_junit(self.name, self.results, self.folder / "junit.xml")
                finally:  # The results are shown even if the disk has no room for them.
                    print_table(("Name", "Result", "Time", "Notes"), map(_row, self.results))
                    pass_on([note for each in self.results for note in _findings(each)], failed=bool(self.exit_status))
                log.info("Logs and JUnit XML are in %s", self.folder)

    @property
    def exit_status(self) -> int:
        """1 if any job failed, timed out or was interrupted, else 0."""
        return int(any(result.status.is_failure for result in self.results))

    def run(self, job: Job, runner: Callable[[Job, Path, bool], Result] = run_isolated) -> Result:
        """Run a job. One that uses a GPU starts only when the memory of those before it is free again."""
        if job.uses_gpu and not self._gpu_baseline:
            self._gpu_baseline = gpu.used_memory()
        elif job.uses_gpu and (held := gpu.wait_for_memory(self._gpu_baseline, self.gpu_timeout)):
            note = f"not started: {held >> 20} MiB of GPU memory did not come back. nvidia-smi shows what holds it"
            return self.record(Result(job.name, Status.FAILED, notes=(note,)))
        path, started = self._log_path(job.name), time.monotonic()
        log.info("%s: running, log in %s", job.name, path)
        try:
            result = runner(job, path, self.echo)
        except (KeyboardInterrupt, SystemExit):
            seconds = time.monotonic() - started
            self.record(Result(job.name, Status.INTERRUPTED, seconds, log=path if path.exists() else None))
            raise
        if not result.status.is_failure:
            return self.record(result)
        if not self.echo:
            log.info("%s", "\n".join(log_tail(path).splitlines()[-_TAIL_LINES:]))
        errors = [] if result.notes_of(FAILED) else map(str.strip, _ERROR_LINE.findall(log_tail(path)))
        result = self.record(replace(result, notes=(*result.notes, *dict.fromkeys(errors))))
        raise_if_full(self.folder)
        return result

    def skip(self, name: str, reason: str) -> Result:
        """Report a job as not run."""
        return self.record(Result(name, Status.NOT_RUN, notes=(reason,)))

    def record(self, result: Result) -> Result:
        """Add a result that was reached without running a job."""
        log.info("%s: %s", result.name, result)
        self.results.append(result)
        return result

    def _log_path(self, name: str) -> Path:
        stem = re.sub(r"[^A-Za-z0-9._]+", "-", name)[-100:].strip("-.") or "job"
        is_taken = any(result.log == self.folder / f"{stem}.log" for result in self.results)
        return self.folder / (f"{stem}~{len(self.results)}.log" if is_taken else f"{stem}.log")


def _row(result: Result) -> tuple[str, ...]:
    return result.name, str(result), f"{result.seconds:.0f} s" if result.log else "", "\n".join(shortened(result.notes))


def _findings(result: Result) -> list[str]:
    """What the step that runs a suite must not hide behind its own exit status."""
    notes = result.notes_of(FAILED, STAND_IN)
    if result.status.is_failure and not result.notes_of(FAILED):
        notes = [f"{FAILED}as a whole: {result}", *result.notes]
    return [f"{result.name}: {note}" for note in notes]
