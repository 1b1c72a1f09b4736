"""The project that a verb works on. Only the verbs know it; all below them are given a Project."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from build_tools.descriptions.locks import Locks

if TYPE_CHECKING:
    from build_tools.descriptions.project import Project


def _is_project(folder: Path) -> bool:
    path = folder / "pyproject.toml"
    return path.is_file() and b"[tool.pinion" in path.read_bytes() and not Locks(folder).is_tools


# Installed as pinion-build, the tools lie in no checkout, and work in the caller's folder.
IN_CHECKOUT = (Locks.own().root / "_packaging").is_dir()
ROOT = Locks.own().root.parent if IN_CHECKOUT and not _is_project(Path.cwd()) else Path.cwd()
IN_PROJECT = _is_project(ROOT)


@functools.cache
def checkout() -> "Project":
    from build_tools.descriptions.project import Project  # `dist_tests --current-env` lacks its libraries.

    return Project.load(ROOT)
