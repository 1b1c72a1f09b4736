"""Temporary folders that go even if this process is killed."""

import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from build_tools.support.disk import writing_in

_PREFIX = "pinion-scratch-"
# A line means that all went well. Without one, the children that die with their parent get a moment to do so.
_CLEANER = 'read -r _ || { sleep 1; chmod -R u+rwX -- "$0"; rm -rf -- "$0"; }'
_pipes: set[int] = set()


def cleaner_pipes() -> tuple[int, ...]:
    """For a child that outlives this process a little: the folders stay for as long as it holds these open."""
    return tuple(_pipes)


@contextmanager
def removed_if_killed(folder: Path) -> Iterator[None]:
    silent = subprocess.DEVNULL
    command = ["/bin/sh", "-c", _CLEANER, str(folder)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=silent, stderr=silent, env={"PATH": os.defpath}, start_new_session=True
    ) as cleaner:
        assert cleaner.stdin is not None
        _pipes.add(pipe := cleaner.stdin.fileno())
        try:
            yield
        finally:
            _pipes.remove(pipe)
            cleaner.communicate(b"\n")


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """In TMPDIR, and not in the cache, whose path may hold a space. Many a build cannot cope with one."""
    # These are left where the cleaner was killed too, as when a whole container is. An empty one may be brand new.
    for old in Path(tempfile.gettempdir()).glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if old.lstat().st_uid == os.getuid() and any(old.iterdir()):
                with _held(old):
                    shutil.rmtree(old)
    with ExitStack() as guards, tempfile.TemporaryDirectory(prefix=_PREFIX) as name:
        guards.enter_context(_held(folder := Path(name).resolve()))
        guards.enter_context(removed_if_killed(folder))
        with writing_in(folder):
            yield folder


@contextmanager
def _held(folder: Path) -> Iterator[None]:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY | os.O_NOFOLLOW)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        yield
    finally:
        os.close(descriptor)
