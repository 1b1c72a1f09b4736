"""A batch's two files. A result's id names the line that it answers, so the output is all the state there is."""

import fcntl
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from engine.common.decoding import as_text
from engine.errors import ConfigError, writing
from engine.server.fingerprint import difference

_START = b'{"id": "batch_req_'

logger = logging.getLogger(__name__)


class Line(NamedTuple):
    number: int
    text: bytes
    id: str


def read_lines(path: Path) -> list[Line]:
    """Those that are not blank."""
    with _explaining(path):
        # A line that is not UTF-8 keeps its bytes, and fails alone.
        content = as_text(path.read_bytes().decode(errors="surrogateescape")).encode(errors="surrogateescape")
    if b"\0" in content[:4]:
        raise ConfigError(f"{path} has NUL bytes, as UTF-16 does. Save it as UTF-8.")
    texts = ((number, text.strip()) for number, text in enumerate(content.splitlines(), 1))
    return [Line(n, text, f"batch_req_{n}_{hashlib.sha256(text).hexdigest()[:16]}") for n, text in texts if text]


class Results:
    """Each is appended as it comes, and `put_in_order` sorts them at the end."""

    def __init__(self, path: Path, file: BinaryIO, lines: list[Line]) -> None:
        self._path, self._file, self._lines = path, file, lines
        self.done: dict[str, bytes] = {}
        self.failed = 0
        wanted = {line.id for line in lines}
        file.seek(0)
        *whole, rest = (content := file.read()).split(b"\n")
        for text in filter(bytes.strip, whole):
            result = self._ours(text)
            # A failed line is tried again, since it or the options may have been mended.
            if result["error"] is None:
                if result["id"] not in wanted:
                    raise self._foreign()
                self.done[result["id"]] = text + b"\n"
        if not (rest.startswith(_START) or _START.startswith(rest)):
            raise self._foreign()
        self._size = len(content) - len(rest)

    def refuse_others(self, fingerprint_of: Callable[[str], str | None]) -> None:
        """It gets a result's `model`, and gives None for one that is not served."""
        unmarked = 0
        for text in self.done.values():
            try:
                body = json.loads(text)["response"]["body"]
                stored, ours = body.get("system_fingerprint"), fingerprint_of(str(body["model"]))
            except (LookupError, TypeError, AttributeError):
                raise self._foreign() from None
            unmarked += stored is None
            if ours is None or stored not in (None, ours):
                raise ConfigError(
                    f"{self._path} holds answers of {difference(str(stored), ours or '')}. Run the command that wrote "
                    "it to go on. To start afresh, delete it or name another output file."
                )
        if unmarked:
            logger.warning("%d of them are from a release that did not record their model and options.", unmarked)

    def add(self, line: Line, result: dict[str, Any]) -> None:
        text = json.dumps({"id": line.id, **result}).encode() + b"\n"
        with _explaining(self._path):
            try:
                self._file.truncate(self._size)
                written = 0
                while written < len(text):
                    written += self._file.write(text[written:])
            except OSError:
                self._file.truncate(self._size)
                raise
        self._size += len(text)
        self.done[line.id] = text
        self.failed += result["error"] is not None

    def put_in_order(self) -> None:
        target, texts = self._path.resolve(), [self.done[line.id] for line in self._lines]
        if texts == list(self.done.values()) and sum(map(len, texts)) == target.stat().st_size:
            return
        ordered = target.with_name(f".{target.name}.ordered")
        try:
            with _explaining(ordered), ordered.open("wb") as file:
                file.writelines(texts)
                file.flush()
                os.fsync(file.fileno())
                shutil.copymode(target, ordered)
                ordered.replace(target)
        finally:
            ordered.unlink(missing_ok=True)

    def _ours(self, text: bytes) -> dict[str, Any]:
        with suppress(ValueError, RecursionError):
            if text.startswith(_START) and "error" in (result := json.loads(text)):
                return dict(result)
        raise self._foreign()

    def _foreign(self) -> ConfigError:
        return ConfigError(f"{self._path} holds something other than this input's results. Move it, or name another.")


@contextmanager
def open_results(path: Path, lines: list[Line]) -> Iterator[Results]:
    with _explaining(path):
        if path.exists() and not path.is_file():
            raise ConfigError(f"{path} is no ordinary file, which resuming needs. Name one.")
        file = path.open("a+b", buffering=0)
    with file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another run is writing {path}. Wait for it, or name another file.") from None
        yield Results(path, file, lines)


@contextmanager
def _explaining(path: Path) -> Iterator[None]:
    try:
        with writing(path.absolute().parent, "move the output file to another disk. Then run again: its results stay"):
            yield
    except OSError as error:
        raise ConfigError(f"Cannot use {path}: {error.strerror}. Check the path.") from None
