"""A name for a build's log that no other running build has."""

import fcntl
import itertools
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

LOG_FILE = "build_extension.log"


@contextmanager
def claimed_log(out: Path) -> Iterator[Path]:
    """`build_extension.log`, or else `build_extension.2.log` and so on. One that stays empty is removed."""
    out.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        path = out / (LOG_FILE if number == 1 else LOG_FILE.replace(".", f".{number}."))
        with path.open("ab") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                continue
            if os.fstat(file.fileno()).st_nlink == 0:  # Its last owner has just removed it.
                continue
            try:
                yield path
            finally:
                with suppress(OSError):
                    if path.stat().st_size == 0:
                        path.unlink()
            return
