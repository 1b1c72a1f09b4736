"""One bisection from start to verdict. Each trial is a fresh environment with a candidate in it, then the command."""

import os
import shutil
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Literal

from msgspec import Struct, to_builtins

from build_tools.support.cache import exclusive
from build_tools.support.console import log
from build_tools.support.disk import raise_if_full
from build_tools.support.errors import ToolError
from build_tools.support.files import sha256_file, to_json, write_text
from build_tools.support.isolation import Job, Result, Status, exit_on_signals, gpu, print_table, run_isolated
from build_tools.support.typed import read_json

FORMAT_VERSION = 1

Verdict = Literal["GOOD", "BAD", "SKIPPED", "NOT_INSTALLED"]

_WORDS = {"GOOD": "good", "BAD": "bad", "SKIPPED": "skipped", "NOT_INSTALLED": "will not install"}
_SKIP_STATUS, _NOT_FOUND_STATUS = 125, 127
_GPU_SECONDS = 60


class NotInstalledError(ToolError):
    """The candidate itself, and not its surroundings, could not be built or installed."""


class Trial(Struct):
    version: str  # a release, or a commit
    verdict: Verdict
    detail: str
    seconds: float


class Journal(Struct):
    """The trials of an unfinished bisection, kept on disk so that it can resume."""

    conditions: dict[str, Any]
    trials: list[Trial]
    format_version: int = FORMAT_VERSION

    @classmethod
    def resume(cls, path: Path, conditions: dict[str, Any]) -> "Journal":
        """Trials that were saved under other conditions are not used."""
        if path.exists():
            stored = read_json(path, cls, "Pass --restart to begin again.", FORMAT_VERSION)
            if not (changed := [key for key, now in conditions.items() if stored.conditions.get(key, now) != now]):
                return cls(conditions, stored.trials)
            log.info("Starting afresh: the interrupted run had another %s", " and ".join(changed))
        return cls(conditions, [])


@dataclass(frozen=True)
class Experiment(ABC):
    """All that stays the same between trials. `folder` takes their logs and, while one runs, its environment."""

    noun: ClassVar[str]

    command: Sequence[str]
    timeout: float
    folder: Path
    candidates: Sequence[str]  # oldest first, from the good end to the bad one

    @abstractmethod
    def label(self, candidate: str) -> str: ...

    @abstractmethod
    def search(self, judge: Callable[[str], Verdict]) -> list[str]:
        """The candidates that may be the first bad one: exactly one, unless those just before it were skipped."""

    @abstractmethod
    def install(self, candidate: str, folder: Path) -> dict[str, str]:
        """Make an environment in `folder`, and return the variables under which the command meets the candidate."""

    def conditions(self) -> dict[str, object]:
        """Whatever else a verdict depends on."""
        files = (word.partition("::")[0] for word in self.command)  # pytest names a test as FILE::NAME.
        scripts = [sha256_file(Path(file)) for file in files if os.path.isfile(file)]  # noqa: PTH113
        return {"command": list(self.command), "script": scripts, "folder": str(Path.cwd()), "timeout": self.timeout}

    def bisect(self, *, restart: bool) -> str:
        """Print the table of trials, and return the label of the first bad candidate."""
        with exclusive(self.folder / "lock", "bisection", "pass --reports DIR"), exit_on_signals():
            if restart:
                (self.folder / "trials.json").unlink(missing_ok=True)
            suspects = self._suspects(self.folder / "trials.json")
        if len(suspects) > 1:
            raise ToolError(
                f"the first bad {self.noun} is one of {', '.join(suspects)}. "
                "All but the last were skipped: their logs say why."
            )
        return self.label(suspects[0])

    def _suspects(self, journal_file: Path) -> list[str]:
        journal, gpu_baseline = Journal.resume(journal_file, self.conditions()), gpu.used_memory()
        trials: list[Trial] = []

        def judge(candidate: str) -> Verdict:
            earlier = next((trial for trial in journal.trials if trial.version == candidate), None)
            trials.append(trial := earlier or self._try(candidate, gpu_baseline))
            # The outage that makes someone interrupt the run may be why a release did not install.
            if not earlier and trial.verdict != "NOT_INSTALLED":
                journal.trials.append(trial)
                write_text(journal_file, to_json(to_builtins(journal)))
            origin = ", from the interrupted run" if earlier else ""
            log.info("%s: %s%s", self.label(candidate), _WORDS[trial.verdict], origin)
            return trial.verdict

        try:
            for end, expected in ((self.candidates[0], "good"), (self.candidates[-1], "bad")):
                if (found := _WORDS[judge(end)]) != expected:
                    journal_file.unlink(missing_ok=True)
                    raise ToolError(
                        f"--{expected} {end} was not confirmed: {found} ({trials[-1].detail}). "
                        "Read its log, then correct the command or move that end."
                    )
            suspects = self.search(judge)
        except (KeyboardInterrupt, SystemExit):
            log.info("Run the same command again to resume.")
            raise
        finally:
            if trials:
                self._print(trials)
        # The next run may follow an edit to the command's script, so only an unfinished one is remembered.
        journal_file.unlink(missing_ok=True)
        return suspects

    def _try(self, candidate: str, gpu_baseline: dict[str, int]) -> Trial:
        # Memory that the last trial still held would fail this one, and blame the wrong release.
        if held := gpu.wait_for_memory(gpu_baseline, _GPU_SECONDS):
            raise ToolError(f"{held >> 20} MiB of GPU memory did not come back. Free it, and run this again.")
        started, output, scratch = time.monotonic(), self.folder / f"{candidate}.log", self.folder / "environment"
        log.info("%s: trying, log in %s", self.label(candidate), output)
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            job = Job(self.label(candidate), self.command, self.timeout, env=self.install(candidate, scratch))
            if (result := run_isolated(job, output)).status.is_failure:
                raise_if_full(self.folder, Path.cwd())  # which would blame the wrong candidate
            verdict, detail = _verdict(result)
        except NotInstalledError as error:
            raise_if_full(self.folder)
            write_text(output, f"{error}\n")
            verdict, detail = "NOT_INSTALLED", "the installer's message is in the log"
        finally:
            shutil.rmtree(scratch, ignore_errors=True)
        return Trial(candidate, verdict, detail, time.monotonic() - started)

    def _print(self, trials: list[Trial]) -> None:
        rows = [
            (str(number), trial.version, _WORDS[trial.verdict], f"{trial.seconds:.0f} s", trial.detail)
            for number, trial in enumerate(trials, 1)
        ]
        rows.sort(key=lambda row: self.candidates.index(row[1]))
        print_table(("Trial", self.noun.title(), "Verdict", "Time", "Detail"), rows)


def _verdict(result: Result) -> tuple[Verdict, str]:
    if result.status is Status.TIMED_OUT:
        return "BAD", "timed out"
    if result.exit_code is None:
        # Something stopped the trial from outside, which says nothing about the release.
        raise KeyboardInterrupt
    if result.exit_code == _NOT_FOUND_STATUS:
        return "BAD", "exit 127, as when a program is not found"
    verdicts: dict[int, Verdict] = {0: "GOOD", _SKIP_STATUS: "SKIPPED"}
    return verdicts.get(result.exit_code, "BAD"), f"exit {result.exit_code}"
