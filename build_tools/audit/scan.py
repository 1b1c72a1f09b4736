"""One pass over a wheel's member, which collects everything that the checks need from its content."""

import hashlib
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import BinaryIO
from zipfile import ZipInfo

import msgspec

from build_tools.audit import elf, fatbin, manylinux
from build_tools.audit.archive import Archive, DamagedMemberError
from build_tools.support.disk import writing_in
from build_tools.support.files import sha256

# Given a key and a way to compute its value, returns that value, perhaps as it was kept from before.
Memo = Callable[[str, Callable[[], bytes]], bytes]

MEMO_FROM_BYTES = 8 << 20
MAX_PATHS = 20_000
PATH = re.compile(rb"/(?<![\w./+-]/)[\w.+-]{1,255}(?:/[\w.+-]{1,255}){1,64}")

_CUDA_LIBRARY = re.compile(r"lib(?:cudart|cublas|cublasLt|nvrtc|nvJitLink)(?:-\w+)?\.so\.([0-9]{1,2})\b")
_CUDA_BANNERS = [re.compile(rb"Cuda compilation tools, release ([0-9]{1,2})\."), re.compile(rb"\+cuda([0-9]{1,2})\.")]
# Mangled names in torch's C++ namespaces, and its Python bindings. The stable ABI is plain C.
UNSTABLE_TORCH = re.compile(r"_Z(?:T[VISHW]|GV)?Z?NK?(?:2at|3c10|4c10d|5torch|6caffe2)|(?:_Z\d+)?THP[A-Z]")


@dataclass
class Library:
    """What a native library or program needs and holds."""

    machine: str
    is_program: bool
    soname: str | None
    needed: list[str]
    needed_versions: dict[str, list[str]]
    search_paths: list[str]
    restricted_symbols: list[str]
    unstable_torch_symbols: list[str]
    cuda_major: int | None
    machine_code: list[str]
    ptx: list[str]


@dataclass
class Scan:
    """The facts about one member. `paths` are the absolute paths in it, if it is a build's output."""

    size: int = 0
    digest: str = ""
    paths: list[str] = field(default_factory=list)
    library: Library | None = None
    damage: str | None = None


def scan(archive: Archive, member: ZipInfo, algorithm: str, memo: Memo | None) -> Scan:
    """Scan a member, or recall the scan of a large one from `memo`."""
    try:
        if memo is None or member.file_size < MEMO_FROM_BYTES:
            return _scan(archive, member, algorithm)
        key = _memo_key(archive, member, algorithm)
        return msgspec.json.decode(memo(key, lambda: msgspec.json.encode(_scan(archive, member, algorithm))), type=Scan)
    except DamagedMemberError as error:
        return Scan(damage=str(error))


def _scan(archive: Archive, member: ZipInfo, algorithm: str) -> Scan:
    result = Scan()
    digest = hashlib.new(algorithm)

    def hashed() -> Iterator[bytes]:
        for chunk in archive.chunks(member):
            digest.update(chunk)
            result.size += len(chunk)
            yield chunk

    chunks = hashed()
    first = next(chunks, b"")
    if first.startswith(elf.MAGIC):
        with writing_in(Path(tempfile.gettempdir())), tempfile.TemporaryFile() as spool:
            spool.writelines(chain([first], chunks))
            spool.seek(0)
            result.paths, cuda_major = _search_text(iter(lambda: spool.read(1 << 20), b""))
            try:
                result.library = read_library(spool, cuda_major)
            except elf.DamagedLibraryError as error:
                result.damage = str(error)
    elif member.filename.endswith(".json"):
        result.paths, _ = _search_text(chain([first], chunks))
    for _chunk in chunks:
        pass
    result.digest = digest.hexdigest()
    return result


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


def read_library(file: BinaryIO, banner_cuda_major: int | None = None) -> Library | None:
    binary = elf.Elf(file)
    if binary.machine is None:
        return None
    needed = binary.dynamic_strings("DT_NEEDED")
    versions: dict[str, list[str]] = {}
    for library, version in binary.needed_versions():
        versions.setdefault(library, []).append(version)
    symbols = binary.undefined_symbols()
    code = fatbin.embedded(binary)
    linked_cuda_major = next((int(match[1]) for name in needed if (match := _CUDA_LIBRARY.match(name))), None)
    return Library(
        machine=binary.machine,
        is_program=any(section.name == ".interp" for section in binary.sections),
        soname=next(iter(binary.dynamic_strings("DT_SONAME")), None),
        needed=needed,
        needed_versions=versions,
        search_paths=[path for paths in binary.dynamic_strings("DT_RPATH", "DT_RUNPATH") for path in paths.split(":")],
        restricted_symbols=sorted(symbols & manylinux.restricted_symbols()),
        unstable_torch_symbols=sorted(filter(UNSTABLE_TORCH.match, symbols)),
        cuda_major=linked_cuda_major or fatbin.cuda_major(binary) or (banner_cuda_major if code["machine"] else None),
        machine_code=[str(architecture) for architecture in code["machine"]],
        ptx=[str(architecture) for architecture in code["ptx"]],
    )


def _memo_key(archive: Archive, member: ZipInfo, algorithm: str) -> str:
    """A hash of all that decides a scan: the stored bytes themselves, never what the wheel claims of them."""
    inputs = (algorithm, member.filename, member.compress_type, member.file_size, member.CRC)
    settings = repr((inputs, sorted(manylinux.restricted_symbols()))).encode()
    scanner = (Path(source).read_bytes() for source in (__file__, elf.__file__, fatbin.__file__))
    return sha256(chain([settings], scanner, archive.packed_chunks(member)))
