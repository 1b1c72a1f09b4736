"""Bisecting commits: `git bisect` chooses each one in a private clone, and its wheel is built and installed."""

import logging
import platform
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from build_tools.descriptions.locks import Locks
from build_tools.fetch.environments import Environment, locked_environment, overlay, run_uv
from build_tools.shipping.bisection.search import Trial, Verdict, confirm_ends
from build_tools.shipping.bisection.surroundings import Own, install_wheel
from build_tools.shipping.bisection.trial import Experiment, NotInstalledError
from build_tools.shipping.history import Clone, commit_of
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.git import git

logger = logging.getLogger(__name__)

_TERMS = {Verdict.GOOD: "good", Verdict.BAD: "bad"}
_ONLY_SKIPPED_LEFT = 2


def ends(repository: Path, good: str, bad: str) -> tuple[str, str]:
    """The commits that two revisions name."""
    first, last = commit_of(repository, good), commit_of(repository, bad)
    if first == last or git(repository, "rev-list", "--max-count=1", f"{last}..{first}"):
        raise UsageError(
            f"--good {good} must be an ancestor of --bad {bad}. `git merge-base` names one. "
            "To find a fix, make the command fail on it."
        )
    return first, last


@dataclass(frozen=True)
class Commits(Experiment[str]):
    noun = "commit"

    clone: Clone
    good: str
    bad: str
    own: Own | None  # Left out, each commit runs on its own test lock.
    build_variables: Mapping[str, str]

    def parse(self, text: str) -> str:
        return text

    def label(self, candidate: str) -> str:
        return self.clone.git("show", "--no-patch", "--no-show-signature", "--format=%H %s", candidate).strip()

    def search(self, attempt: Callable[[str], Trial[str]]) -> list[str]:
        confirm_ends(self.good, self.bad, attempt)
        self.clone.git("bisect", "start", "--no-checkout", self.bad, self.good)
        tried = {self.good, self.bad}
        # Once git has nothing new to offer, it stays on a commit that has been tried.
        while (commit := self.clone.git("rev-parse", "BISECT_HEAD").strip()) not in tried:
            logger.info("Suspects left: %d", len(self._suspects()))
            tried.add(commit)
            term = _TERMS.get(attempt(commit).verdict, "skip")
            self.clone.git("bisect", term, commit, success=(0, _ONLY_SKIPPED_LEFT))
        return self._suspects()

    def in_order(self, candidates: Sequence[str]) -> list[str]:
        history = [self.good, *self._list(f"{self.good}..{self.bad}")]
        return sorted(candidates, key=history.index)

    def conditions(self) -> dict[str, object]:
        others = self.own.conditions() if self.own else {"Python": platform.python_version(), "environment": "locked"}
        return super().conditions() | others | {"build": dict(self.build_variables)}

    def install(self, candidate: str, folder: Path) -> dict[str, str]:
        self.clone.switch(candidate)
        environment = self.own.create(folder) if self.own else None
        try:
            environment = environment or overlay(locked_environment(Locks(self.clone.project), "test"), folder)
            install_wheel(environment, self._wheel(environment), *([] if self.own else ["--no-deps"]))
        except ToolError as error:
            raise NotInstalledError(error) from None
        return environment.variables()

    def _wheel(self, environment: Environment) -> Path:
        if self.clone.declares_libraries("HEAD"):
            return self.clone.build_wheel(self.build_variables)
        out = environment.path / "wheel"
        run_uv(Locks.own(), "build", "--wheel", "--python", environment.python, "--out-dir", out, self.clone.project)
        return next(out.glob("*.whl"))

    def _suspects(self) -> list[str]:
        return self._list("refs/bisect/bad", "--not", "--glob=refs/bisect/good-*")

    def _list(self, *revisions: str) -> list[str]:
        return self.clone.git("rev-list", "--topo-order", "--reverse", *revisions).split()
