"""Finding, reading and hashing files, and writing them so that a reader sees all or nothing."""

import errno
import functools
import hashlib
import json
import os
import re
import secrets
import sys
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, BinaryIO

from build_tools.support import disk
from build_tools.support.errors import ToolError, UsageError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_WILDCARDS = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}

CHUNK = 1 << 20


def chunks(path: Path) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(CHUNK):
            yield chunk


def sha256(content: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for chunk in content:
        digest.update(chunk)
    return digest.hexdigest()


def sha256_file(path: Path) -> str:
    return sha256(chunks(path))


def stamp(path: str | os.PathLike[str], follow_links: bool = True) -> str:
    """What the file system knows of a file, or nothing if it is gone. No write leaves the change time as it was."""
    try:
        status = os.stat(path, follow_symlinks=follow_links)  # noqa: PTH116
    except (FileNotFoundError, NotADirectoryError):
        return ""
    return f"{status.st_size}:{status.st_mtime_ns}:{status.st_ctime_ns}"


def fingerprint(*values: object) -> str:
    """A short name for JSON-like values, which changes whenever they do."""
    return hashlib.sha256(json.dumps(values, sort_keys=True, default=str).encode()).hexdigest()[:24]


def content_digest(contents: Mapping[str, bytes]) -> str:
    """The fingerprint of a set of named files."""
    return fingerprint({name: hashlib.sha256(content).hexdigest() for name, content in contents.items()})


def decode(content: bytes, where: object) -> str:
    """The one place where a file's bytes become text. Its line ends stay as they are."""
    try:
        return content.decode("utf-8-sig")
    except UnicodeDecodeError:
        raise UsageError(f"{where} is not UTF-8 text. Save it as UTF-8.") from None


def read_text(path: Path) -> str:
    """The same text, whichever editor saved the file."""
    return decode(path.read_bytes(), path).replace("\r\n", "\n")


def parse_toml(text: str) -> dict[str, Any]:
    """Raises ValueError for text that is not TOML."""
    return dict(tomllib.loads(text))


def to_json(value: object) -> str:
    return json.dumps(value, indent=2, sort_keys=True) + "\n"


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Open a file that replaces `path` only once the block has ended well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        with partial.open("wb") as file:
            yield file
        partial.replace(path)
    except OSError as error:
        error.filename = error.filename or str(path)
        raise
    finally:
        partial.unlink(missing_ok=True)


def write_files(contents: Mapping[Path, Iterable[bytes]]) -> None:
    """Files that belong together: none is replaced unless all could be read, and there is room for them."""
    with ExitStack() as stack:
        for path, content in contents.items():
            file = stack.enter_context(atomic_write(path))
            file.writelines(content)
            file.flush()


def write_text(path: Path, text: str) -> None:
    write_files({path: [text.encode()]})


def copy(source: Path, target: Path) -> None:
    write_files({target: chunks(source)})


def move(source: Path, target: Path) -> None:
    """Move a file atomically, even to another file system."""
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        copy(source, target)
        source.unlink()


def walk(folder: Path) -> Iterator[Path]:
    """Every file and symbolic link under a folder, bytecode aside, in an order that no locale changes."""
    for entry in sorted(os.scandir(folder), key=lambda entry: entry.name):
        if not entry.is_dir(follow_symlinks=False):
            yield folder / entry.name
        elif entry.name != "__pycache__":
            yield from walk(folder / entry.name)


def matches(name: str, patterns: Iterable[str]) -> bool:
    """Whether a relative path is one of these globs, or lies in a folder that is. Only `**` crosses a slash."""
    return any(_glob(pattern).fullmatch(name) for pattern in patterns)


@functools.cache
def _glob(pattern: str) -> re.Pattern[str]:
    def translate(match: re.Match[str]) -> str:
        return match["set"] or _WILDCARDS.get(match[0]) or re.escape(match[0])

    return re.compile(
        re.sub(r"\*\*/?|(?P<set>\[(?:a-z|A-Z|0-9|\w)+\])|.", translate, pattern.rstrip("/")) + "(?:/.*)?", re.DOTALL
    )


def expanded(text: str | Path) -> Path:
    """As a shell would read it, which leaves `~` alone in `--out=~/x`. pathlib raises for an unknown user."""
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def nearest_existing(path: Path) -> Path:
    """The path, or the closest one above it that exists. Unless that is a folder, no folder can be made there."""
    return next(each for each in (path, *path.parents) if os.path.lexists(each))


@contextmanager
def explained_os_errors() -> Iterator[None]:
    """Report a full disk, a forbidden folder and their like as messages."""
    try:
        yield
    except OSError as error:
        if disk.is_full(error):
            raise ToolError(disk.explain_full(error)) from None
        where = f"{error.filename}: " if error.filename else ""
        cure = "Check that path and its permissions, then run the command again."
        raise ToolError(f"{where}{error.strerror or error}.\n{cure}") from None
