"""Writing a wheel's zip file, byte for byte the same everywhere.

zipfile cannot do it: it deflates with whichever zlib the interpreter was linked to, and cannot take a member that
is deflated already, which is what spares each build from compressing NCCL again.
"""

import base64
import csv
import hashlib
import io
import json
import struct
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import BinaryIO

from zlib_ng import zlib_ng

from build_tools.support.cache import Cache
from build_tools.support.errors import ToolError
from build_tools.support.files import chunks, fingerprint

LEVEL = 6

_LARGEST_ZIP = 0xFFFFFFFF  # without the Zip64 extension
_UNIX, _VERSION, _UTF8_NAMES, _DEFLATED = 3 << 8, 20, 1 << 11, 8


@dataclass(frozen=True)
class Member:
    """A file in deflated form."""

    stream: bytes | Path
    stream_size: int
    size: int
    crc32: int
    sha256: str
    executable: bool = False


def small_member(content: bytes, executable: bool = False) -> Member:
    stream = io.BytesIO()
    size, crc32, sha256 = _deflate([content], stream.write)
    return Member(stream.getvalue(), stream.tell(), size, crc32, sha256, executable)


def library_member(name: str, sha256: str, locate: Callable[[], Path], cache: Cache) -> Member:
    """The library with this hash, deflated once ever."""

    def fill(entry: Path) -> None:
        with (entry / "stream").open("wb") as stream:
            facts = _deflate(chunks(path := locate()), stream.write)
        if facts[2] != sha256:
            raise ToolError(f"{path} changed in the cache while it was packed. Build again.")
        (entry / "facts.json").write_text(json.dumps(facts))

    entry = cache.entry("members", f"{name}-{fingerprint(sha256, metadata.version('zlib-ng'), LEVEL)}", fill)
    size, crc32, _ = json.loads((entry / "facts.json").read_text())
    return Member(entry / "stream", (entry / "stream").stat().st_size, size, crc32, sha256, executable=True)


def write_wheel(file: BinaryIO, members: Mapping[str, Member], dist_info: str, timestamp: int) -> None:
    """Write the members in order of name, the .dist-info last, and a RECORD of them."""
    ordered = dict(sorted(members.items(), key=lambda item: (item[0].startswith(dist_info), item[0])))
    record_name = f"{dist_info}/RECORD"
    record = io.StringIO()
    rows = [(name, _record_hash(member), member.size) for name, member in ordered.items()]
    csv.writer(record, lineterminator="\n").writerows([*rows, (record_name, "", "")])
    write_zip(file, ordered | {record_name: small_member(record.getvalue().encode())}, timestamp)


def write_zip(file: BinaryIO, members: Mapping[str, Member], timestamp: int) -> None:
    if len(members) >= 0xFFFF or sum(member.size + 4096 for member in members.values()) >= _LARGEST_ZIP:
        raise ToolError("a wheel holds at most 4 GiB in 65,534 files. Take something out of the package.")
    year, month, day, hour, minute, second = time.gmtime(timestamp)[:6]
    dos_time, dos_date = hour << 11 | minute << 5 | second // 2, (year - 1980) << 9 | month << 5 | day
    directory = b""
    for name, member in members.items():
        encoded = name.encode()
        header = struct.pack(
            "<5H3I2H",
            *(_VERSION, _UTF8_NAMES, _DEFLATED, dos_time, dos_date),
            *(member.crc32, member.stream_size, member.size, len(encoded), 0),
        )
        mode = 0o100755 if member.executable else 0o100644
        directory += b"PK\1\2" + struct.pack("<H", _UNIX | _VERSION) + header
        directory += struct.pack("<3H2I", 0, 0, 0, mode << 16, file.tell()) + encoded
        file.write(b"PK\3\4" + header + encoded)
        file.writelines(chunks(member.stream) if isinstance(member.stream, Path) else [member.stream])
    end = struct.pack("<4H2IH", 0, 0, len(members), len(members), len(directory), file.tell(), 0)
    file.write(directory + b"PK\5\6" + end)


def _deflate(content: Iterable[bytes], write: Callable[[bytes], object]) -> tuple[int, int, str]:
    compressor = zlib_ng.compressobj(LEVEL, zlib_ng.DEFLATED, -zlib_ng.MAX_WBITS)
    size, crc32, digest = 0, 0, hashlib.sha256()
    for chunk in content:
        write(compressor.compress(chunk))
        size, crc32 = size + len(chunk), zlib_ng.crc32(chunk, crc32)
        digest.update(chunk)
    write(compressor.flush())
    return size, crc32, digest.hexdigest()


def _record_hash(member: Member) -> str:
    return "sha256=" + base64.urlsafe_b64encode(bytes.fromhex(member.sha256)).decode().rstrip("=")
