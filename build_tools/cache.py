"""The build cache: folders named by their inputs, filled under a lock and checked before each use."""

import json
import logging
import os
import re
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from build_tools.errors import UsageError
from build_tools.files import sha256_file, walk, write_text
from build_tools.paths import expanded, obstacle

log = logging.getLogger(__name__)

# Written last, so a folder without it was interrupted. Its name carries the format version: a cache that
# another version wrote is filled again instead of being misread.
_MANIFEST = ".manifest-v1.json"
_EXECUTABLE = "*"

# What is fetched, and what is merely unpacked or installed from that.
_INPUT_KINDS = ("downloads", "tools", "environments", "wheelhouses")
# What a build computes. ENGINE_COMPILE_CACHE moves these, so that two builds can share inputs and nothing else.
_OUTPUT_KINDS = ("libraries", "members", "receipts", "ccache", "audits")
_UNKEYED_KINDS = ("ccache", "audits")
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
    def at(cls, root: Path) -> "Cache":
        return cls(root, root / "outputs")

    @classmethod
    def from_environment(cls) -> "Cache":
        default = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "pinion"
        root = _chosen_folder("ENGINE_BUILD_CACHE", default)
        return cls(root, _chosen_folder("ENGINE_COMPILE_CACHE", root / "outputs"))

    def folder(self, kind: str) -> Path:
        return (self.root if kind in _INPUT_KINDS else self.outputs) / kind

    def find(self, kind: str, key: str) -> Path | None:
        """The entry, if it is complete and unaltered."""
        folder = self.folder(kind) / key
        return folder if _is_intact(folder) else None

    def entry(self, kind: str, key: str, fill: Callable[[Path], object]) -> Path:
        """The folder for `key`. Unless it is intact already, `fill` is given it empty, by one process at a time."""
        if found := self.find(kind, key):
            return found
        folder = self.folder(kind) / key
        with _locked(folder):
            if _is_intact(folder):
                return folder
            if (folder / _MANIFEST).exists():
                log.warning("The cache entry %s is damaged, and will be made again.", folder)
            _remove(folder)
            folder.mkdir()
            try:
                fill(folder)
                _seal(folder)
            except BaseException as error:
                _remove(folder)
                if isinstance(error, OSError):
                    error.filename = error.filename or str(folder)
                raise
        return folder

    def sha256_of(self, path: Path) -> str:
        """The hash of a file in an entry that was just found intact, without reading the file again."""
        entry = next(folder for folder in path.parents if (folder / _MANIFEST).exists())
        _, content = json.loads((entry / _MANIFEST).read_bytes())[str(path.relative_to(entry))]
        return str(content).removesuffix(_EXECUTABLE)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary folder. Those that killed builds left behind are removed first."""
        parent = self.outputs / "scratch"
        with ExitStack() as stack:
            with _locked(parent):
                parent.mkdir(exist_ok=True)
                for folder in parent.iterdir():
                    with suppress(Timeout, OSError), FileLock(folder / ".lock", timeout=0):
                        _remove(folder)
                folder = Path(tempfile.mkdtemp(dir=parent))
                stack.enter_context(FileLock(folder / ".lock"))
            stack.callback(_remove, folder)
            yield folder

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
        with self.scratch():  # For its sweep.
            removed = []
        for item in self.items():
            if time.time() - item.last_used >= unused_for_s:
                with suppress(Timeout), FileLock(f"{str(item.path).removesuffix('.part')}.lock", timeout=0):
                    _remove(item.path)
                    removed.append(item)
        return removed


def _chosen_folder(variable: str, default: Path) -> Path:
    folder = expanded(os.environ.get(variable) or default).resolve()
    if file := obstacle(folder):
        raise UsageError(f"the cache cannot be in {folder}, because {file} is a file. Set {variable} to a folder.")
    return folder


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(f"{path}.lock")
    try:
        lock.acquire(timeout=1)
    except Timeout:
        log.info("Waiting for another build to finish %s", path)
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path, ignore_errors=True)
    else:
        path.unlink(missing_ok=True)


def _stamps(folder: Path) -> dict[str, str]:
    """What the file system knows of each file. No write leaves the change time as it was."""
    stamps = {}
    for path in walk(folder):
        if not path.name.lstrip(".").startswith(_MANIFEST.lstrip(".")):
            status = path.lstat()
            stamps[str(path)[len(str(folder)) + 1 :]] = f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"
    return stamps


def _content(path: Path) -> str:
    if path.is_symlink():
        return f"-> {path.readlink()}"
    return sha256_file(path) + (_EXECUTABLE if path.stat().st_mode & 0o100 else "")


def _seal(folder: Path) -> None:
    manifest = {name: [stamp, _content(folder / name)] for name, stamp in _stamps(folder).items()}
    write_text(folder / _MANIFEST, json.dumps(manifest))


def _is_intact(folder: Path) -> bool:
    """Compare a folder with its manifest, hashing only the files that were touched or copied since."""
    try:
        manifest = json.loads((folder / _MANIFEST).read_bytes())
        stamps = _stamps(folder)
        if stamps.keys() != manifest.keys():
            return False
        touched = [name for name, stamp in stamps.items() if stamp != manifest[name][0]]
        if any(_content(folder / name) != manifest[name][1] for name in touched):
            return False
    except (OSError, ValueError, LookupError, TypeError, AttributeError):
        return False
    with suppress(OSError):  # A read-only cache works too.
        if touched:
            write_text(folder / _MANIFEST, json.dumps({name: [stamps[name], manifest[name][1]] for name in stamps}))
        os.utime(folder / _MANIFEST)
    return True
