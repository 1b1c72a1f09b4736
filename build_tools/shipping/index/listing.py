"""One project's wheels, and the pages that list them (PEPs 503, 658, 691 and 700). The JSON page is also the store."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from datetime import datetime, timezone
from html import escape
from pathlib import Path
from typing import Any
from urllib.parse import quote

from packaging.utils import parse_wheel_filename
from packaging.version import Version

from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import read_text, to_json, write_text

FORMAT_VERSION = 1
JSON_PAGE, HTML_PAGE = "index.json", "index.html"

_API_VERSION = "1.1"
# The standard leaves the keys that start with an underscore to the index.
_META = {"api-version": _API_VERSION, "_format_version": FORMAT_VERSION}
_TIME = "%Y-%m-%dT%H:%M:%SZ"


@dataclass(frozen=True)
class Entry:
    filename: str
    sha256: str
    size: int
    metadata_sha256: str
    requires_python: str | None
    added: datetime

    @property
    def version(self) -> Version:
        return parse_wheel_filename(self.filename)[1]

    @classmethod
    def from_json(cls, file: dict[str, Any]) -> "Entry":
        added = datetime.strptime(file["upload-time"], _TIME).replace(tzinfo=timezone.utc)
        hashes, metadata = file["hashes"], file["core-metadata"]
        return cls(file["filename"], hashes["sha256"], file["size"], metadata["sha256"], file["requires-python"], added)

    def to_json(self) -> dict[str, Any]:
        return {
            "filename": self.filename,
            "url": quote(self.filename),  # A bucket reads a bare + as a space.
            "hashes": {"sha256": self.sha256},
            "size": self.size,
            "core-metadata": {"sha256": self.metadata_sha256},
            "requires-python": self.requires_python,
            "upload-time": self.added.strftime(_TIME),
        }

    def to_html(self) -> str:
        attributes = {
            "href": f"{quote(self.filename)}#sha256={self.sha256}",
            "data-core-metadata": f"sha256={self.metadata_sha256}",
            "data-requires-python": self.requires_python,
        }
        written = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items() if value)
        return f"<a {written}>{escape(self.filename)}</a>"


@dataclass
class Listing:
    folder: Path
    entries: dict[str, Entry] = field(default_factory=dict)
    pruned: dict[str, str] = field(default_factory=dict)  # the hash that each name had, and so may ever have

    @classmethod
    def read(cls, folder: Path) -> "Listing":
        if not (page := folder / JSON_PAGE).exists():
            return cls(folder)
        try:
            document = json.loads(read_text(page))
            if (version := document["meta"]["_format_version"]) > FORMAT_VERSION:
                raise UsageError(f"{page} has format {version}, and these tools read {FORMAT_VERSION}. Use newer ones.")
            entries = {file["filename"]: Entry.from_json(file) for file in document["files"]}
            pruned = dict(document["_pruned"])
            # What could not be written again must be refused now, before any wheel is added.
            for name in (*entries, *pruned):
                parse_wheel_filename(name)
            "".join(map(Entry.to_html, entries.values())).encode()
            return cls(folder, entries, pruned)
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise ToolError(
                f"{page} is damaged, or another tool's ({error!r}). Remove it, and the wheels there are listed anew."
            ) from None

    def sha256_of(self, filename: str) -> str | None:
        """Of the wheel that has or had this name, in any spelling that installers take for the same."""
        known = self.pruned | {name: entry.sha256 for name, entry in self.entries.items()}
        wanted = parse_wheel_filename(filename)
        return next((sha256 for name, sha256 in known.items() if parse_wheel_filename(name) == wanted), None)

    def write(self) -> None:
        entries = sorted(self.entries.values(), key=lambda entry: (entry.version, entry.filename))
        document = {
            "meta": _META,
            "name": self.folder.name,
            "versions": list(dict.fromkeys(str(entry.version) for entry in entries)),
            "files": [entry.to_json() for entry in entries],
            "_pruned": self.pruned,
        }
        write_text(self.folder / JSON_PAGE, to_json(document))
        write_text(self.folder / HTML_PAGE, _html(self.folder.name, map(Entry.to_html, entries)))


def write_root(simple: Path, projects: list[str]) -> None:
    write_text(simple / JSON_PAGE, to_json({"meta": _META, "projects": [{"name": name} for name in projects]}))
    write_text(simple / HTML_PAGE, _html("Projects", (f'<a href="{quote(n)}/">{escape(n)}</a>' for n in projects)))


def _html(title: str, links: Iterable[str]) -> str:
    head = f'<meta charset="utf-8"><meta name="pypi:repository-version" content="{_API_VERSION}">'
    body = "".join(f"{link}<br>\n" for link in links)
    return f"<!DOCTYPE html>\n<html><head>{head}<title>{escape(title)}</title></head><body>\n{body}</body></html>\n"
