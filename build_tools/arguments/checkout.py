"""The project that a verb works on, and its wheel. All that lies below this package is given a Project."""

import functools
import zipfile
from pathlib import Path
from typing import TYPE_CHECKING, Any

from build_tools.arguments.parser import option
from build_tools.arguments.values import BadValueError, output_folder
from build_tools.descriptions.locks import Locks
from build_tools.support import machine
from build_tools.support.errors import IN_CHECKOUT, UsageError, how_to
from build_tools.support.files import expanded

if TYPE_CHECKING:
    from build_tools.descriptions.project import Project


def _is_project(folder: Path) -> bool:
    path = folder / "pyproject.toml"
    return path.is_file() and b"[tool.pinion" in path.read_bytes() and not Locks(folder).is_tools


# Installed as pinion-build, the tools lie in no checkout, and work in the caller's folder.
ROOT = Locks.own().root.parent if IN_CHECKOUT and not _is_project(Path.cwd()) else Path.cwd()
IN_PROJECT = _is_project(ROOT)


@functools.cache
def checkout() -> "Project":
    from build_tools.descriptions.project import Project  # `dist_tests --current-env` lacks its libraries.

    return Project.load(ROOT)


def reports_option(verb: str) -> Any:
    description = f"the folder for logs and results (default: reports/{verb})"
    return option("DIR", description, output_folder, default=ROOT / "reports" / verb)


def wheel_option(one_of: str = "") -> Any:
    description = "the wheel to test (default: the one in dist/, built first if it is missing or stale)"
    return option("FILE", description, wheel_file, one_of=one_of)


def wheel_file(text: str) -> Path:
    if not zipfile.is_zipfile(path := expanded(text)):
        raise BadValueError(f"{text} is missing or damaged. Build a wheel with {how_to('build_wheel')}")
    if not path.name.startswith(f"{checkout().file_name}-") or path.name.count("-") < 4:
        raise BadValueError(f"{text} is not named as a wheel of {checkout().name}. Keep the built name")
    return path


def chosen_wheel(given: Path | None, processor: str = machine.processor()) -> Path:
    """The given wheel, or an up-to-date build of this checkout."""
    from build_tools.making.wheel.build import current_wheel

    if given and not given.stem.endswith(("any", processor)):
        raise UsageError(f"{given.name} is not for {processor}. Name the wheel that was built with --arch {processor}.")
    return given or current_wheel(checkout(), ROOT / "dist", processor)
