"""Installing a wheel beside its own torch in a clean environment, loading its libraries, and running its test."""

import os
import re
import shutil
from collections.abc import Mapping, Sequence
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name, parse_wheel_filename

from build_tools.audit import declared
from build_tools.audit.archive import open_wheel
from build_tools.audit.report import several
from build_tools.descriptions.extension import Extension
from build_tools.descriptions.locks import Locks
from build_tools.fetch.environments import Environment, create_environment, run_uv
from build_tools.fetch.store import Store
from build_tools.fetch.unpacked import conda_prefix
from build_tools.making.extension import diagnosis, packages
from build_tools.making.extension.workspace import installed
from build_tools.making.matrix import load
from build_tools.making.matrix.cells import Cell
from build_tools.support import machine
from build_tools.support.errors import ToolError
from build_tools.support.isolation import DEFAULT_TIMEOUT, Job, Status, run_isolated
from build_tools.support.isolation.report import log_tail
from build_tools.support.scratch import scratch_folder


class UncheckedError(Exception):
    """It needs another package of the matrix, whose wheel is not at hand."""


def requirements_of(wheel: Path, python: str) -> list[Requirement]:
    with open_wheel(wheel) as archive:
        listed = map(Requirement, declared.metadata(archive).get_all("Requires-Dist", []))
    return [each for each in listed if packages.applies(each, python)]


def try_wheel(
    wheel: Path, cell: Cell, recipe: Extension, siblings: Mapping[str, Path | None], store: Store, log_file: Path
) -> list[str]:
    """Returns what could not be checked here. `siblings` are the matrix's other packages, which no index may supply."""
    wheels, others = _with_dependencies(wheel, cell, siblings)
    with scratch_folder() as folder:
        python = conda_prefix(store, "python", recipe.python) / "bin/python"
        environment = create_environment(Locks.own(), folder / "environment", python)
        _link(installed(recipe.torch, python, store), environment.site_packages)
        # uv takes the linked packages as installed, and so keeps them.
        (folder / "torch.txt").write_text(f"torch==={recipe.torch_version}")
        settings = (f"--python={environment.python}", "--no-config", "--link-mode=copy")
        if others:
            run_uv(Locks.own(), "pip", "install", *settings, "--constraints=torch.txt", *others, cwd=folder)
        run_uv(Locks.own(), "pip", "install", *settings, "--no-deps", "--offline", *wheels)

        unloaded = folder / "unloaded.txt"
        command: list[str | Path] = [environment.python, "-I", load.__file__, unloaded, *_libraries(wheel)]
        _run("loading it", command, environment, folder, log_file)
        names = unloaded.read_text(encoding="utf-8").splitlines()
        if cell.package.test:
            _run("its test", ["/bin/sh", "-c", cell.package.test], environment, cell.folder, log_file)
    notes = [f"{several(names)}: not loaded, for want of a GPU driver"] * bool(names)
    notes += ["no GPU here, so its GPU code did not run"] * bool(recipe.cuda and not machine.gpu_architectures())
    return notes + ["it has no test"] * (not cell.package.test)


def _with_dependencies(wheel: Path, cell: Cell, siblings: Mapping[str, Path | None]) -> tuple[list[Path], list[str]]:
    wheels, others = [wheel], []
    queue = [*requirements_of(wheel, cell.choices.python), *map(Requirement, cell.package.test_requires)]
    for wanted in queue:
        if (name := canonicalize_name(wanted.name)) not in ("torch", *siblings, parse_wheel_filename(wheel.name)[0]):
            others.append(str(wanted))
        elif name in siblings and siblings[name] not in wheels:
            if not (sibling := siblings[name]):
                raise UncheckedError(f"not installed or tested, since it needs {name}, which this run has not built")
            wheels.append(sibling)
            queue += requirements_of(sibling, cell.choices.python)
    return wheels, others


def _link(torch: Path, site_packages: Path) -> None:
    """File by file, so that an installer replaces a link, and never the cache's file. Nothing replaces torch itself."""
    for each in torch.glob("[!.]*"):
        if each.name == "torch" or not each.is_dir():
            (site_packages / each.name).symlink_to(each)
        elif each.name != "bin":
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(each, site_packages / each.name, copy_function=os.symlink, ignore=ignore)


def _libraries(wheel: Path) -> list[str]:
    """One with a version after its name is bundled, and is loaded by those that need it."""
    with open_wheel(wheel) as archive:
        found = [each.filename for each in archive.members if each.filename.endswith(".so") and archive.is_elf(each)]
    found = [re.sub(r"^[^/]+\.data/(pure|plat)lib/", "", name) for name in found]
    return [name for name in found if not re.match(r"[^/]+\.(data|libs)/", name)]


def _run(what: str, command: Sequence[str | Path], environment: Environment, folder: Path, log_file: Path) -> None:
    # The source lies in the test's folder, and must not be what it imports.
    variables = environment.variables() | {"PYTHONSAFEPATH": "1"}
    result = run_isolated(Job(what, command, DEFAULT_TIMEOUT, variables, folder), log_file)
    if result.status is Status.INTERRUPTED:
        raise KeyboardInterrupt
    if result.status is not Status.PASSED:
        last = diagnosis.first_error(log_tail(log_file), [])[-1:] or [f"exit status {result.exit_code}"]
        raise ToolError(f"{what} {result.status.value}: {last[0].removeprefix('error: ')}")
