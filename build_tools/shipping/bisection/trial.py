"""Tries one candidate: a fresh environment with the candidate in it, then the command."""

import os
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import ClassVar, Generic

from packaging.version import Version

from build_tools.shipping.bisection.search import Candidate, Trial, Verdict, search
from build_tools.shipping.bisection.surroundings import Surroundings
from build_tools.support.disk import raise_if_full
from build_tools.support.errors import ToolError
from build_tools.support.files import sha256_file, write_text
from build_tools.support.isolation import Job, Result, Status, run_isolated

_SKIP_STATUS, _NOT_FOUND_STATUS = 125, 127


class NotInstalledError(ToolError):
    """The candidate itself, and not its surroundings, could not be built or installed."""


@dataclass(frozen=True)
class Experiment(ABC, Generic[Candidate]):
    """All that stays the same between trials. `folder` takes their logs and, while one runs, its environment."""

    noun: ClassVar[str]

    command: Sequence[str]
    timeout: float
    folder: Path

    @abstractmethod
    def parse(self, text: str) -> Candidate:
        """The reverse of str."""

    @abstractmethod
    def label(self, candidate: Candidate) -> str: ...

    @abstractmethod
    def search(self, attempt: Callable[[Candidate], Trial[Candidate]]) -> list[Candidate]:
        """The candidates that may be the first bad one."""

    @abstractmethod
    def in_order(self, candidates: Sequence[Candidate]) -> list[Candidate]:
        """Oldest first."""

    @abstractmethod
    def install(self, candidate: Candidate, folder: Path) -> dict[str, str]:
        """Make an environment in `folder`, and return the variables under which the command meets the candidate."""

    def conditions(self) -> dict[str, object]:
        """Whatever else a verdict depends on."""
        files = (word.partition("::")[0] for word in self.command)  # pytest names a test as FILE::NAME.
        scripts = [sha256_file(Path(file)) for file in files if os.path.isfile(file)]  # noqa: PTH113
        return {"command": list(self.command), "script": scripts, "folder": str(Path.cwd()), "timeout": self.timeout}

    def log(self, candidate: Candidate) -> Path:
        return self.folder / f"{candidate}.log"

    def attempt(self, candidate: Candidate) -> Trial[Candidate]:
        started = time.monotonic()
        scratch = self.folder.absolute() / "environment"
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            job = Job(self.label(candidate), self.command, self.timeout, env=self.install(candidate, scratch))
            if (result := run_isolated(job, self.log(candidate))).status.is_failure:
                raise_if_full(self.folder, Path.cwd())  # which would blame the wrong candidate
            verdict, detail = _verdict(result)
        except NotInstalledError as error:
            raise_if_full(self.folder)
            write_text(self.log(candidate), f"{error}\n")
            verdict, detail = Verdict.NOT_INSTALLED, "the installer's message is in the log"
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return Trial(candidate, verdict, detail, time.monotonic() - started)


@dataclass(frozen=True)
class Releases(Experiment[Version]):
    noun = "release"

    name: str
    releases: Sequence[Version]
    surroundings: Surroundings

    def parse(self, text: str) -> Version:
        return Version(text)

    def label(self, candidate: Version) -> str:
        return f"{self.name}=={candidate}"

    def search(self, attempt: Callable[[Version], Trial[Version]]) -> list[Version]:
        return search(self.releases, attempt)

    def in_order(self, candidates: Sequence[Version]) -> list[Version]:
        return sorted(candidates)

    def conditions(self) -> dict[str, object]:
        return super().conditions() | self.surroundings.conditions()

    def install(self, candidate: Version, folder: Path) -> dict[str, str]:
        environment = self.surroundings.create(folder)
        try:
            return environment.variables() | self.surroundings.install_release(environment, self.name, candidate)
        except ToolError as error:
            raise NotInstalledError(error) from None


def _verdict(result: Result) -> tuple[Verdict, str]:
    if result.status is Status.TIMED_OUT:
        return Verdict.BAD, "timed out"
    if result.exit_code is None:
        # Something stopped the trial from outside, which says nothing about the release.
        raise KeyboardInterrupt
    if result.exit_code == _NOT_FOUND_STATUS:
        return Verdict.BAD, "exit 127, as when a program is not found"
    verdict = {0: Verdict.GOOD, _SKIP_STATUS: Verdict.SKIPPED}.get(result.exit_code, Verdict.BAD)
    return verdict, f"exit {result.exit_code}"
