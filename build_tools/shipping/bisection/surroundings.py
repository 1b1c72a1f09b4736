"""What a trial's environment holds before the release or the commit goes into it.

None is a layer over a shared environment: torch finds its CUDA libraries by their path relative to its own, and the
installer must see what is there in order to leave it alone.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import distributions
from pathlib import Path
from typing import ClassVar
from zipfile import ZipFile

from build_tools.descriptions.locks import Locks
from build_tools.fetch.environments import Environment, create_environment
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import fingerprint, sha256_file
from build_tools.support.process import run

# Installers write the second form where the interpreter's path is long, or has a space.
_PYTHON_SHEBANG = re.compile(rb"\A#!(.*/python[\d.t]*|/bin/sh\n'''exec' .*\n' ''')\n")
_ASK_SITE = """
import sys
sys.path = [entry for entry in sys.path if entry]
import json, site
known = [*site.getsitepackages(), site.getusersitepackages()]
print(json.dumps([sys.version, [path for path in sys.path if path in known]]))
"""
# `python -c` and `python -m` search the current folder first, which in a checkout holds the unbuilt package.
# PYTHONSAFEPATH would prevent that too, but it stops a script from importing its neighbours.
_PREFER_WHEEL = """\
import os
import sys
from importlib.machinery import PathFinder


class WheelFirst:
    @staticmethod
    def find_spec(name, path=None, target=None):
        return PathFinder.find_spec(name, [os.path.dirname(__file__)]) if name in {packages!r} else None


sys.meta_path.insert(0, WheelFirst)
"""


@dataclass(frozen=True)
class Surroundings:
    """A copy of the packages in `sites`, the requirement files, then the wheel."""

    requirement_options: ClassVar[Sequence[str]] = ()  # uv's
    wheel_options: ClassVar[Sequence[str]] = ()

    python: str
    version: str
    sites: Sequence[Path]
    requirements: Sequence[Path]
    wheel: Path | None

    @classmethod
    def of(cls, python: str, requirements: Sequence[Path], wheel: Path | None) -> "Surroundings":
        """With `requirements`, only the interpreter is taken from `python`, and none of its packages."""
        try:
            version, sites = json.loads(run([python, "-E", "-c", _ASK_SITE]).splitlines()[-1])
        except (ToolError, ValueError, IndexError) as error:
            raise UsageError(f"{python} does not answer as a Python: {error}\nName one with --python.") from None
        return cls(python, version, [] if requirements else list(map(Path, sites)), requirements, wheel)

    def conditions(self) -> dict[str, object]:
        installed = sorted(str(path) for site in self.sites for path in site.glob("*-info"))
        return {
            "wheel": self.wheel and sha256_file(self.wheel),
            "environment": fingerprint(installed, list(map(sha256_file, self.requirements))),
            "Python": self.version,
        }

    def create(self, folder: Path) -> Environment:
        environment = create_environment(Locks.own(), folder, self.python)
        if self.sites:
            _copy_packages(self.sites, environment)
        if self.requirements:
            environment.install(*self.requirement_options, *(f"--requirements={file}" for file in self.requirements))
        if self.wheel:
            install_wheel(environment, self.wheel, *self.wheel_options)
        return environment

    def install_release(self, environment: Environment, requirement: str) -> dict[str, str]:
        """Returns the variables that put the release to use."""
        environment.install(requirement)
        return {}


def install_wheel(environment: Environment, wheel: Path, *options: str) -> None:
    """Its packages then win over those in the command's folder."""
    environment.install(*options, wheel)
    with ZipFile(wheel) as archive:
        packages = sorted(filter(str.isidentifier, {re.split(r"/|\.py$", name)[0] for name in archive.namelist()}))
    (environment.site_packages / "_prefer_wheel.py").write_text(_PREFER_WHEEL.format(packages=packages))
    (environment.site_packages / "_prefer_wheel.pth").write_text("import _prefer_wheel\n")


def _copy_packages(sites: Sequence[Path], environment: Environment) -> None:
    """The first folder is copied, since a trial changes it. Any others, such as the system's, stay behind it."""
    first, *others = sites
    # No hard links: an install that overwrites a file would reach the user's own.
    run(["cp", "-RPT", "--preserve=mode,timestamps", "--reflink=auto", first, environment.site_packages])
    behind = "".join(f"import site; site.addsitedir({str(site)!r})\n" for site in others)
    (environment.site_packages / "_behind.pth").write_text(behind)
    # Left as they are, `pytest` and its like would run in the user's environment, and never meet the release.
    for distribution in distributions(path=list(map(str, sites))):
        for file in distribution.files or ():
            script, copied = Path(str(file.locate())), environment.python.with_name(file.name)
            if file.parts[0] == ".." and file.parent.name == "bin" and script.is_file() and not copied.exists():
                copied.write_bytes(_PYTHON_SHEBANG.sub(b"#!/usr/bin/env python\n", script.read_bytes()))
                copied.chmod(0o755)
