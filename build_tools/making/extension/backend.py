"""Running the project's own build backend, with no network where the system allows that."""

import json
import logging
import os
import signal
import subprocess
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from build import BuildBackendException, BuildException, BuildSystemTableValidationError, ProjectBuilder

from build_tools.making.extension import shim
from build_tools.making.extension.diagnosis import explain
from build_tools.making.extension.workspace import SOURCE, Workspace
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import write_text

log = logging.getLogger(__name__)

_OFFLINE = ("unshare", "--map-current-user", "--net")
_WITH_NETWORK = "Warning: the project's code runs WITH the network, since `unshare` cannot make a user namespace here."
_POLL_S = 0.2
_GRACE_S = 5


@dataclass(frozen=True)
class Compilation:
    program: str
    source: str  # from the project's root
    status: int
    words: list[str]


def declared_requirements(project: Path) -> set[str]:
    """Those of pyproject.toml. Reading them runs none of the project's code."""
    try:
        return ProjectBuilder(project).build_system_requires
    except (BuildException, BuildSystemTableValidationError, UnicodeDecodeError) as error:
        message = str(error).replace(str(project), "folder")
        raise UsageError(
            f"this project cannot be built: {message}. Name the folder with its pyproject.toml or setup.py."
        ) from None


class Backend:
    def __init__(self, workspace: Workspace, config_settings: Mapping[str, Sequence[str]], log_file: Path) -> None:
        self._workspace, self._log_file = workspace, log_file
        self._settings = {name: values[0] if len(values) == 1 else values for name, values in config_settings.items()}
        if not _without_network():
            log.warning(_WITH_NETWORK)
            write_text(log_file, f"{_WITH_NETWORK}\n")
        self._builder = ProjectBuilder(workspace.project, str(workspace.python), self._run)

    def further_requirements(self) -> set[str]:
        with self._explained():
            return self._builder.get_requires_for_build("wheel", self._settings)

    def build(self) -> Path:
        with self._explained():
            return Path(self._builder.build("wheel", self._workspace.root / "built", self._settings))

    def compilations(self) -> list[Compilation]:
        lines = (self._workspace.root / shim.JOURNAL).read_text().split("\n")[:-1]
        entries = (json.loads(line) for line in lines)
        return [Compilation(**entry | {"source": entry["source"].removeprefix(f"{SOURCE}/")}) for entry in entries]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            with warnings.catch_warnings(), self._log_file.open("a") as output:
                # The hooks hand the project's warnings on to this process.
                warnings.showwarning = lambda message, *_, **__: print(message, file=output, flush=True)
                yield
        except (BuildBackendException, BuildException) as error:
            with self._log_file.open("a") as file:
                print(error, file=file)
            killed = any(each.status in (-signal.SIGKILL, 128 + signal.SIGKILL) for each in self.compilations())
            said = explain(self._log_file.read_text(errors="replace"), self._workspace.project, killed)
            raise ToolError(f"the project's build failed.\n{said}\nThe full log is {self._log_file}") from None

    def _run(self, cmd: Sequence[str], cwd: str | None = None, extra_environ: Mapping[str, str] | None = None) -> None:
        with self._log_file.open("ab") as output:
            process = subprocess.Popen(
                [*_without_network(), *cmd],
                cwd=cwd,
                env={**self._workspace.variables, **(extra_environ or {})},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                umask=0o022,
                start_new_session=True,
            )
        try:
            _follow(process, self.compilations)
        finally:
            _stop(process)
        if process.returncode:
            raise subprocess.CalledProcessError(process.returncode, cmd)


def _follow(process: "subprocess.Popen[bytes]", compilations: Callable[[], list[Compilation]]) -> None:
    start, shown, ended = time.monotonic(), len(compilations()), False
    while not ended:
        with suppress(subprocess.TimeoutExpired):
            ended = process.wait(_POLL_S) is not None
        for each in compilations()[shown:]:
            shown += 1
            log.info("[%d, %.0f s] %s%s", shown, time.monotonic() - start, each.source, " failed" * bool(each.status))


def _stop(process: "subprocess.Popen[bytes]") -> None:
    """ninja passes SIGTERM on to the compilers, which are in groups of their own."""
    with suppress(ProcessLookupError, subprocess.TimeoutExpired):
        os.killpg(process.pid, signal.SIGTERM)
        process.wait(_GRACE_S)
    process.kill()
    process.wait()


@cache
def _without_network() -> tuple[str, ...]:
    with suppress(OSError):
        if subprocess.run([*_OFFLINE, "true"], env={"PATH": os.defpath}, capture_output=True).returncode == 0:
            return _OFFLINE
    return ()
