"""A series of isolated jobs that ends in a report, however it ends."""

import contextlib
import logging
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from build_tools.support.disk import raise_if_full, raise_if_said_full
from build_tools.support.errors import UsageError
from build_tools.support.isolation import gpu
from build_tools.support.isolation.job import Job, Result, Status
from build_tools.support.isolation.notes import FAILED, STAND_IN, errors_in, has_note, pass_on, shortened
from build_tools.support.isolation.report import describe, log_tail, print_table, write_junit
from build_tools.support.isolation.runner import exit_on_signals, run_isolated

logger = logging.getLogger(__name__)

_TAIL_LINES = 200


class Suite:
    """Runs jobs in turn, each with a log in `folder`. On exit it prints a table and writes `junit.xml` there.

    With `echo` the jobs' output is shown as it comes; without, only the end of a failed job's.
    """

    def __init__(self, name: str, folder: Path, *, echo: bool = False, gpu_timeout: float = 60.0) -> None:
        self.name = name
        self.folder = folder
        self.results: list[Result] = []
        self._echo = echo
        self._gpu_timeout = gpu_timeout
        self._gpu_baseline: dict[str, int] | None = None
        self._exit_stack = contextlib.ExitStack()

    def __enter__(self) -> "Suite":
        try:
            self.folder.mkdir(parents=True, exist_ok=True)
            # An earlier run's report must not be taken for this one's if this one is killed.
            self.junit.unlink(missing_ok=True)
        except OSError as error:
            raise_if_said_full(str(error))
            raise UsageError(f"cannot write reports to {self.folder}: {error.strerror}. Use another folder.") from None
        self._exit_stack.enter_context(exit_on_signals())
        return self

    def __exit__(self, *_: object) -> None:
        with self._exit_stack:
            if self.results:
                try:
                    write_junit(self.name, self.results, self.junit)
                finally:  # The results are shown even if the disk has no room for them.
                    print_table(("Name", "Result", "Time", "Notes"), self._rows())
                    pass_on(list(self._findings()), failed=bool(self.exit_status))
                logger.info("Logs and JUnit XML are in %s", self.folder)

    @property
    def junit(self) -> Path:
        return self.folder / "junit.xml"

    @property
    def exit_status(self) -> int:
        """1 if any job failed, timed out or was interrupted, else 0."""
        return int(any(result.status.is_failure for result in self.results))

    def run(self, job: Job, runner: Callable[[Job, Path, bool], Result] = run_isolated) -> Result:
        """Run a job. One that uses a GPU starts only when the memory of those before it is free again."""
        if job.uses_gpu and (held := self._gpu_memory_held()):
            note = f"not started: {held >> 20} MiB of GPU memory did not come back. nvidia-smi shows what holds it"
            return self.record(Result(job.name, Status.FAILED, notes=(note,)))
        log = self._log_path(job.name)
        logger.info("%s: running, log in %s", job.name, log)
        started = time.monotonic()
        try:
            result = runner(job, log, self._echo)
        except (KeyboardInterrupt, SystemExit):
            seconds = time.monotonic() - started
            self.record(Result(job.name, Status.INTERRUPTED, seconds, log=log if log.exists() else None))
            raise
        if result.status.is_failure and not has_note(result.notes, FAILED):
            result = replace(result, notes=(*result.notes, *errors_in(log_tail(log))))
        if result.status.is_failure and not self._echo:
            logger.info("%s", "\n".join(log_tail(log).splitlines()[-_TAIL_LINES:]))
        self.record(result)
        if result.status.is_failure:
            raise_if_full(self.folder)
        return result

    def skip(self, name: str, reason: str) -> Result:
        """Report a job as not run."""
        return self.record(Result(name, Status.NOT_RUN, notes=(reason,)))

    def record(self, result: Result) -> Result:
        """Add a result that was reached without running a job."""
        logger.info("%s: %s", result.name, describe(result))
        self.results.append(result)
        return result

    def _gpu_memory_held(self) -> int:
        if self._gpu_baseline is None:
            self._gpu_baseline = gpu.used_memory()
            return 0
        return gpu.wait_for_memory(self._gpu_baseline, self._gpu_timeout)

    def _log_path(self, name: str) -> Path:
        stem = re.sub(r"[^A-Za-z0-9._]+", "-", name)[-100:].strip("-.") or "job"
        log = self.folder / f"{stem}.log"
        if any(result.log == log for result in self.results):
            return self.folder / f"{stem}~{len(self.results)}.log"
        return log

    def _rows(self) -> Iterator[tuple[str, ...]]:
        for result in self.results:
            seconds = f"{result.seconds:.0f} s" if result.log else ""
            yield result.name, describe(result), seconds, "\n".join(shortened(result.notes))

    def _findings(self) -> Iterator[str]:
        """What the step that runs this suite must not hide behind its own exit status."""
        for result in self.results:
            notes = [note for note in result.notes if any(has_note([note], kind) for kind in (FAILED, STAND_IN))]
            if result.status.is_failure and not has_note(notes, FAILED):
                notes = [f"{FAILED}as a whole: {describe(result)}", *result.notes]
            yield from (f"{result.name}: {note}" for note in notes)
