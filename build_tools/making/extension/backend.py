"""Running the project's own build backend, with no network, in a tree of processes that cannot outlive the tool."""

import json
import math
import subprocess
import sys
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from build import BuildBackendException, BuildException, BuildSystemTableValidationError, ProjectBuilder

from build_tools.making.extension import offline
from build_tools.making.extension.shim.files import JOURNAL, TRIAL, Compilation, read_journal
from build_tools.making.extension.workspace import Workspace
from build_tools.support.console import log
from build_tools.support.errors import UsageError
from build_tools.support.files import parse_toml, read_text
from build_tools.support.isolation import Job
from build_tools.support.isolation.runner import supervised

_POLL_S, _TRIAL_S = 0.2, 600
_SETUPTOOLS_SETTINGS = ("--build-option", "--global-option")


class BackendError(Exception):
    """The log says why."""


def declared_requirements(project: Path) -> set[str]:
    """Those of pyproject.toml. Reading them runs none of the project's code."""
    try:
        return ProjectBuilder(project).build_system_requires
    except (BuildException, BuildSystemTableValidationError, UnicodeDecodeError) as error:
        message = str(error).replace(str(project), "folder")
        raise UsageError(
            f"this project cannot be built: {message}. Name the folder with its pyproject.toml or setup.py."
        ) from None


def check_settings(project: Path, config_settings: Mapping[str, Sequence[str]]) -> None:
    """setuptools passes over a setting that it does not know."""
    file = project / "pyproject.toml"
    system = parse_toml(read_text(file)).get("build-system", {}) if file.is_file() else {}
    unknown = [name for name in config_settings if name not in _SETUPTOOLS_SETTINGS]
    if unknown and system.get("build-backend", "setuptools.build_meta").startswith("setuptools.build_meta"):
        raise UsageError(
            f"this project builds with setuptools, which would ignore -C {unknown[0]}. An option of its setup.py is "
            "given as -C--build-option=OPTION, and a variable with --env."
        )


class Backend:
    """With a `timeout` for each hook, it is a trial, and shows no progress."""

    def __init__(
        self,
        workspace: Workspace,
        config_settings: Mapping[str, Sequence[str]],
        log_file: Path,
        timeout: float = math.inf,
    ) -> None:
        self._workspace, self._log_file, self._timeout = workspace, log_file, timeout
        self._settings = {name: values[0] if len(values) == 1 else values for name, values in config_settings.items()}
        self._builder = ProjectBuilder(workspace.project, str(workspace.python), self._run)

    def further_requirements(self) -> set[str]:
        with self._logged():
            return self._builder.get_requires_for_build("wheel", self._settings)

    def build(self) -> Path:
        with self._logged():
            return Path(self._builder.build("wheel", self._workspace.root / "built", self._settings))

    @contextmanager
    def _logged(self) -> Iterator[None]:
        with warnings.catch_warnings(), self._log_file.open("a") as output:
            # The hooks hand the project's warnings on to this process.
            warnings.showwarning = lambda message, *_, **__: print(message, file=output, flush=True)
            # Their temporary folder must go with ours if this process is killed.
            usual, tempfile.tempdir = tempfile.tempdir, str(self._workspace.root / "tmp")
            try:
                yield
            except (BuildBackendException, BuildException) as error:
                if not isinstance(getattr(error, "exception", None), subprocess.CalledProcessError):
                    print(f"error: {error}", file=output)
                raise BackendError from None
            finally:
                tempfile.tempdir = usual

    def _run(self, cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None) -> None:
        command = [sys.executable, "-I", "-S", offline.__file__, *cmd]
        variables = {**self._workspace.variables, **(extra_environ or {})}
        job = Job("backend", command, self._timeout, variables, Path(cwd or self._workspace.project), grace=1)
        with supervised(job, self._log_file) as supervisor:
            if self._timeout == math.inf:
                _show_progress(supervisor, self._workspace.root)
            assert supervisor.stdout is not None
            status = json.loads(supervisor.stdout.read() or "{}").get("exit_code")
        if status != 0:
            raise subprocess.CalledProcessError(status or 1, cmd)


def run_trial(workspace: Workspace, config_settings: Mapping[str, Sequence[str]]) -> bool:
    """Run the whole build on empty objects, and say whether it came to its end. One that loads them cannot."""
    (workspace.root / TRIAL).touch()
    try:
        Backend(workspace, config_settings, workspace.root / "trial.log", _TRIAL_S).build()
    except BackendError:
        return False
    finally:
        (workspace.root / TRIAL).unlink()
    return True


def _show_progress(process: "subprocess.Popen[str]", root: Path) -> None:
    start, size, ended = time.monotonic(), 0, False
    shown = len(_worth_showing(root))
    while not ended:
        with suppress(subprocess.TimeoutExpired):
            ended = process.wait(_POLL_S) is not None
        if size != (size := (root / JOURNAL).stat().st_size):
            for each in _worth_showing(root)[shown:]:
                shown += 1
                route = "failed" if each.status else each.route
                log.info("[%d, %.0f s] %s: %s", shown, time.monotonic() - start, each.name, route)


def _worth_showing(root: Path) -> list[Compilation]:
    """Not the little programs with which a project tries the compiler, and which may well fail."""
    return [each for each in read_journal(root) if each.is_the_projects or each.source.endswith(".cu")]
