"""Making a project's folder ready for work: its libraries in place, an environment, and a database for clangd."""

import sys
from pathlib import Path

from build_tools.descriptions.project import Project
from build_tools.fetch import environments
from build_tools.fetch.environments import Environment
from build_tools.making.wheel.build import start_build
from build_tools.making.wheel.editable import install_editable
from build_tools.making.wheel.generated import generate_in_place
from build_tools.making.wheel.options import BuildOptions
from build_tools.making.wheel.prebuilt import unpack_prebuilt
from build_tools.native.editor import DATABASE, write_compile_commands
from build_tools.support import machine
from build_tools.support.console import log
from build_tools.support.errors import UsageError
from build_tools.support.files import write_text
from build_tools.support.process import run

_OVER_THE_LOCK, _PLAIN, _LINKS = ".nox/develop", ".venv", "build/develop"
_GROUPS = ("dev", "test")


def develop(project: Project, source: BuildOptions | Path, python: Path | None) -> Path:
    """Compile the libraries or take those of a wheel, install the project, and return the Python that has it."""
    if isinstance(source, Path):
        unpack_prebuilt(project, source)
        log.info("The libraries are those of %s. No %s is written, as that needs the compilers.", source.name, DATABASE)
    else:
        if source.processor != machine.processor():
            raise UsageError(f"libraries for {source.processor} cannot be loaded here. Unset ENGINE_ARCH.")
        inputs = start_build(project, source)
        generate_in_place(inputs)
        database = write_compile_commands(inputs.plan, inputs.store, project.root / _LINKS)
        write_text(project.root / _LINKS / ".gitignore", "*\n")
        log.info("Wrote %s", database)
    if python:
        prefix = run([python, "-c", "import sys; print(sys.prefix)"], cure="Give --python an environment's Python.")
        install_editable(project, Environment(Path(prefix.strip()), project.locks))
        return python
    lock = project.pins.settings.develop_lock
    environment, options = _over_the_lock(project, lock) if lock else _plain(project)
    install_editable(project, environment, *options)
    return environment.python


def _over_the_lock(project: Project, lock: str) -> tuple[Environment, list[str]]:
    base = environments.locked_environment(project.locks, lock)
    kept = Environment(project.root / _OVER_THE_LOCK, project.locks, base)
    # What the developer installed there stays, until the locks change.
    links = kept.path.glob("lib/*/site-packages/base.pth")
    is_current = any(str(base.site_packages) in link.read_text() for link in links)
    return kept if is_current else environments.overlay(base, kept.path), ["--no-deps", "--offline"]


def _plain(project: Project) -> tuple[Environment, list[str]]:
    """One that is there already keeps all that it has."""
    environment, pins = Environment(project.root / _PLAIN, project.locks), project.pins
    if not environment.python.exists():
        if any(environment.path.glob("*")):
            raise UsageError(f"{environment.path} has no working Python. Remove it, or name another with --python.")
        write_text(environments.create_environment(project.locks, environment.path).path / ".gitignore", "*\n")
    wanted = [spec for name in _GROUPS if name in pins.pyproject.dependency_groups for spec in pins.group(name)]
    if not (any(environment.site_packages.glob("torch-*")) or machine.gpu_architectures()):
        log.info("Installing the dependencies into %s", environment.path)
        # Installed by itself, so that a group which asks for another torch can still have it.
        offered = environments.offered_cpu_torch(f"cp3{sys.version_info.minor}").values()
        if version := max(pins.torch_range.filter(offered), default=None):
            environment.install(f"torch=={version}")
    return environment, wanted
