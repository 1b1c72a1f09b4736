"""The setuptools commands through which pip, build and cibuildwheel reach the same code as nox."""

import logging
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from setuptools import Command
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist

from build_tools.descriptions.project import Project
from build_tools.making.wheel.assemble import assemble_wheel
from build_tools.making.wheel.build import start_build
from build_tools.making.wheel.expectation import Expectation
from build_tools.making.wheel.generated import generate_in_place
from build_tools.making.wheel.options import BuildOptions
from build_tools.making.wheel.prebuilt import PREBUILT_VARIABLE, find_prebuilt, unpack_prebuilt
from build_tools.making.wheel.sdist import build_sdist
from build_tools.making.wheel.source import identify
from build_tools.making.wheel.tree import read_tree
from build_tools.support.console import reporting
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import explained_os_errors
from build_tools.support.timing import Timings

# Those that setuptools passes by itself.
_HARMLESS_OPTIONS = {"dist_dir", "dist_info_dir", "formats", "verbose", "quiet"}


@contextmanager
def _reported() -> Iterator[None]:
    logging.getLogger("build_tools").propagate = False  # Or setuptools would say each line again.
    try:
        with explained_os_errors(), reporting("backend"):
            yield
    except ToolError as error:
        sys.exit(f"error: {error}")


def _project() -> Project:
    return Project.load(Path.cwd())  # A build backend runs in the project's root.


def _refuse_options(command: bdist_wheel | sdist, name: str) -> None:
    if given := sorted(command.distribution.get_option_dict(name).keys() - _HARMLESS_OPTIONS):
        raise UsageError(f"the build does not honour the option {given[0]} of {name}. docs/building.md lists its own.")


@_reported()
def version() -> str:
    project = _project()
    return identify(project, read_tree(project)).version


class _Wheel(bdist_wheel):
    @_reported()
    def run(self) -> None:
        _refuse_options(self, "bdist_wheel")
        if os.environ.get(PREBUILT_VARIABLE):
            raise UsageError(f"{PREBUILT_VARIABLE} is for editable installs. Unset it, or install that wheel itself.")
        project = _project()
        inputs = start_build(project, BuildOptions.for_pip(project))
        expectation = Expectation.of(inputs)
        expectation.require(assemble_wheel(inputs, Path(str(self.dist_dir)), Timings()))


class _Sdist(sdist):
    @_reported()
    def run(self) -> None:
        _refuse_options(self, "sdist")
        build_sdist(_project(), Path(str(self.dist_dir)))


class _InPlace(build_py):
    """Only an editable install comes this way, since the wheel's command runs no other."""

    @_reported()
    def run(self) -> None:
        if not self.editable_mode:
            raise ToolError("setup.py is not run directly. Use `pip install .`, or `nox -s build_wheel`.")
        project = _project()
        if wheel := os.environ.get(PREBUILT_VARIABLE):
            unpack_prebuilt(project, find_prebuilt(project, wheel))
        else:
            generate_in_place(start_build(project, BuildOptions.for_pip(project)), Timings())


COMMANDS: dict[str, type[Command]] = {"bdist_wheel": _Wheel, "build_py": _InPlace, "sdist": _Sdist}
