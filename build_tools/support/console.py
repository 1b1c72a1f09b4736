"""What a command says while it works. Results go to standard output, and never through here.

INFO names a phase and WARNING something to act on: both are shown. DEBUG is a detail, such as one download or one
compiled file, which goes to a log and is shown only with --verbose.
"""

import importlib.util
import logging
import os
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from build_tools.support.disk import cache_folders

log = logging.getLogger("build_tools")

VERBOSE_VARIABLE = "PINION_VERBOSE"
_LOGS_KEPT = 100


class _Screen(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        # Looked up each time, since a progress bar replaces the stream in order to stay below the text.
        with suppress(BrokenPipeError):
            print(self.format(record), file=sys.stderr, flush=True)


class _LogFile(logging.Handler):
    """All that a command says. The file is made at the first detail, so a command with none leaves no log."""

    def __init__(self, verb: str) -> None:
        super().__init__()
        self.setFormatter(logging.Formatter("%(asctime)s %(message)s", "%H:%M:%S"))
        self.path: Path | None = None
        self._name_in_cache = f"{time.strftime('%Y%m%d-%H%M%S')}-{verb}-{os.getpid()}.log"
        self._unwritten: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        self._unwritten.append(self.format(record) + "\n")
        if self.path or record.levelno == logging.DEBUG:
            # A full disk is the command's to report, if it meets one. These lines then wait for the next.
            with suppress(OSError):
                with (path := self.path or self._new_path()).open("a", encoding="utf-8", errors="replace") as file:
                    file.writelines(self._unwritten)
                self.path, self._unwritten = path, []

    def _new_path(self) -> Path:
        folder = (cache_folders()["ENGINE_COMPILE_CACHE"] / "logs").resolve()  # A rebuild links it to one that lasts.
        folder.mkdir(parents=True, exist_ok=True)
        for old in sorted(folder.glob("*.log"), reverse=True)[_LOGS_KEPT - 1 :]:
            old.unlink(missing_ok=True)
        return folder / self._name_in_cache


@contextmanager
def reporting(verb: str, *, verbose: bool = False) -> Iterator[None]:
    """Show the phases and warnings, keep the details, and say at the end where they are."""
    if verbose:
        os.environ[VERBOSE_VARIABLE] = "1"  # for the builds that this one starts
    verbose = os.environ.get(VERBOSE_VARIABLE) == "1"
    screen, file = _Screen(), _LogFile(verb)
    screen.setLevel(logging.DEBUG if verbose else logging.INFO)
    log.setLevel(logging.DEBUG)
    log.handlers = [screen] if verbose else [screen, file]
    try:
        yield
    finally:
        log.handlers = []
        if file.path:
            print(f"Log: {file.path}", file=sys.stderr)


@contextmanager
def progress(
    label: str, total: int | None, done: int = 0, *, in_bytes: bool = False
) -> Iterator[Callable[[int], None]]:
    """A bar on a terminal, which is gone afterwards. Yields the function that moves it on by a count."""
    # nox installs the tools' environment before there is one that has rich.
    if not sys.stderr.isatty() or not importlib.util.find_spec("rich"):
        yield lambda _: None
        return
    from rich import progress as bars
    from rich.console import Console

    count = [bars.DownloadColumn(), bars.TransferSpeedColumn()] if in_bytes else [bars.MofNCompleteColumn()]
    title = bars.TextColumn("  {task.description}", markup=False)
    columns = title, bars.BarColumn(), *count * (in_bytes or bool(total)), bars.TimeElapsedColumn()
    console = Console(stderr=True, soft_wrap=True)
    with bars.Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(label, total=total, completed=done)
        yield lambda step: bar.advance(task, step)
