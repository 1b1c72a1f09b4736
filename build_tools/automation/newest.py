"""The newest release of a package, and what keeps pip from installing it."""

import re
import subprocess
import sys
from pathlib import Path

from packaging.version import Version

from build_tools.fetch.index import list_releases
from build_tools.support.errors import ToolError


def pip_install(python: Path, *arguments: str | Path) -> list[str | Path]:
    """The command that installs into the environment of `python` as a user would: with pip, under its settings."""
    return [sys.executable, "-m", "pip", "--python", python, "install", "--no-input", "--only-binary=:all:", *arguments]


def newest_requirement(name: str, python: Path) -> tuple[str, tuple[str, ...]]:
    """A requirement for the newest release that `python` can have, and a note if a newer one exists.

    pip alone would settle for an older release without a word.
    """
    releases = {Version(release.public) for release in list_releases(name)}
    newest = max((release for release in releases if not release.is_prerelease), default=None)
    if newest is None:
        raise ToolError(f"the configured indexes have no final release of {name}. Check `pip config list`.")
    requirement = f"{name}=={newest}"
    command = pip_install(python, "--dry-run", "--no-deps", requirement)
    probe = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if probe.returncode == 0:
        return requirement, ()
    return name, (f"NOT the newest {name}, which is {newest}: {_reason(probe.stdout)}",)


def _reason(output: str) -> str:
    if constraint := re.search(r"\(constraint\) (.*)", output):
        return f"pip's settings constrain it to {constraint[1]} (see `pip config debug`)"
    if "No matching distribution" in output:
        return "pip found no wheel of it for this Python and platform"
    return "pip said: " + " ".join(output.split())[-300:]
