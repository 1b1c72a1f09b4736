"""Bisecting commits: `git bisect` chooses each one in a private clone, and its wheel is built and installed."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path

from build_tools.descriptions.locks import Locks
from build_tools.fetch.environments import Environment, run_uv
from build_tools.shipping.bisection.experiment import Experiment, NotInstalledError, Verdict
from build_tools.shipping.bisection.surroundings import Surroundings, install_wheel
from build_tools.shipping.history import Clone, commit_of
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.git import git

_TERMS = {"GOOD": "good", "BAD": "bad"}
_OLDEST_FIRST = ("rev-list", "--topo-order", "--reverse")
_ONLY_SKIPPED_LEFT = 2


def commits_between(repository: Path, good: str, bad: str) -> list[str]:
    """Oldest first, with the two that these revisions name."""
    first, last = commit_of(repository, good), commit_of(repository, bad)
    if first == last or git(repository, "rev-list", "--max-count=1", f"{last}..{first}"):
        raise UsageError(
            f"--good {good} must be an ancestor of --bad {bad}. `git merge-base` names one. "
            "To find a fix, make the command fail on it."
        )
    return [first, *git(repository, *_OLDEST_FIRST, f"{first}..{last}").split()]


@dataclass(frozen=True)
class Commits(Experiment):
    noun = "commit"

    clone: Clone
    surroundings: Surroundings
    build_variables: Mapping[str, str]

    def label(self, candidate: str) -> str:
        return self.clone.git("show", "--no-patch", "--no-show-signature", "--format=%H %s", candidate).strip()

    def search(self, judge: Callable[[str], Verdict]) -> list[str]:
        good, *_, bad = self.candidates
        self.clone.git("bisect", "start", "--no-checkout", bad, good)
        tried, suspects = {good, bad}, list(self.candidates[1:])
        # Once git has nothing new to offer, it stays on a commit that has been tried.
        while (commit := self.clone.git("rev-parse", "BISECT_HEAD").strip()) not in tried:
            log.info("Suspects left: %d", len(suspects))
            tried.add(commit)
            self.clone.git("bisect", _TERMS.get(judge(commit), "skip"), commit, success=(0, _ONLY_SKIPPED_LEFT))
            suspects = self.clone.git(*_OLDEST_FIRST, "refs/bisect/bad", "--not", "--glob=refs/bisect/good-*").split()
        return suspects

    def conditions(self) -> dict[str, object]:
        return super().conditions() | self.surroundings.conditions() | {"build": dict(self.build_variables)}

    def install(self, candidate: str, folder: Path) -> dict[str, str]:
        self.clone.switch(candidate)
        environment = self.surroundings.create(folder)
        try:
            install_wheel(environment, self._wheel(environment), *self.surroundings.wheel_options)
        except ToolError as error:
            raise NotInstalledError(error) from None
        return environment.variables()

    def _wheel(self, environment: Environment) -> Path:
        if self.clone.declares_libraries("HEAD"):
            return self.clone.build_wheel(self.build_variables)
        out = environment.path / "wheel"
        run_uv(Locks.own(), "build", "--wheel", "--python", environment.python, "--out-dir", out, self.clone.project)
        return next(out.glob("*.whl"))
