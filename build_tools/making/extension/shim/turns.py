"""As many compilers at once as there are jobs, and no file twice. A build shares these turns with its scout."""

import fcntl
import hashlib
import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

TURNS = "turns"  # the workspace's folder for these locks, which a scout's is a link to

_POLL_S = 0.02


@contextmanager
def turn(workspace: Path, output: str, jobs: int) -> Iterator[None]:
    """Wait until nobody else is making `output`, and then for a free seat."""
    with file_for(workspace, os.path.relpath(output, workspace), ".output").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with (workspace / TURNS / "queue").open("w") as queue:  # Only the one at its head looks for a seat.
            fcntl.flock(queue, fcntl.LOCK_EX)
            while not (seat := next(filter(None, (_sit(workspace, number) for number in range(jobs))), None)):
                time.sleep(_POLL_S)
        with seat:
            yield


def is_a_scouts(workspace: Path) -> bool:
    return (workspace / TURNS).is_symlink()


def busy_seats(workspace: Path, jobs: int) -> int:
    free = list(filter(None, (_sit(workspace, number) for number in range(jobs))))
    for seat in free:
        seat.close()
    return jobs - len(free)


def count_begun(workspace: Path) -> int:
    return len(list((workspace / TURNS).glob("*.output")))


def file_for(workspace: Path, name: str, suffix: str) -> Path:
    return workspace / TURNS / (hashlib.sha256(os.fsencode(name)).hexdigest() + suffix)


def _sit(workspace: Path, number: int) -> IO[str] | None:
    seat = (workspace / TURNS / f"{number}.seat").open("w")
    try:
        fcntl.flock(seat, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        seat.close()
        return None
    return seat
