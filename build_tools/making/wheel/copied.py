"""A tree without .git: the note that an sdist carries, and what its .gitignore files leave out."""

from collections.abc import Callable, Iterable
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Any

from build_tools.support.files import matches, read_text, read_versioned_json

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


def ignorer(root: Path, tracked: Iterable[str]) -> Callable[[str], bool]:
    """Tells whether git would ignore a path whose folder it does not. A machine that builds a copy may have no git."""
    kept = {str(path) for name in tracked for path in (PurePosixPath(name), *PurePosixPath(name).parents)}

    @cache
    def rules(folder: PurePosixPath) -> list[str]:
        lines = read_text(file).splitlines() if (file := root / folder / ".gitignore").is_file() else []
        return [line.rstrip() for line in lines if line.strip() and not line.startswith("#")]

    def applies(rule: str, folder: PurePosixPath, path: PurePosixPath) -> bool:
        glob = rule.removeprefix("!").replace("\\", "").rstrip("/")
        subject = path.relative_to(folder).as_posix() if "/" in glob else path.name
        return matches(subject, [glob.lstrip("/")]) and (not rule.endswith("/") or (root / path).is_dir())

    def is_ignored(name: str) -> bool:
        path = PurePosixPath(name)
        found = [rule for folder in reversed(path.parents) for rule in rules(folder) if applies(rule, folder, path)]
        return name not in kept and bool(found) and not found[-1].startswith("!")

    return is_ignored
