"""Where two wheels differ: what they say of themselves first, then their content, and last how they are packed."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from zipfile import ZipInfo

from build_tools.audit import elf, fatbin
from build_tools.audit.archive import Archive, DamagedMemberError, open_wheel
from build_tools.audit.report import several
from build_tools.shipping.reproduce import claims
from build_tools.support.files import sha256, sha256_file

# Causes come before their consequences. A listing is a file of .dist-info, which follows from all the rest.
KINDS = (*claims.KINDS, "member", "section", "symbol", "architecture", "listing", "packing")

_ZIP_FIELDS = {"date_time": "time", "external_attr": "mode", "compress_type": "method", "extra": "extra field"}
_EXCERPT_BYTES = 24
_VALUE_CHARACTERS = 100
_VERSIONED_FOLDER = re.compile(r"^[^/]+(?=\.(dist-info|data)/)")
# Modules of two Pythons, and bundled libraries that auditwheel has named by their hashes, are still each other's twins.
_BUILD_SUFFIX = re.compile(r"(\.cpython-[\w-]+|\.abi3|[-.][0-9a-f]{8})(?=\.so[.\d]*$)")
_SIDES = ("first", "second")


@dataclass(frozen=True)
class Difference:
    """`first` and `second` are what only that wheel has, in full, where there is such a thing."""

    kind: str
    subject: str
    text: str
    first: str | list[str] | None = None
    second: str | list[str] | None = None

    def __str__(self) -> str:
        return f"{self.kind} " * (self.kind in claims.KINDS) + f"{self.subject}: {self.text}"


def compare(first: Path, second: Path) -> list[Difference]:
    """In the order of KINDS."""
    with open_wheel(first) as one, open_wheel(second) as other:
        if sha256_file(first) == sha256_file(second):
            return []
        found = [*_claims(one, other), *_members(one, other)]
    unseen = Difference("packing", "The members", "the same, and differ in their order or in the zip directory")
    return sorted(found, key=lambda each: KINDS.index(each.kind)) or [unseen]


def _claims(one: Archive, other: Archive) -> Iterator[Difference]:
    ours, theirs = claims.claims(one), claims.claims(other)
    for key in sorted(ours | theirs):
        if (values := (ours.get(key), theirs.get(key)))[0] != values[1]:
            yield Difference(*key, " -> ".join(map(_shown, values)), *values)


def _shown(value: str | None) -> str:
    return "absent" if value is None else value[:_VALUE_CHARACTERS] + "..." * (len(value) > _VALUE_CHARACTERS)


def _members(one: Archive, other: Archive) -> Iterator[Difference]:
    ours, theirs = _by_key(one), _by_key(other)
    for side, own, others in zip(_SIDES, (ours, theirs), (theirs, ours), strict=True):
        for entry in (entry for key, entry in own.items() if key not in others):
            kind = "packing" if entry.filename.endswith("/") else "member"  # is_dir() fails on an empty name
            yield Difference(kind, entry.filename, f"only in the {side}")
    for key in sorted(ours.keys() & theirs.keys(), key=lambda key: (".dist-info/" in key[0], key)):
        name, other_name = ours[key].filename, theirs[key].filename
        if _VERSIONED_FOLDER.sub("", name) != _VERSIONED_FOLDER.sub("", other_name):
            yield Difference("member", name, f"named {other_name} in the second", name, other_name)
        try:
            yield from _member(one, ours[key], other, theirs[key])
        except (DamagedMemberError, elf.DamagedLibraryError) as error:
            yield Difference("member", name, f"in one of the wheels {error}")


def _by_key(archive: Archive) -> dict[tuple[str, int], ZipInfo]:
    """The number tells apart entries that come to the same name."""
    entries, seen = {}, Counter[str]()
    for entry in sorted(archive.entries, key=lambda entry: entry.filename):
        seen[name := _BUILD_SUFFIX.sub("", _VERSIONED_FOLDER.sub("", entry.filename))] += 1
        entries[name, seen[name]] = entry
    return entries


def _member(one: Archive, ours: ZipInfo, other: Archive, theirs: ZipInfo) -> Iterator[Difference]:
    name = ours.filename
    if fields := [label for field, label in _ZIP_FIELDS.items() if getattr(ours, field) != getattr(theirs, field)]:
        yield Difference("packing", name, f"its zip entry has another {', '.join(fields)}")
    if sha256(one.packed_chunks(ours)) == sha256(other.packed_chunks(theirs)):
        return
    if (where := _first_difference(one.chunks(ours), other.chunks(theirs))) is None:
        yield Difference("packing", name, "the same content, compressed differently")
        return
    inner = []
    if one.is_elf(ours) and other.is_elf(theirs):
        with one.unpacked(ours) as left, other.unpacked(theirs) as right:
            binaries = elf.Elf(left), elf.Elf(right)
            inner = [Difference("section", name, text) for text in _sections(*binaries)]
            inner += _interfaces(name, *binaries)
    yield from inner or [Difference("listing" if ".dist-info/" in name else "member", name, f"differs {where}")]


def _sections(left: elf.Elf, right: elf.Elf) -> Iterator[str]:
    ours, theirs = ({section.name: section for section in binary.sections} for binary in (left, right))
    # The build id is a hash of the rest.
    for name in sorted(ours | theirs, key=lambda name: name == ".note.gnu.build-id"):
        if name not in ours or name not in theirs:
            yield f"section {name} is only in the {'first' if name in ours else 'second'}"
            continue
        one, other = ours[name], theirs[name]
        if where := _first_difference(left.chunks(one.offset, one.size), right.chunks(other.offset, other.size)):
            sizes = f" ({one.size} -> {other.size} bytes)" * (one.size != other.size)
            yield f"section {name} differs {where}{sizes}"


def _interfaces(name: str, left: elf.Elf, right: elf.Elf) -> Iterator[Difference]:
    ours, theirs = _interface(left), _interface(right)
    for kind, label in ours:
        lost, gained = sorted(ours[kind, label] - theirs[kind, label]), sorted(theirs[kind, label] - ours[kind, label])
        parts = [
            f"{several(only, 5)} only in the {side}" for side, only in zip(_SIDES, (lost, gained), strict=True) if only
        ]
        if parts:
            yield Difference(kind, name, f"{label} {'; '.join(parts)}", lost, gained)


def _interface(binary: elf.Elf) -> dict[tuple[str, str], set[str]]:
    code = fatbin.embedded(binary)
    return {
        ("symbol", "links"): set(binary.dynamic_strings("DT_NEEDED")),
        ("symbol", "needs version"): {version for _, version in binary.needed_versions()},
        ("symbol", "needs"): binary.undefined_symbols(),
        ("symbol", "defines"): binary.defined_symbols(),
        ("architecture", "machine code for"): set(map(str, code["machine"])),
        ("architecture", "PTX for"): set(map(str, code["ptx"])),
    }


def _first_difference(left: Iterable[bytes], right: Iterable[bytes]) -> str | None:
    """Compare two streams that are cut into chunks alike."""
    offset = 0
    for one, other in zip_longest(left, right, fillvalue=b""):
        if one != other:
            at = next(index for index, (a, b) in enumerate(zip_longest(one, other)) if a != b)
            return f"from byte {offset + at}: {_excerpt(one, at)} against {_excerpt(other, at)}"
        offset += len(one)
    return None


def _excerpt(content: bytes, at: int) -> str:
    """The text around a byte, which usually gives the cause away: a time, a path, a user's name."""
    around = content[max(0, at - _EXCERPT_BYTES) : at + _EXCERPT_BYTES]
    return '"' + re.sub(rb"[^ -~]", b".", around).decode() + '"'
