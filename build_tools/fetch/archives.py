"""Unpacking archives without letting a member land outside the target folder."""

import importlib
import shutil
import stat
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from io import BufferedIOBase
from pathlib import Path, PurePosixPath

from build_tools.support.errors import ToolError
from build_tools.support.files import CHUNK, walk

_LARGEST_UNPACKED = 16 << 30
_CURE = "Do not use this archive; check where your mirror got it."


def unzip(
    archive: Path | BufferedIOBase, target: Path, members: Callable[[str], bool] = lambda _: True, label: str = ""
) -> int:
    """Unpack the chosen members of a zip file or wheel, and count them."""
    label = label or (archive.name if isinstance(archive, Path) else "the archive")
    try:
        with zipfile.ZipFile(archive) as opened:
            for info in opened.infolist():
                path = PurePosixPath(info.filename)
                if path.is_absolute() or ".." in path.parts or stat.S_ISLNK(info.external_attr >> 16):
                    raise ToolError(f"{label} has a member that points outside it: {info.filename!r}. {_CURE}")
            chosen = [info for info in opened.infolist() if not info.is_dir() and members(info.filename)]
            if sum(info.file_size for info in chosen) > _LARGEST_UNPACKED:
                raise ToolError(f"{label} unpacks to more than {_LARGEST_UNPACKED >> 30} GiB. {_CURE}")
            for info in sorted(chosen, key=lambda info: info.header_offset):
                file = target / info.filename
                file.parent.mkdir(parents=True, exist_ok=True)
                with opened.open(info) as reader, file.open("wb") as writer:
                    shutil.copyfileobj(reader, writer, CHUNK)
                file.chmod(0o755 if info.external_attr >> 16 & 0o100 else 0o644)
    except (zipfile.BadZipFile, zlib.error, EOFError, NotImplementedError) as error:
        raise ToolError(f"{label} is not a sound zip file ({error}). {_CURE}") from None
    return len(chosen)


def untar(archive: Path, target: Path) -> None:
    """Unpack files, folders, and links that stay inside."""
    # Debian 12's Python has no filters. Where Python has them, its own have had more fixes than the backport's.
    tar = tarfile if hasattr(tarfile, "data_filter") else importlib.import_module("backports.tarfile")
    try:
        with tar.open(archive) as opened:
            if sum(member.size for member in opened) > _LARGEST_UNPACKED:
                raise ToolError(f"{archive.name} unpacks to more than {_LARGEST_UNPACKED >> 30} GiB. {_CURE}")
            opened.extractall(target, filter="data")
    except (tar.TarError, zlib.error, EOFError) as error:
        raise ToolError(f"{archive.name} is not a sound tar file ({error}). {_CURE}") from None


def unpack_conda(package: Path, prefix: Path) -> None:
    """Add a conda package's files to a prefix, as they are: no scripts run, and no path is written into them."""
    from rattler.package_streaming import extract

    # Each package is checked by itself first, so that none can write through a link that another has made.
    staging = prefix / ".staging"
    try:
        extract(package, staging)
    except Exception as error:  # rattler's errors have no common base class.
        raise ToolError(
            f"{package.name} could not be unpacked into {prefix}: {error}\nCheck the disk's free space."
        ) from None
    shutil.rmtree(staging / "info", ignore_errors=True)
    for file in list(walk(staging)):
        name = file.relative_to(staging)
        target = prefix / name
        if not all(path.resolve().is_relative_to(prefix.resolve()) for path in (target.parent, _pointee(file, target))):
            raise ToolError(f"{package.name} has a member that points outside it: {str(name)!r}. {_CURE}")
        target.parent.mkdir(parents=True, exist_ok=True)
        file.replace(target)
    shutil.rmtree(staging)


def _pointee(file: Path, target: Path) -> Path:
    return target.parent / file.readlink() if file.is_symlink() else target.parent
