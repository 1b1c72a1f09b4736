"""Installing a checkout into an environment, so that an edit to its Python takes effect at once."""

import logging
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from build_tools.descriptions.project import Project
from build_tools.fetch.environments import Environment, locked_environment, overlay
from build_tools.making.wheel.build import start_build
from build_tools.making.wheel.generated import generate_in_place
from build_tools.making.wheel.options import BuildOptions
from build_tools.making.wheel.prebuilt import PREBUILT_VARIABLE, unpack_prebuilt
from build_tools.native.editor import DATABASE, write_compile_commands
from build_tools.support import machine
from build_tools.support.cache import Cache
from build_tools.support.errors import UsageError
from build_tools.support.process import run
from build_tools.support.timing import Timings

log = logging.getLogger(__name__)

_BUILD_EDITABLE = "import sys; from setuptools import build_meta; build_meta.build_editable(sys.argv[1])"
_ENVIRONMENT, _LINKS = ".nox/develop", "build/develop"


def develop(project: Project, source: BuildOptions | Path, python: Path | None) -> Path:
    """Compile the libraries or take those of a wheel, install the checkout, and return the Python that has it."""
    if isinstance(source, Path):
        unpack_prebuilt(project, source)
        variables = {PREBUILT_VARIABLE: str(source)}
        log.info(
            "The libraries are those of %s. %s needs the compilers' headers, so none is written.", source.name, DATABASE
        )
    else:
        if source.processor != machine.processor():
            raise UsageError(f"libraries for {source.processor} cannot be loaded here. Unset ENGINE_ARCH.")
        inputs = start_build(project, source)
        generate_in_place(inputs, Timings())
        database = write_compile_commands(inputs.plan, inputs.locked, inputs.store, project.root, project.root / _LINKS)
        log.info("Wrote %s", database)
        variables = source.variables() | {PREBUILT_VARIABLE: ""}
    environment = _environment(project, python)
    install_editable(project, environment, variables, with_dependencies=python is not None)
    return python or environment.python


def install_editable(
    project: Project, environment: Environment, variables: Mapping[str, str], with_dependencies: bool = False
) -> None:
    """Through the same hook as `pip install -e`, run by this Python, which has the build's requirements."""
    with Cache.from_environment().scratch() as scratch:
        run([sys.executable, "-c", _BUILD_EDITABLE, scratch], cwd=project.root, env={**os.environ, **variables})
        options = [] if with_dependencies else ["--no-deps", "--offline"]
        environment.install(*options, f"--reinstall-package={project.name}", *scratch.glob("*.whl"))


def _environment(project: Project, python: Path | None) -> Environment:
    if python:
        prefix = run([python, "-c", "import sys; print(sys.prefix)"], cure="Give --python an environment's Python.")
        return Environment(Path(prefix.strip()), project.locks)
    base = locked_environment(project.locks, "test")
    kept = Environment(project.root / _ENVIRONMENT, project.locks, base)
    # What the developer installed there stays, until the locks change.
    is_current = any(
        str(base.site_packages) in path.read_text() for path in kept.path.glob("lib/*/site-packages/base.pth")
    )
    return kept if is_current else overlay(base, kept.path)
