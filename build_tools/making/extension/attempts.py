"""Running a project's backend until its wheel is right, or until it is clear what the user must do."""

import logging
import shutil
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from build_tools.audit.report import printable
from build_tools.descriptions.extension import Extension
from build_tools.fetch.store import Store
from build_tools.making.extension import diagnosis, packages, switches
from build_tools.making.extension.backend import Backend, BackendError
from build_tools.making.extension.gpu_code import kernel_files
from build_tools.making.extension.outcomes import Amendments, BuildAgainError, CurableError, Option, StoppedShortError
from build_tools.making.extension.repack import Attempt, repack
from build_tools.making.extension.scout import scouting
from build_tools.making.extension.shim.files import KILLED, SOURCE, ShimSettings, read_journal
from build_tools.making.extension.workspace import prepare
from build_tools.native.jobs import fewer_jobs
from build_tools.support import disk
from build_tools.support.errors import ToolError

log = logging.getLogger(__name__)

_T = TypeVar("_T")


def build(
    recipe: Extension, specs: Sequence[str] | None, source: Path, store: Store, out: Path, log_file: Path
) -> Path:
    """The wheel, in `out`. `specs` gave the recipe's requirements; without them, the backend can ask for no more."""

    def finish(attempt: Attempt, backend: Backend) -> Path:
        with scouting(attempt):
            _ask_for_requirements(attempt, backend, may_ask=specs is not None)
            built = backend.build()
        _check_memory(attempt.workspace.root, log_file)  # A project may go on without an optional module.
        return repack(built, attempt, out)

    return _persist(recipe, specs, source, store, log_file, finish)


def completed(recipe: Extension, specs: Sequence[str], source: Path, store: Store, log_file: Path) -> Extension:
    """With the requirements that only its backend can name. It builds nothing."""

    def finish(attempt: Attempt, backend: Backend) -> Extension:
        _ask_for_requirements(attempt, backend, may_ask=True)
        return replace(attempt.recipe, changes=[*attempt.recipe.changes, *attempt.amendments.changes])

    return _persist(recipe, specs, source, store, log_file, finish)


def _persist(
    recipe: Extension,
    specs: Sequence[str] | None,
    source: Path,
    store: Store,
    log_file: Path,
    finish: Callable[[Attempt, Backend], _T],
) -> _T:
    """The workspace is made beside `source`. What an attempt compiled, the next takes from ccache."""
    amendments, root = Amendments(), source.with_name("workspace")
    while True:
        shutil.rmtree(root, ignore_errors=True)
        shutil.copytree(source, root / SOURCE, symlinks=True)
        attempt = Attempt(recipe, amendments, source, prepare(recipe, store, root, amendments), store)
        log_file.parent.mkdir(parents=True, exist_ok=True)
        log_file.write_bytes(b"")
        log.info("Building against torch %s, with the log in %s", recipe.torch_version, log_file)
        try:
            return _run(attempt, finish, log_file, may_ask=specs is not None)
        except BuildAgainError as again:
            log.info("Starting again, with %s", again.amendments)
            amendments |= again.amendments
            if again.amendments.requirements:
                wanted = [*(specs or ()), *amendments.requirements]
                changes = [*recipe.changes, *packages.overridden_limits(wanted, recipe.torch, recipe.choices)]
                files = packages.choose_requirements(wanted, recipe.torch, recipe.choices.python, store)
                recipe = replace(recipe, requirements=files, changes=changes)


def _run(attempt: Attempt, finish: Callable[[Attempt, Backend], _T], log_file: Path, may_ask: bool) -> _T:
    recipe, workspace, asked = attempt.recipe, attempt.workspace, attempt.amendments.requirements
    backend = Backend(workspace, recipe.choices.config_settings, log_file)
    try:
        return finish(attempt, backend)
    except StoppedShortError as error:
        message = str(error)
    except BackendError:
        text = log_file.read_text(errors="replace")
        disk.raise_if_full(workspace.root, log_file.parent, attempt.store.cache.outputs)
        disk.raise_if_said_full(text, workspace.root)
        _check_memory(workspace.root, log_file)
        message = f"the project's build failed.\n{diagnosis.explain(text, read_journal(workspace.root))}"
    module, package = diagnosis.missing_module(message)
    message += f"\nThe full log is {log_file}"
    if package == diagnosis.WITH_PKG_RESOURCES and may_ask and package not in asked:
        raise BuildAgainError(Amendments((package,), changes=(f"Built with {package}, which has pkg_resources",)))
    if may_ask and (cure := _supply(module, package, attempt) if module else _switch(attempt)):
        raise CurableError(message, cure)
    raise ToolError(message)


def _check_memory(root: Path, log_file: Path) -> None:
    if (root / KILLED).exists():
        file = Path((root / KILLED).read_text(errors="replace")).name
        details = f"\nIt was working on {printable(file)}." * bool(file) + f"\nThe full log is {log_file}"
        raise BuildAgainError(Amendments(jobs=fewer_jobs(ShimSettings.read(root).jobs, details)))


def _ask_for_requirements(attempt: Attempt, backend: Backend, may_ask: bool) -> None:
    """Every build asks, since that may leave files which the build then reads."""
    wanted = backend.further_requirements().difference(attempt.amendments.requirements)
    if may_ask and not all(_is_met(Requirement(each), attempt.recipe) for each in wanted):
        raise BuildAgainError(Amendments(requirements=tuple(sorted(wanted))))


def _supply(module: str, package: str, attempt: Attempt) -> Option | None:
    """A module of the project's own must never lead to a stranger's package of that name."""
    recipe = attempt.recipe
    project = attempt.source / recipe.origin.subdirectory
    for folder in (project, *sorted(project.glob("*"))):
        has_it = (folder / f"{module}.py").exists() or (folder / module / "__init__.py").exists()
        if has_it and (folder == project or not (folder / "__init__.py").exists()):
            given = "PYTHONPATH" in recipe.choices.variables
            return None if given else Option("env", str(folder.relative_to(project)), "PYTHONPATH")
    try:
        files = packages.choose_requirements([package], recipe.torch, recipe.choices.python, attempt.store)
    except ToolError:
        return None
    return None if all(file in recipe.requirements for file in files) else Option("requires", package)


def _switch(attempt: Attempt) -> Option | None:
    recipe = attempt.recipe
    needs_cuda = bool(recipe.cuda and kernel_files(attempt.source / recipe.origin.subdirectory))
    compiled = read_journal(attempt.workspace.root)
    failed = any(each.status and each.is_the_projects for each in compiled)
    if failed or switches.has_begun(compiled, needs_cuda):
        return None
    return switches.find_switch(attempt.workspace, attempt.source, recipe.choices, needs_cuda)


def _is_met(requirement: Requirement, recipe: Extension) -> bool:
    have = {canonicalize_name(file.name): file.version for file in (*recipe.torch, *recipe.requirements)}
    version = have.get(canonicalize_name(requirement.name))
    return version is not None and not requirement.extras and requirement.specifier.contains(version, prereleases=True)
