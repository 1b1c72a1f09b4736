"""Progress of a download: a bar on a terminal, one plain line in a log."""

import logging
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

log = logging.getLogger(__name__)


@contextmanager
def transfer(label: str, done: int, total: int | None) -> Iterator[Callable[[int], None]]:
    """Yield the function to call with the size of each chunk."""
    size = f" ({total / 1e6:.1f} MB)" if total else ""
    log.info("%s %s%s", "Resuming" if done else "Downloading", label, size)
    columns = TextColumn(" "), BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn()
    if not sys.stderr.isatty():
        yield lambda _: None
        return
    with Progress(*columns, console=Console(stderr=True), transient=True) as progress:
        task = progress.add_task(label, total=total, completed=done)
        yield lambda count: progress.advance(task, count)
