"""Which releases are candidates, and which one to try next."""

import enum
import logging
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from packaging.version import Version

from build_tools.support.errors import ToolError, UsageError

logger = logging.getLogger(__name__)

Candidate = TypeVar("Candidate", Version, str)  # a release, or a commit


class UnconfirmedEndError(ToolError):
    """The good end is not good, or the bad end is not bad."""


class Verdict(enum.Enum):
    GOOD = "good"
    BAD = "bad"
    SKIPPED = "skipped"
    NOT_INSTALLED = "will not install"


@dataclass(frozen=True)
class Trial(Generic[Candidate]):
    version: Candidate
    verdict: Verdict
    detail: str
    seconds: float


def candidates(name: str, releases: Iterable[Version], good: Version, bad: Version) -> list[Version]:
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
    return [builds.get(good, good), *between, builds.get(bad, bad)]


def _public(version: Version) -> Version:
    return Version(version.public)


def confirm_ends(good: Candidate, bad: Candidate, attempt: Callable[[Candidate], Trial[Candidate]]) -> None:
    for end, expected in ((good, Verdict.GOOD), (bad, Verdict.BAD)):
        trial = attempt(end)
        if trial.verdict is not expected:
            raise UnconfirmedEndError(
                f"--{expected.value} {end} was not confirmed: {trial.verdict.value} ({trial.detail}). "
                "Read its log, then correct the command or move that end."
            )


def search(releases: Sequence[Version], attempt: Callable[[Version], Trial[Version]]) -> list[Version]:
    """The releases that may be the first bad one: exactly one, unless those just before it were skipped.

    The first of `releases` must be good and the last bad, which is checked first.
    """
    good, bad = releases[0], releases[-1]
    confirm_ends(good, bad, attempt)
    untried = list(releases[1:-1])
    while untried:
        logger.info("Left between %s and %s: %d, about %d to try", good, bad, len(untried), len(untried).bit_length())
        middle = untried.pop(len(untried) // 2)
        verdict = attempt(middle).verdict
        if verdict is Verdict.GOOD:
            good = middle
        elif verdict is Verdict.BAD:
            bad = middle
        untried = [release for release in untried if good < release < bad]
    return [release for release in releases if good < release <= bad]
