"""The setuptools commands through which pip, build and cibuildwheel reach the same code as nox."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from setuptools import Command
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_py import build_py
from setuptools.command.sdist import sdist

from build_tools.errors import ToolError
from build_tools.files import ROOT, explained_os_errors
from build_tools.timing import Timings
from build_tools.wheel.assemble import assemble_wheel
from build_tools.wheel.generated import generate_in_place
from build_tools.wheel.inputs import gather_inputs
from build_tools.wheel.options import BuildOptions
from build_tools.wheel.sdist import build_sdist
from build_tools.wheel.source import identify
from build_tools.wheel.tree import read_tree


@contextmanager
def _reported() -> Iterator[None]:
    logging.getLogger("build_tools").setLevel(logging.INFO)
    try:
        with explained_os_errors():
            yield
    except ToolError as error:
        sys.exit(f"error: {error}")


@_reported()
def version() -> str:
    return identify(ROOT, read_tree(ROOT)).version


class _Wheel(bdist_wheel):
    @_reported()
    def run(self) -> None:
        assemble_wheel(gather_inputs(BuildOptions.for_pip()), Path(str(self.dist_dir)), Timings())


class _Sdist(sdist):
    @_reported()
    def run(self) -> None:
        build_sdist(Path(str(self.dist_dir)))


class _InPlace(build_py):
    """Only an editable install comes this way, since the wheel's command runs no other."""

    @_reported()
    def run(self) -> None:
        if not self.editable_mode:
            raise ToolError("setup.py is not run directly. Use `pip install .`, or `nox -s build_wheel`.")
        generate_in_place(gather_inputs(BuildOptions.for_pip()))


COMMANDS: dict[str, type[Command]] = {"bdist_wheel": _Wheel, "build_py": _InPlace, "sdist": _Sdist}
