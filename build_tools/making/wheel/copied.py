"""A tree without .git: the note that an sdist carries."""

from pathlib import Path
from typing import Any

from build_tools.support.files import read_versioned_json

IDENTITY_FILE = "SOURCE.json"
FORMAT_VERSION = 1
UNPACK_AGAIN = "Unpack the sdist again."


def read_note(root: Path) -> dict[str, Any]:
    path = root / IDENTITY_FILE
    return read_versioned_json(path, FORMAT_VERSION, UNPACK_AGAIN) if path.exists() else {}


def noted_files(root: Path) -> list[str]:
    """The files of the sdist that this copy came from. The first release listed none."""
    names = map(str, read_note(root).get("files", []))
    return [name for name in names if not name.startswith("/") and ".." not in name.split("/")]
