"""Runs one job under a supervisor process."""

import codecs
import contextlib
import faulthandler
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path
from types import FrameType

from build_tools.support.errors import UsageError
from build_tools.support.isolation.job import NOTE_VARIABLE, Job, Result, Status
from build_tools.support.scratch import cleaner_pipes

_SUPERVISOR = Path(__file__).with_name("supervisor.py")
_STOP_SIGNALS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP)


@contextlib.contextmanager
def exit_on_signals() -> Iterator[None]:
    """Unwind on the first Ctrl-C, SIGTERM or SIGHUP, and ignore later ones so that the clean-up finishes."""
    stopping = False

    def stop(number: int, _: FrameType | None) -> None:
        nonlocal stopping
        if not stopping:
            stopping = True
            raise KeyboardInterrupt if number == signal.SIGINT else SystemExit(128 + number)

    # Inside another job, its timeout would otherwise abort this process to get a stack, and skip the clean-up.
    faulthandler.register(signal.SIGUSR1, file=2)
    # Whoever started this process with a signal ignored, as nohup does, meant it.
    heeded = [number for number in _STOP_SIGNALS if signal.getsignal(number) != signal.SIG_IGN]
    previous = {number: signal.signal(number, stop) for number in heeded}
    try:
        yield
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def run_isolated(job: Job, log: Path, echo: bool = False) -> Result:
    """Run `job` with its output in `log`, and on standard error too if `echo` is set.

    Every descendant is gone when this returns or raises.
    """
    if sys.platform != "linux":
        raise UsageError("isolated runs need Linux, which can keep hold of orphaned processes. Use a container.")
    log.parent.mkdir(parents=True, exist_ok=True)
    started = time.monotonic()
    with tempfile.NamedTemporaryFile("r", prefix="notes-", encoding="utf-8", errors="replace") as notes_file:
        env = {"PYTHONFAULTHANDLER": "1", "PYTHONUNBUFFERED": "1", **(os.environ if job.env is None else job.env)}
        log.write_bytes(b"")
        with supervised(replace(job, env=env | {NOTE_VARIABLE: notes_file.name}), log) as supervisor:
            if echo:
                _follow(log, supervisor)
            assert supervisor.stdout is not None
            reply = supervisor.stdout.read()
        notes = [*job.notes, *filter(str.strip, notes_file.read().splitlines())]
    outcome = json.loads(reply) if reply else {"status": "failed", "exit_code": None, "survivors": []}
    if not reply:
        notes.append("the process that watched this job died, so its descendants may still be running")
    if outcome["survivors"]:
        notes.append(f"processes {outcome['survivors']} could not be killed")
    status = Status.FAILED if outcome["survivors"] else Status(outcome["status"])
    return Result(job.name, status, time.monotonic() - started, outcome["exit_code"], tuple(notes), log)


@contextlib.contextmanager
def supervised(job: Job, log: Path) -> Iterator[subprocess.Popen[str]]:
    """Start `job`, which appends to `log`. It is stopped when the block ends, or when this process dies.

    The process that is yielded prints the outcome as JSON, and ends once every descendant has.
    """
    request = asdict(replace(job, env=None if job.env is None else dict(job.env)))
    with (
        log.open("ab") as output,
        # In a session of its own, a terminal's Ctrl-C reaches the runner alone.
        subprocess.Popen(
            [sys.executable, _SUPERVISOR],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=output,
            text=True,
            start_new_session=True,
            pass_fds=tuple(cleaner_pipes),
        ) as supervisor,
    ):
        assert supervisor.stdin is not None
        try:
            print(json.dumps(request, default=str), file=supervisor.stdin, flush=True)
            yield supervisor
        finally:
            with contextlib.suppress(BrokenPipeError):
                supervisor.stdin.close()
            supervisor.wait()


def _follow(log: Path, supervisor: subprocess.Popen[str]) -> None:
    decoder = codecs.getincrementaldecoder("utf-8")("replace")
    with log.open("rb") as file:
        while True:
            finished = supervisor.poll() is not None
            while chunk := file.read(1 << 16):
                print(decoder.decode(chunk), end="", file=sys.stderr, flush=True)
            if finished:
                return
            time.sleep(0.1)
