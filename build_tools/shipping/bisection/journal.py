"""The trials of an unfinished bisection, kept on disk so that it can resume."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Any, Generic, Literal

from msgspec import Struct

from build_tools.shipping.bisection.search import Candidate, Trial, Verdict
from build_tools.support.errors import UsageError
from build_tools.support.files import to_json, write_text
from build_tools.support.typed import read_json

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

_CURE = "Pass --restart to begin again."


class _Row(Struct):
    version: str
    verdict: Literal["GOOD", "BAD", "SKIPPED", "NOT_INSTALLED"]
    detail: str
    seconds: float


class _Stored(Struct):
    conditions: dict[str, Any]
    trials: list[_Row]


class Journal(Generic[Candidate]):
    """`conditions` are whatever else a verdict depends on. Trials saved under other conditions are not used."""

    def __init__(self, path: Path, conditions: dict[str, object], parse: Callable[[str], Candidate]) -> None:
        self._path = path
        self._conditions = conditions
        self.trials: dict[Candidate, Trial[Candidate]] = {trial.version: trial for trial in self._read(parse)}

    def add(self, trial: Trial[Candidate]) -> None:
        self.trials[trial.version] = trial
        rows = [
            {"version": str(each.version), "verdict": each.verdict.name, "detail": each.detail, "seconds": each.seconds}
            for each in self.trials.values()
            # The outage that made someone interrupt the run may be why a release did not install.
            if each.verdict is not Verdict.NOT_INSTALLED
        ]
        document = {"format_version": FORMAT_VERSION, "conditions": self._conditions, "trials": rows}
        write_text(self._path, to_json(document))

    def discard(self) -> None:
        self._path.unlink(missing_ok=True)

    def _read(self, parse: Callable[[str], Candidate]) -> list[Trial[Candidate]]:
        if not self._path.exists():
            return []
        stored = read_json(self._path, _Stored, _CURE, FORMAT_VERSION)
        if changed := [key for key, value in self._conditions.items() if stored.conditions.get(key, value) != value]:
            logger.info("Starting afresh: the interrupted run had another %s", " and ".join(changed))
            return []
        try:
            return [Trial(parse(row.version), Verdict[row.verdict], row.detail, row.seconds) for row in stored.trials]
        except ValueError as error:
            raise UsageError(f"{self._path} is damaged: {error}. {_CURE}") from None
