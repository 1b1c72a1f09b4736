"""What an index remembers of one project. That is its JSON page in DIR/simple/, with a few keys of our own."""

import functools
from dataclasses import dataclass, field
from datetime import datetime
from pathlib import Path
from typing import Annotated

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace
from packaging.metadata import parse_email
from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from build_tools.shipping.index.channels import TorchNeeds, needs_of, torch_requirement
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.typed import NewerFormatError, read_json

FORMAT_VERSION = 2  # 1 had no channels, and so neither _in_channels nor _requires-torch
JSON_PAGE = "index.json"
METADATA_SUFFIX = ".metadata"  # of the file that saves a client from downloading a wheel to learn what it needs

_version = functools.cache(Version)  # Each channel asks again.
_Text = Annotated[str, Meta(pattern=r"^[^\ud800-\udfff]*$", description="valid text")]


class Hashes(Struct, frozen=True):
    sha256: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z", description="a sha256")]  # It names a folder in a cache.


class Entry(Struct, frozen=True, rename="kebab"):
    filename: _Text
    url: _Text
    hashes: Hashes
    size: int
    core_metadata: Hashes
    requires_python: _Text | None
    upload_time: Annotated[datetime, Meta(tz=True)]
    requires_torch: _Text = msgspec.field(default="", name="_requires-torch")

    def __post_init__(self) -> None:
        parse_wheel_filename(self.filename)
        SpecifierSet(self.requires_torch)

    @property
    def version(self) -> Version:
        return _version(self.filename.split("-")[1])

    @property
    def needs(self) -> TorchNeeds:
        return needs_of(self.version, self.requires_torch)


class _Meta(Struct, rename={"format_version": "_format_version"}):
    format_version: int


class _Versioned(Struct):
    meta: _Meta


class Page(Struct, rename={"pruned": "_pruned", "in_channels": "_in_channels"}):
    files: list[Entry]
    pruned: dict[_Text, str]
    in_channels: list[Entry] = []

    def __post_init__(self) -> None:
        for name in self.pruned:
            parse_wheel_filename(name)


@dataclass
class Listing:
    folder: Path
    entries: dict[str, Entry] = field(default_factory=dict)
    pruned: dict[str, str] = field(default_factory=dict)  # the hash that each name had, and so may ever have

    def __post_init__(self) -> None:
        known = self.pruned | {name: entry.hashes.sha256 for name, entry in self.entries.items()}
        # By the parts of the name, since installers take several spellings for the same.
        self._hashes = {parse_wheel_filename(name): sha256 for name, sha256 in known.items()}

    @classmethod
    def read(cls, folder: Path) -> "Listing":
        if not (path := folder / JSON_PAGE).exists():
            return cls(folder)
        cure = "Remove it, and the wheels there are listed anew."
        if (version := read_json(path, _Versioned, cure).meta.format_version) > FORMAT_VERSION:
            raise NewerFormatError(f"{path} has format {version}, and these tools read {FORMAT_VERSION}. Upgrade them.")
        page = read_json(path, Page, cure)
        entries = [_upgraded(entry, folder) for entry in page.files] if version == 1 else page.files
        return cls(folder, {entry.filename: entry for entry in (*entries, *page.in_channels)}, page.pruned)

    def enter(self, entry: Entry) -> None:
        name, sha256 = entry.filename, entry.hashes.sha256
        if (known := self._hashes.setdefault(parse_wheel_filename(name), sha256)) != sha256:
            raise ToolError(
                f"{name} is taken by other bytes (sha256 {known}, and the new one has {sha256}).\n"
                "Nothing was added. Give this build a version of its own, or an index of its own."
            )
        self.pruned.pop(name, None)
        self.entries.setdefault(name, entry)

    def in_order(self) -> list[Entry]:
        return sorted(self.entries.values(), key=lambda entry: (entry.version, entry.filename))


def _upgraded(entry: Entry, folder: Path) -> Entry:
    if not (path := folder / f"{entry.filename}{METADATA_SUFFIX}").is_file():
        raise UsageError(f"{path} is missing. Restore it, or remove {JSON_PAGE} there to have the wheels listed anew.")
    return replace(entry, requires_torch=torch_requirement(parse_email(path.read_bytes())[0].get("requires_dist", [])))
