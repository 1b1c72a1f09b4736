"""The checkout that these tools lie in. Only the verbs know it; all below them are given a Project."""

import functools
from pathlib import Path
from typing import TYPE_CHECKING

from build_tools.descriptions.locks import CARRIED, Locks
from build_tools.support.errors import UsageError

if TYPE_CHECKING:
    from build_tools.descriptions.project import Project

# Installed as pinion-build they lie in none, and reports/ and the like go into the caller's folder.
IN_CHECKOUT = Locks.own().root != CARRIED
ROOT = Locks.own().root if IN_CHECKOUT else Path.cwd()


@functools.cache
def checkout() -> "Project":
    from build_tools.descriptions.project import Project  # `dist_tests --current-env` lacks its libraries.

    if not IN_CHECKOUT:
        raise UsageError("this needs a checkout of Pinion, which pinion-build is not. Run it in one, with `.ci/nox`.")
    return Project.load(ROOT)
