"""The trials of an unfinished bisection, kept on disk so that it can resume."""

import logging
from collections.abc import Callable
from pathlib import Path
from typing import Generic

from build_tools.shipping.bisection.search import Candidate, Trial, Verdict
from build_tools.support.errors import ToolError
from build_tools.support.files import read_versioned_json, to_json, write_text

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1

_CURE = "Pass --restart to begin again."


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
        document = read_versioned_json(self._path, FORMAT_VERSION, _CURE)
        try:
            saved = dict(document["conditions"])
            if changed := [key for key, value in self._conditions.items() if saved.get(key, value) != value]:
                logger.info("Starting afresh: the interrupted run had another %s", " and ".join(changed))
                return []
            return [
                Trial(parse(row["version"]), Verdict[row["verdict"]], row["detail"], float(row["seconds"]))
                for row in document["trials"]
            ]
        except (ValueError, KeyError, TypeError) as error:
            raise ToolError(f"{self._path} is damaged ({error!r}). {_CURE}") from None
