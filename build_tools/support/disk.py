"""The folders that the tools fill, and what to say when the disk of one is full."""

import errno
import os
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from build_tools.support.errors import how_to

_FULL = re.compile(f"{os.strerror(errno.ENOSPC)}|{os.strerror(errno.EDQUOT)}", re.IGNORECASE)
_PATH = re.compile(r"""(?<=['"`‘])/[^'"`’]+|(?<![^\s=(])/[^\s:,)]+""")  # noqa: RUF001 (GNU's quotes)
_NEARLY_FULL = 1 << 20


def cache_folders() -> dict[str, Path]:
    """By the variable that moves each: the whole cache, and then the part of it that builds compute."""
    root = os.environ.get("ENGINE_BUILD_CACHE") or Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "pinion")
    outputs = os.environ.get("ENGINE_COMPILE_CACHE") or Path(root, "outputs")
    folders = {"ENGINE_BUILD_CACHE": root, "ENGINE_COMPILE_CACHE": outputs}
    return {name: Path(os.path.expanduser(path)).resolve() for name, path in folders.items()}  # noqa: PTH111


def is_full(error: OSError) -> bool:
    """By its words, since `shutil.copytree` keeps no more of an error."""
    has_no_temporary = "No usable temporary directory" in str(error) and _free(_temporary()) < _NEARLY_FULL
    return has_no_temporary or bool(_FULL.search(str(error)))


def raise_if_said_full(output: str, cwd: Path | None = None) -> None:
    """For a program that failed. It raises an OSError, which nothing takes for a fault in the program's input."""
    if line := next((line for line in output.splitlines() if _FULL.search(line)), None):
        raise _no_space(_fullest(*map(Path, _PATH.findall(line))) or _fullest(*_usual_folders(), cwd or Path.cwd()))


def raise_if_full(*folders: Path) -> None:
    """For a program that failed and may not have said why: whether these folders, or the temporary one, are full."""
    if (fullest := _fullest(_temporary(), *folders)) and _free(fullest) < _NEARLY_FULL:
        raise _no_space(fullest)


@contextmanager
def writing_in(folder: Path) -> Iterator[None]:
    """A failed write names no file. This finds its folder while what filled the disk is still there."""
    try:
        yield
    except OSError as error:
        if is_full(error) and not error.filename:
            raise _no_space(_fullest(_temporary(), folder)) from None
        raise


def explain_full(error: OSError) -> str:
    """One line, with the folder and what would give it room."""
    named = [Path(os.fsdecode(name)) for name in (error.filename, error.filename2) if name]
    output = Path("/proc/self/fd/1").resolve()
    place = _fullest(*named) or _fullest(Path.cwd(), *[output] * output.is_file(), *_usual_folders()) or Path.cwd()
    place, reason = place.resolve(), os.strerror(errno.EDQUOT if error.errno == errno.EDQUOT else errno.ENOSPC)
    for variable, cache in cache_folders().items():
        if place.is_relative_to(cache):
            prune = how_to("cache", "prune --days 0")
            return f"{cache}: {reason}. Free some with {prune}, or set {variable} to a folder on a larger disk."
    temporary = _temporary()
    if place == temporary or re.match(rf"{re.escape(str(temporary))}/(pinion-|podman-|notes-)", str(place)):
        return f"{temporary}: {reason}. Free some there, or set TMPDIR to a folder on a larger disk."
    folder = next(each for each in (place, *place.parents) if each.is_dir())
    return f"{folder}: {reason}. Free some there, or use a folder on a larger disk."


def _no_space(where: Path | None) -> OSError:
    return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC), where and str(where))


def _usual_folders() -> list[Path]:
    return [*cache_folders().values(), _temporary()]


def _temporary() -> Path:
    return Path(tempfile.tempdir or os.environ.get("TMPDIR") or "/tmp").resolve()  # gettempdir() needs room itself.


def _fullest(*places: Path) -> Path | None:
    """The last of those on the disk with the least room, as a copy names its target last."""
    return min(reversed(places), key=_free, default=None)


def _free(place: Path) -> float:
    usage = shutil.disk_usage(next(each for each in (place, *place.absolute().parents) if os.path.exists(each)))  # noqa: PTH110
    return usage.free if usage.total else float("inf")  # /proc and its like have no size.
