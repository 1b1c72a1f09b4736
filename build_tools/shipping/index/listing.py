"""One project's wheels, and the pages that list them (PEPs 503, 658, 691 and 700). The JSON page is also the store."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime
from html import escape
from pathlib import Path
from typing import Annotated

from msgspec import Meta, Struct, to_builtins
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from build_tools.support.errors import ToolError
from build_tools.support.files import to_json
from build_tools.support.typed import NewerFormatError, read_json

FORMAT_VERSION = 1
JSON_PAGE, HTML_PAGE = "index.json", "index.html"

_API_VERSION = "1.1"
# The standard leaves the keys that start with an underscore to the index.
_META = {"api-version": _API_VERSION, "_format_version": FORMAT_VERSION}

_Text = Annotated[str, Meta(pattern=r"^[^\ud800-\udfff]*$", description="valid text")]


class Hashes(Struct, frozen=True):
    sha256: _Text


class Entry(Struct, frozen=True, rename="kebab"):
    filename: _Text
    url: _Text
    hashes: Hashes
    size: int
    core_metadata: Hashes
    requires_python: _Text | None
    upload_time: Annotated[datetime, Meta(tz=True)]

    @property
    def version(self) -> Version:
        return parse_wheel_filename(self.filename)[1]

    def to_html(self) -> str:
        attributes = {
            "href": f"{self.url}#sha256={self.hashes.sha256}",
            "data-core-metadata": f"sha256={self.core_metadata.sha256}",
            "data-requires-python": self.requires_python,
        }
        written = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items() if value)
        return f"<a {written}>{escape(self.filename)}</a>"


class _Meta(Struct, rename={"format_version": "_format_version"}):
    format_version: int


class _Versioned(Struct):
    meta: _Meta


class _Page(Struct, rename={"pruned": "_pruned"}):
    files: list[Entry]
    pruned: dict[_Text, str]

    def __post_init__(self) -> None:
        for name in (*self.pruned, *(entry.filename for entry in self.files)):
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
        page = read_json(path, _Page, cure)
        return cls(folder, {entry.filename: entry for entry in page.files}, page.pruned)

    def enter(self, entry: Entry) -> None:
        name, sha256 = entry.filename, entry.hashes.sha256
        if (known := self._hashes.setdefault(parse_wheel_filename(name), sha256)) != sha256:
            raise ToolError(
                f"{name} is taken by other bytes (sha256 {known}, and the new one has {sha256}).\n"
                "Nothing was added. Give this build a version of its own, or an index of its own."
            )
        self.pruned.pop(name, None)
        self.entries.setdefault(name, entry)

    def pages(self) -> dict[Path, str]:
        entries = sorted(self.entries.values(), key=lambda entry: (entry.version, entry.filename))
        document = {
            "meta": _META,
            "name": self.folder.name,
            "versions": list(dict.fromkeys(str(entry.version) for entry in entries)),
            "files": to_builtins(entries),
            "_pruned": self.pruned,
        }
        html = _html(self.folder.name, map(Entry.to_html, entries))
        return {self.folder / JSON_PAGE: to_json(document), self.folder / HTML_PAGE: html}


def root_pages(simple: Path, projects: list[str]) -> dict[Path, str]:
    return {
        simple / JSON_PAGE: to_json({"meta": _META, "projects": [{"name": name} for name in projects]}),
        simple / HTML_PAGE: _html("Projects", (f'<a href="{name}/">{name}</a>' for name in projects)),
    }


def _html(title: str, links: Iterable[str]) -> str:
    head = f'<meta charset="utf-8"><meta name="pypi:repository-version" content="{_API_VERSION}">'
    body = "".join(f"{link}<br>\n" for link in links)
    return f"<!DOCTYPE html>\n<html><head>{head}<title>{escape(title)}</title></head><body>\n{body}</body></html>\n"
