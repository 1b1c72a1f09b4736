"""A tree without .git: the note that an sdist carries."""

from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from pathlib import Path

from packaging.version import Version

from build_tools.descriptions.record import Source
from build_tools.support.files import to_json
from build_tools.support.typed import read_json

IDENTITY_FILE = "SOURCE.json"
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Note:
    version: str
    commit: str | None
    dirty: bool
    timestamp: int
    content: str  # the digest of what the wheel depends on
    files: list[str] = field(default_factory=list)  # The first release listed none.

    def __post_init__(self) -> None:
        Version(self.version)


def read_note(root: Path) -> Note | None:
    path = root / IDENTITY_FILE
    return read_json(path, Note, "Unpack the sdist again.", FORMAT_VERSION) if path.exists() else None


def identity_json(source: Source, digest: str, files: Iterable[str]) -> str:
    """The note with which a tree without .git builds as `source`."""
    note = Note(source.version, source.commit, source.dirty, source.timestamp, digest, sorted(files))
    return to_json({"format_version": FORMAT_VERSION, **asdict(note)})


def noted_files(root: Path) -> list[str]:
    """The files of the sdist that this copy came from."""
    names = note.files if (note := read_note(root)) else []
    return [name for name in names if not name.startswith("/") and ".." not in name.split("/")]
