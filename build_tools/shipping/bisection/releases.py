"""Bisecting the releases of a package."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from build_tools.shipping.bisection.experiment import Experiment, NotInstalledError, Verdict
from build_tools.shipping.bisection.surroundings import Surroundings
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError


@dataclass(frozen=True)
class Releases(Experiment):
    noun = "release"

    name: str
    surroundings: Surroundings

    def label(self, candidate: str) -> str:
        return f"{self.name}=={candidate}"

    def search(self, judge: Callable[[str], Verdict]) -> list[str]:
        releases, good, bad = self.candidates, 0, len(self.candidates) - 1
        untried = list(range(1, bad))
        while left := len(untried):
            ends = f"{releases[good]} and {releases[bad]}"
            log.info("Left between %s: %d, about %d to try", ends, left, left.bit_length())
            middle = untried.pop(left // 2)
            if (verdict := judge(releases[middle])) == "GOOD":
                good = middle
            elif verdict == "BAD":
                bad = middle
            untried = [place for place in untried if good < place < bad]
        return list(releases[good + 1 : bad + 1])

    def conditions(self) -> dict[str, object]:
        return super().conditions() | self.surroundings.conditions()

    def install(self, candidate: str, folder: Path) -> dict[str, str]:
        environment = self.surroundings.create(folder)
        try:
            return environment.variables() | self.surroundings.install_release(environment, self.label(candidate))
        except ToolError as error:
            raise NotInstalledError(error) from None


def candidates(name: str, releases: Iterable[Version], good: Version, bad: Version) -> list[str]:
    """The releases from `good` to `bad`, oldest first.

    Builds of one release (2.13.0+cpu, 2.13.0+cu130) count once. A label on the ends picks the build.
    """
    if _public(good) >= _public(bad):
        raise UsageError(f"--good {good} must be older than --bad {bad}. To find a fix, make the command fail on it.")
    if good.local and bad.local and good.local != bad.local:
        raise UsageError(f"--good is a +{good.local} build and --bad is a +{bad.local} one. Give both the same label.")
    known = set(releases)
    if not known:
        raise UsageError(f"the configured indexes have no {name}. Check the name, and `pip config list`.")
    every_build = known | {_public(release) for release in known}
    for end in (good, bad):
        if end not in every_build:
            nearby = sorted(release for release in known if release < end)[-2:]
            nearby += sorted(release for release in known if release > end)[:2]
            raise UsageError(f"the configured indexes have no {name} {end}. Nearest: {', '.join(map(str, nearby))}.")
    label = good.local or bad.local
    builds = {
        _public(release): release if label else _public(release)
        # A labelled build sorts after the plain one, and so replaces it.
        for release in sorted(known)
        if not label or release.local in (None, label)
    }
    between = [build for public, build in builds.items() if _public(good) < public < _public(bad)]
    return list(map(str, [builds.get(good, good), *between, builds.get(bad, bad)]))


def _public(version: Version) -> Version:
    return Version(version.public)
