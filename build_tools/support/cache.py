"""The build cache: folders named by their inputs, filled under a lock and checked before each use."""

import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from build_tools.support import disk, manifest
from build_tools.support.console import log
from build_tools.support.errors import UsageError
from build_tools.support.files import fingerprint, nearest_existing
from build_tools.support.scratch import remove_abandoned, scratch_folder

# What is fetched, and what is merely unpacked or installed from that.
_INPUT_KINDS = ("downloads", "tools", "environments", "wheelhouses")
# What a build computes. ENGINE_COMPILE_CACHE moves these, so that two builds can share inputs and nothing else.
_OUTPUT_KINDS = ("libraries", "members", "receipts", "ccache", "audits", "logs")
_UNKEYED_KINDS = ("ccache", "audits", "logs")
_KEY = re.compile(r".*[0-9a-f]{24}(\.part)?")


@dataclass(frozen=True)
class Item:
    """Something in the cache that can be removed by itself."""

    kind: str
    path: Path
    size: int
    last_used: float


@dataclass(frozen=True)
class Cache:
    root: Path
    outputs: Path

    @classmethod
    def from_environment(cls) -> "Cache":
        folders = disk.cache_folders()
        for variable, folder in folders.items():
            if not (file := nearest_existing(folder)).is_dir():
                raise UsageError(
                    f"the cache cannot be in {folder}, because {file} is a file. Set {variable} to a folder."
                )
        return cls(*folders.values())

    def folder(self, kind: str) -> Path:
        return (self.root if kind in _INPUT_KINDS else self.outputs) / kind

    def has(self, kind: str, key: str) -> bool:
        """Whether the entry looks complete, which takes no reading. Only `find` and `entry` vouch for its bytes."""
        return manifest.is_intact(self.folder(kind) / key, trust_dates=True)

    def find(self, kind: str, key: str, is_right: Callable[[Path], bool] = Path.is_dir) -> Path | None:
        """The entry, if it is complete and unaltered.

        A manifest vouches only for itself, and caches are carried about. `is_right` can hold an entry to its key.
        """
        folder = self.folder(kind) / key
        # Environments take gigabytes and are opened by every command. Nothing in one is copied into a wheel.
        return folder if manifest.is_intact(folder, trust_dates=kind == "environments") and is_right(folder) else None

    def entry(
        self, kind: str, key: str, fill: Callable[[Path], object], is_right: Callable[[Path], bool] = Path.is_dir
    ) -> Path:
        """The folder for `key`. Unless it is found, `fill` is given it empty, by one process at a time."""
        if found := self.find(kind, key, is_right):
            return found
        with _locked(folder := self.folder(kind) / key):
            if self.find(kind, key, is_right):
                return folder
            if (folder / manifest.NAME).exists():
                log.warning("The cache entry %s is damaged or out of date, and will be made again.", folder)
            _remove(folder)
            folder.mkdir()
            try:
                with disk.writing_in(folder):
                    fill(folder)
                    manifest.write(folder)
            except BaseException:
                _remove(folder)
                raise
        return folder

    def discard(self, entry: Path) -> None:
        with _locked(entry):
            _remove(entry)

    def memo(self, key: str, compute: Callable[[], bytes]) -> bytes:
        """A small result of the audit."""
        entry = self.entry("audits", fingerprint(key), lambda folder: (folder / "result").write_bytes(compute()))
        return (entry / "result").read_bytes()

    def scratch(self) -> AbstractContextManager[Path]:
        return scratch_folder(self.outputs / "scratch")

    def items(self) -> Iterator[Item]:
        for kind in (*_INPUT_KINDS, *_OUTPUT_KINDS):
            for path in sorted(self.folder(kind).glob("*")):
                # The cache may have been pointed at a folder that has a tools/ or downloads/ of the user's own.
                if path.suffix == ".lock" or not (kind in _UNKEYED_KINDS or _KEY.fullmatch(path.name)):
                    continue
                files = [file.lstat() for file in (path, *path.rglob("*"))]
                yield Item(kind, path, sum(file.st_size for file in files), max(file.st_mtime for file in files))

    def prune(self, unused_for_s: float) -> list[Item]:
        """Remove what has not been used for that long, unless it is being filled right now."""
        remove_abandoned(self.outputs / "scratch")
        removed = []
        for item in self.items():
            if time.time() - item.last_used >= unused_for_s:
                with suppress(Timeout), FileLock(f"{str(item.path).removesuffix('.part')}.lock", timeout=0):
                    _remove(item.path)
                    removed.append(item)
        return removed


def exclusive(lock: Path, user: str, otherwise: str) -> AbstractContextManager[object]:
    """Take a folder's lock file at once, or say that another such `user` has it, and what to do `otherwise`."""
    try:
        return FileLock(lock).acquire(blocking=False)
    except Timeout:
        raise UsageError(f"another {user} is using {lock.parent}. Wait for it, or {otherwise}.") from None


def _locked(path: Path) -> AbstractContextManager[object]:
    lock = FileLock(f"{path}.lock")  # which makes the folders above it
    try:
        return lock.acquire(timeout=1)
    except Timeout:
        log.info("Waiting for another build to finish %s", path)
        return lock.acquire()


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)
