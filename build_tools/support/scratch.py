"""Temporary folders that go even if this process is killed."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from subprocess import DEVNULL, PIPE, Popen

from filelock import FileLock

from build_tools.support.disk import writing_in

_PREFIX = "pinion-tmp-"
# A line means that all went well. Without one, the children that die with their parent get a moment to do so.
_CLEANER = 'read -r _ || { sleep 1; chmod -R u+rwX -- "$0"; rm -rf -- "$0"; }'
# The folders stay for as long as these are open, so a child that outlives this process a little inherits them.
cleaner_pipes: set[int] = set()


@contextmanager
def scratch_folder(parent: Path | None = None) -> Iterator[Path]:
    """By default in TMPDIR, and not in the cache, whose path may hold a space. Many a build cannot cope with one."""
    remove_abandoned(parent := parent or Path(tempfile.gettempdir()))
    parent.mkdir(parents=True, exist_ok=True)
    with ExitStack() as guards, tempfile.TemporaryDirectory("", _PREFIX, parent, ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        guards.enter_context(FileLock(folder / ".lock"))
        command, variables = ["/bin/sh", "-c", _CLEANER, name], {"PATH": os.defpath}
        cleaner = Popen(command, stdin=PIPE, stdout=DEVNULL, stderr=DEVNULL, env=variables, start_new_session=True)
        guards.callback(cleaner.communicate, b"\n")
        assert cleaner.stdin is not None
        cleaner_pipes.add(pipe := cleaner.stdin.fileno())
        guards.callback(cleaner_pipes.remove, pipe)
        with writing_in(folder):
            yield folder


def remove_abandoned(parent: Path) -> None:
    """Those whose cleaner was killed too, as when a whole container is. One with only its lock may be brand new."""
    for old in parent.glob(f"{_PREFIX}*"):
        with suppress(OSError):
            if old.lstat().st_uid == os.getuid() and not old.is_symlink() and len(list(old.iterdir())) > 1:
                with FileLock(old / ".lock", timeout=0):
                    shutil.rmtree(old)
