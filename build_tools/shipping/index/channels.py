"""Which torch a wheel runs with, and so which pages list it. pip knows nothing of that, and would replace torch."""

import functools
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass

from packaging.requirements import InvalidRequirement, Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

_RELEASE = r"\d+(?:\.\d+){0,2}(?:(?:a|b|rc)\d+)?(?:\.post\d+)?(?:\.dev\d+)?"
# Ours is +torch2.14.1.cu13. Others write +cu128torch2.9, +pt21cpu and their like.
_OURS = re.compile(rf"torch({_RELEASE})(?:\.(cu\d\d|cpu|xpu|rocm))?$")
_TORCH = re.compile(rf"torch\.?({_RELEASE})|pt(\d)(\d+)")
_BUILD = re.compile(r"cu(?:da)?\.?(\d\d)|[cx]pu|rocm")
_LABELS = re.compile(rf"(?:torch|pt|cuda|cu|rocm)\.?{_RELEASE}|[cx]pu|cxx11abi[a-z]+")


@dataclass(frozen=True, order=True)
class Channel:
    """The wheels for one build of torch."""

    torch: Version
    build: str  # such as cu13 or cpu, or nothing for wheels that take any

    @classmethod
    def named(cls, name: str) -> "Channel | None":
        match = _OURS.match(name)
        return cls(Version(match[1]), match[2] or "") if match else None

    def __str__(self) -> str:
        return f"torch{self.torch}.{self.build}".rstrip(".")


@dataclass(frozen=True)
class TorchNeeds:
    """What a wheel needs of torch. Of two wheels with equal needs, the newer can take the other's place."""

    releases: SpecifierSet
    build: str
    home: Channel | None  # that of the torch which it names
    is_tied: bool  # to that torch
    labels: tuple[str, ...]

    def fits(self, channel: Channel) -> bool:
        is_right_build = self.build in ("", channel.build)
        return channel == self.home or (is_right_build and self.releases.contains(channel.torch, prereleases=True))


def torch_requirement(requirements: Iterable[str]) -> str:
    """The releases that a wheel's Requires-Dist allow, extras aside."""
    allowed = SpecifierSet()
    for text in requirements:
        with suppress(InvalidRequirement):  # No installer would get as far as torch with it.
            each = Requirement(text)
            if canonicalize_name(each.name) == "torch" and "extra" not in str(each.marker):
                allowed &= each.specifier
    return str(allowed)


def needs_of(version: Version, requirement: str) -> TorchNeeds:
    local = version.local or ""
    ours = _OURS.search(local)
    return _needs(tuple(_LABELS.findall(local)), bool(ours and ours[2]), requirement)


@functools.cache
def _needs(labels: tuple[str, ...], is_ours: bool, requirement: str) -> TorchNeeds:
    label, allowed = " ".join(labels), SpecifierSet(re.sub(r"\+[\w.-]+", "", requirement))
    build = _BUILD.search(f"{label} {requirement}")  # as in torch==2.13.0+cu130
    named = _TORCH.search(label)
    release = named and (named[1] or f"{named[2]}.{named[3]}")
    if pinned := re.search(rf"(?:===?|~=(?=\d+\.\d+\.))({_RELEASE})", requirement):
        # Other clauses may exclude that release, as in ==2.14.*,==2.14.1 or ==2.14.*,!=2.14.0.
        series = ".".join(pinned[1].split(".")[:2])
        candidates = [pinned[1], *re.findall(_RELEASE, requirement), *(f"{series}.{patch}" for patch in range(10))]
        release = next((each for each in candidates if allowed.contains(each, prereleases=True)), pinned[1])
    # Only our own wheels keep to the stable ABI where they ask for a range.
    is_tied = bool(pinned or (named and not (is_ours and allowed)))
    if is_tied and not pinned:
        allowed &= SpecifierSet(f"=={release}{'.*' if _is_series(release) else ''}")
    kind = "" if not build else f"cu{build[1]}" if build[1] else build[0]
    home = Channel(Version(f"{release}{'.0' * _is_series(release)}"), kind) if release else None
    return TorchNeeds(allowed, kind, home, is_tied, labels)


def _is_series(release: str | None) -> bool:
    return bool(re.fullmatch(r"\d+\.\d+", release or ""))
