"""Open a wheel that may come from anyone, within stated limits."""

import io
import re
import struct
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, BinaryIO
from zipfile import ZIP_DEFLATED, ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from build_tools.audit.elf import MAGIC
from build_tools.support.disk import writing_in
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import CHUNK

MAX_MEMBERS = 100_000
MAX_INDEX_BYTES = 32 << 20  # the zip directory, RECORD, and any other member that is parsed whole
MAX_UNPACKED_BYTES = 16 << 30
MAX_EXPANSION = 100  # unpacked size over archive size, once past EXPANSION_GRACE_BYTES
EXPANSION_GRACE_BYTES = 64 << 20

_ZIP_ERRORS = (BadZipFile, zlib.error, EOFError, ValueError, NotImplementedError, OverflowError, OSError)


class DamagedMemberError(ToolError):
    """One member cannot be unpacked."""


class _BoundedReader(io.BufferedReader):
    """zipfile reads the whole directory in one call, at whatever size the file claims."""

    def read(self, size: int | None = -1) -> bytes:
        if size is not None and size > MAX_INDEX_BYTES:
            raise BadZipFile(f"its directory takes {size} bytes, and the limit is {MAX_INDEX_BYTES}")
        return super().read(size)


class Archive:
    """The members of a wheel. Nothing is ever extracted under a name that the wheel chose."""

    def __init__(self, file: io.BufferedReader, name: str) -> None:
        self._file, self.name = file, name
        self._zip = ZipFile(file)
        self.size = file.seek(0, io.SEEK_END)
        self.entries = self._zip.infolist()
        self.members = [entry for entry in self.entries if not entry.filename.endswith("/")]

    def find(self, pattern: str) -> ZipInfo | None:
        return next((member for member in self.members if re.fullmatch(pattern, member.filename)), None)

    def chunks(self, member: ZipInfo) -> Iterator[bytes]:
        """The member's content, a megabyte at a time."""
        with self._open(member) as stream:
            while chunk := stream.read(CHUNK):
                yield chunk

    def read(self, member: ZipInfo) -> bytes:
        """The content of a small member."""
        if member.file_size > MAX_INDEX_BYTES:
            raise DamagedMemberError(f"it has {member.file_size} bytes, and the limit is {MAX_INDEX_BYTES}")
        return b"".join(self.chunks(member))

    def is_elf(self, member: ZipInfo) -> bool:
        with self._open(member) as stream:
            return stream.read(len(MAGIC)) == MAGIC

    @contextmanager
    def unpacked(self, member: ZipInfo) -> Iterator[BinaryIO]:
        """For a binary, whose tables are read in any order: a nameless temporary file, or memory if it is small."""
        is_small = member.file_size <= CHUNK
        with writing_in(Path(tempfile.gettempdir())), io.BytesIO() if is_small else tempfile.TemporaryFile() as file:
            file.writelines(self.chunks(member))
            file.seek(0)
            yield file

    def packed_chunks(self, member: ZipInfo) -> Iterator[bytes]:
        """The member as the archive stores it, which costs no inflating."""
        with self._open(member):  # Opening checks the member's own header.
            self._file.seek(member.header_offset + 26)
            self._file.seek(sum(struct.unpack("<HH", self._file.read(4))), io.SEEK_CUR)  # its name and extra field
            for left in range(member.compress_size, 0, -CHUNK):
                yield self._file.read(min(left, CHUNK))

    @contextmanager
    def _open(self, member: ZipInfo) -> Iterator[IO[bytes]]:
        try:
            with self._zip.open(member) as stream:
                yield stream
        except _ZIP_ERRORS as error:
            raise DamagedMemberError(f"it cannot be unpacked ({error})") from None


@contextmanager
def open_wheel(path: Path) -> Iterator[Archive]:
    """Open `path`, or raise UsageError if it is no zip archive or is past a limit."""
    if not path.is_file():
        raise UsageError(f"{path} is not a file. Give the path of a .whl file.")
    try:
        file = _BoundedReader(io.FileIO(path))
    except OSError as error:
        raise UsageError(f"{path} cannot be opened: {error.strerror}. Check its permissions.") from None
    with file:
        try:
            archive = Archive(file, path.name)
        except _ZIP_ERRORS as error:
            raise UsageError(f"{path} is not a readable wheel: {error}. Download or build it again.") from None
        if reason := _refusal(archive):
            raise UsageError(f"{path} is refused unread: {reason}. Do not install it unless you trust its source.")
        yield archive


def name_problem(entry: ZipInfo) -> str | None:
    """Why unpacking this entry would be unsafe, if it would."""
    name = entry.orig_filename
    if re.match(r"/|[A-Za-z]:", name) or ".." in name.split("/"):
        return "it points outside the folder that it is unpacked into"
    if "\\" in name or not name.isprintable() or {"", "."} & set(name.removesuffix("/").split("/")):
        return "its name has a backslash, a control character or an empty part, so tools disagree on where it goes"
    if entry.external_attr >> 28 == 0xA:
        return "it is a symbolic link, which wheels cannot hold"
    return None


def _refusal(archive: Archive) -> str | None:
    unpacked = sum(entry.file_size for entry in archive.entries)
    if len(archive.entries) > MAX_MEMBERS:
        return f"it has {len(archive.entries)} members, and the limit is {MAX_MEMBERS}"
    if unpacked > MAX_UNPACKED_BYTES:
        return f"it unpacks to {unpacked} bytes, and the limit is {MAX_UNPACKED_BYTES}"
    if unpacked > max(EXPANSION_GRACE_BYTES, MAX_EXPANSION * archive.size):
        return f"it unpacks to {unpacked // archive.size} times its size, and the limit is {MAX_EXPANSION}"
    if sum(entry.compress_size for entry in archive.entries) > archive.size:
        return "its members overlap"
    # zipfile cannot bound the output of its other decompressors.
    if any(entry.compress_type not in {ZIP_STORED, ZIP_DEFLATED} or entry.flag_bits & 1 for entry in archive.entries):
        return "it has a member that is encrypted, or compressed with something other than deflate"
    return None
