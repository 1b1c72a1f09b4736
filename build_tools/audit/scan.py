"""One pass over a wheel's member, which collects everything that the checks need from its content."""

import hashlib
import re
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import BinaryIO
from zipfile import ZipInfo

import msgspec

from build_tools.audit import elf
from build_tools.audit.archive import Archive, DamagedMemberError
from build_tools.audit.binary import Binary, installed_path
from build_tools.descriptions.host import Host
from build_tools.support.errors import UsageError
from build_tools.support.files import CHUNK, sha256

# Given a key and a way to compute its value, returns that value, perhaps as it was kept from before.
Memo = Callable[[str, Callable[[], bytes]], bytes]

MEMO_FROM_BYTES = 8 << 20
MAX_PATHS = 20_000
MAX_SYMBOLS = 2_000_000  # in all binaries, which are held in memory together
PATH = re.compile(rb"/(?<![\w./+-]/)[\w.+-]{1,255}(?:/[\w.+-]{1,255}){1,64}")

_CUDA_BANNERS = [re.compile(rb"Cuda compilation tools, release ([0-9]{1,2})\."), re.compile(rb"\+cuda([0-9]{1,2})\.")]
_ANY_SITE_PACKAGES = Path("lib/python3/site-packages")


@dataclass
class Scan:
    """The facts about one member. `paths` are the absolute paths in it, if it is a build's output."""

    size: int = 0
    sha256: str = ""
    paths: list[str] = field(default_factory=list)
    binary: Binary | None = None
    damage: str | None = None


def scan(archive: Archive, against: Host | None, memo: Memo | None) -> dict[str, Scan]:
    """Each member's, by its name. Only `against` an environment is it of use what the binaries export."""
    scans, symbols = {}, 0
    for member in archive.members:
        path = installed_path(member.filename, against.site_packages if against else _ANY_SITE_PACKAGES)
        try:
            found = _recall(archive, member, path, bool(against), memo)
        except DamagedMemberError as error:
            found = Scan(damage=str(error))
        scans[member.filename] = found
        symbols += len(found.binary.defined) + len(found.binary.undefined) if found.binary else 0
        if against and symbols > MAX_SYMBOLS:
            raise UsageError(f"{archive.name} has more than {MAX_SYMBOLS} symbols. Check it without --against.")
    return scans


def _recall(archive: Archive, member: ZipInfo, path: Path, exports: bool, memo: Memo | None) -> Scan:
    if memo is None or member.file_size < MEMO_FROM_BYTES:
        return _scan(archive, member, path, exports)
    # The key has all that decides a scan: this code, and the stored bytes, never what the wheel claims of them.
    settings = repr((path, exports, member.compress_type, member.file_size, member.CRC)).encode()
    code = (source.read_bytes() for source in sorted(Path(__file__).parent.glob("*.py")))
    key = sha256(chain([settings], code, archive.packed_chunks(member)))
    kept = memo(key, lambda: msgspec.json.encode(_scan(archive, member, path, exports), enc_hook=str))
    return msgspec.json.decode(kept, type=Scan, dec_hook=lambda _, text: Path(text))


def _scan(archive: Archive, member: ZipInfo, path: Path, exports: bool) -> Scan:
    if not archive.is_elf(member):  # Data, which may be far larger than the temporary folder, is only streamed.
        digest, size = hashlib.sha256(), 0
        for chunk in archive.chunks(member):
            digest.update(chunk)
            size += len(chunk)
        return Scan(size, digest.hexdigest(), _search_text(archive.chunks(member) if path.suffix == ".json" else ())[0])
    with archive.unpacked(member) as file:
        found = Scan(sha256=sha256(_chunks(file)), size=file.tell())
        found.paths, banner_cuda_major = _search_text(_chunks(file))
        try:
            if elf.Elf(file).machine:
                found.binary = binary = Binary.read(file, path, exports=exports, gpu_code=True)
                binary.cuda_major = binary.cuda_major or (banner_cuda_major if binary.machine_code else None)
        except elf.DamagedLibraryError as error:
            found.damage = str(error)
    return found


def _chunks(file: BinaryIO) -> Iterable[bytes]:
    file.seek(0)
    return iter(lambda: file.read(CHUNK), b"")


def _search_text(chunks: Iterable[bytes]) -> tuple[list[str], int | None]:
    """The absolute paths in a stream, and the CUDA major version that a banner in it names."""
    paths: set[bytes] = set()
    cuda_major = None
    rest = b""
    for chunk in chain(chunks, [b"\0"]):
        text = rest + chunk
        # A string that the chunk cuts short waits for the next one.
        cut = max(text.rfind(separator, -elf.MAX_NAME_BYTES) for separator in b'\0"') + 1 or len(text)
        text, rest = text[:cut], text[cut:]
        if len(paths) < MAX_PATHS:
            paths.update(PATH.findall(text))
        if cuda_major is None:
            cuda_major = next((int(match[1]) for banner in _CUDA_BANNERS if (match := banner.search(text))), None)
    return sorted(path.decode() for path in paths), cuda_major
