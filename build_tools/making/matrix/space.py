"""Making room for the next torch, by removing those that no remaining cell needs."""

import fcntl
import shutil
import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from packaging.utils import parse_wheel_filename

from build_tools.descriptions.extension import Extension
from build_tools.descriptions.locks import LockedFile
from build_tools.support.cache import Cache, Item
from build_tools.support.console import log
from build_tools.support.files import nearest_existing

# For torch's wheels, torch installed, the compilers and a build.
_ROOM_WITH_CUDA, _ROOM_WITHOUT = 20 << 30, 4 << 30
_WORTH_REMOVING = 20 << 20
# What another command has touched more lately, it may still be using.
_IDLE_S = 6 * 3600


@contextmanager
def using(torch: Sequence[LockedFile], cache: Cache) -> Iterator[None]:
    """Keeps another matrix on this machine from removing it."""
    with _marker(torch, cache).open("a") as file:
        fcntl.flock(file, fcntl.LOCK_SH)
        yield


def make_room(remaining: Sequence[Extension], finished: Sequence[Extension], cache: Cache) -> None:
    """For the first of `remaining`."""
    room = _ROOM_WITH_CUDA if remaining[0].cuda else _ROOM_WITHOUT
    if _free(cache) >= room:
        return
    busy = [recipe for recipe in finished if _is_in_use(recipe.torch, cache)]
    needed = {file for recipe in (*remaining, *busy) for file in recipe.files}
    done = {file for recipe in finished for file in recipe.torch}
    for item in sorted(cache.items(), key=lambda item: item.last_used):
        is_idle = time.time() - item.last_used > _IDLE_S and item.size > _WORTH_REMOVING
        is_torchs = item.kind == "downloads" or (item.kind == "environments" and item.path.name.startswith("torch-"))
        if is_torchs and not _holds(item, needed) and (_holds(item, done) or (is_idle and _can_be_fetched(item))):
            log.info("Space is short, so removing %s (%.1f GB)", item.path, item.size / 1e9)
            cache.discard(item.path)
            if _free(cache) >= room:
                return


def _free(cache: Cache) -> int:
    return shutil.disk_usage(nearest_existing(cache.root)).free


def _can_be_fetched(item: Item) -> bool:
    """Not the pinned compilers' packages, nor an sdist, which an index may have dropped."""
    return item.kind == "environments" or any(item.path.glob("*.whl"))


def _holds(item: Item, files: Collection[LockedFile]) -> bool:
    """Whether it is the download of one of these, or an installation of one that is a torch."""
    if item.kind == "downloads":
        return any(file.sha256 == item.path.name for file in files)
    for file in (file for file in files if file.name == "torch"):
        with suppress(OSError):
            stated = (item.path / f"torch-{file.version}.dist-info/WHEEL").read_text()
            if any(f"Tag: {tag.interpreter}-{tag.abi}-" in stated for tag in parse_wheel_filename(file.filename)[3]):
                return True
    return False


def _marker(torch: Sequence[LockedFile], cache: Cache) -> Path:
    cache.folder("environments").mkdir(parents=True, exist_ok=True)
    sha256 = next(file.sha256 for file in torch if file.name == "torch")
    return cache.folder("environments") / f"in-use-{sha256[:24]}.lock"


def _is_in_use(torch: Sequence[LockedFile], cache: Cache) -> bool:
    with _marker(torch, cache).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False
