"""What could move to a newer release, and what holds it back. A release fits if a bump to it would resolve."""

from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from packaging.version import InvalidVersion, Version

from build_tools.descriptions.locks import Kind, Locks
from build_tools.descriptions.pins import Pins
from build_tools.descriptions.target import X86
from build_tools.fetch.index import list_releases
from build_tools.fetch.store import Store
from build_tools.resolve.bump import bumped, list_of, movable, pin_named
from build_tools.resolve.inputs import conda_packages, conda_versions, linux_wheels, newest_torch
from build_tools.resolve.requirements import DISAGREE, Resolver
from build_tools.resolve.versions import changes, generated_locks, locked_versions
from build_tools.support.console import log
from build_tools.support.errors import UsageError

_AT_ONCE = 6  # They mostly wait for the index.


@dataclass(frozen=True)
class Move:
    name: str
    current: str
    fits: str
    newest: str
    held_by: str  # why the release after `fits` does not fit, if there is one


def outdated(pins: Pins, store: Store) -> list[Move]:
    """Each pin that has a newer release, with all the others as they are. Then the packages without a pin."""
    with store.cache.scratch() as scratch, ThreadPoolExecutor(_AT_ONCE) as pool:
        survey = _Survey(pins, store, scratch)
        log.info("Looking for newer releases of %d pins", len(movable(pins)))
        moves = [move for move in pool.map(survey.move, movable(pins)) if move.newest != move.current]
        return [*moves, *survey.unpinned()]


def newest_that_fits(name: str, pins: Pins, store: Store) -> str:
    with store.cache.scratch() as scratch:
        move = _Survey(pins, store, scratch).move(name)
    if move.held_by and move.fits == move.current:
        raise UsageError(f"{name} cannot move from {move.current}. {move.held_by}\nNothing was changed.")
    if move.held_by:
        log.info("The newest %s is %s, but %s is the last that fits. %s", name, move.newest, move.fits, move.held_by)
    elif move.fits == move.current:
        log.info("%s %s is the newest release.", name, move.current)
    return move.fits


@dataclass(frozen=True)
class _Survey:
    pins: Pins
    store: Store
    scratch: Path

    def move(self, name: str) -> Move:
        """Tries the newest, then halves: some packages have hundreds of releases, and each try is a resolution."""
        versions, held_by = [self.pins[name], *self._newer(name)], ""
        fits, fails, trying = 0, len(versions), len(versions) - 1
        while trying > fits:
            try:
                self._require_fit(name, versions[trying])
                fits = trying
            except UsageError as error:
                fails, held_by = trying, f"{versions[trying]}: {' '.join(str(error).partition(DISAGREE)[0].split())}"
            trying = (fits + fails) // 2
        return Move(name, versions[0], versions[fits], versions[-1], held_by)

    def unpinned(self) -> Iterator[Move]:
        """What a resolution that starts from nothing would take in place of what our own locks hold."""
        locked = locked_versions([(resolver := self._resolver(self.pins)).widest])
        fresh = locked_versions([replace(resolver, previous={}).together()] if locked else [])
        if "torch" not in self.pins.versions:
            locked["torch"], fresh["torch"] = {str(resolver.torch)}, {newest_torch(self.pins, self.store)}
        for name, old, new in changes(locked, fresh):
            if name in locked and name in fresh and not pin_named(name, self.pins):
                yield Move(name, old, new, "", "")

    def _newer(self, name: str) -> list[str]:
        """Oldest first. Pre-releases count only for a pin that is one."""
        package, _, processor = name.partition(":")
        if name == "python":
            texts = set(self.pins.pythons)
        elif list_of(name, "conda", self.pins):
            texts = conda_versions(package, processor or X86, self.store)
        else:
            texts = {release.public for release in list_releases(package, self.store.client)}
        current, found = Version(self.pins[name]), {}
        for text in texts:
            with suppress(InvalidVersion):  # conda allows more forms than a pin does.
                if (version := Version(text)) > current and (current.is_prerelease or not version.is_prerelease):
                    found[version] = text
        return [found[version] for version in sorted(found)]

    def _require_fit(self, name: str, version: str) -> None:
        kept = Version(self.pins[name]).release[: self._parts_that_stay(name)]
        if Version(version).release[: len(kept)] != kept:
            series, request = ".".join(map(str, kept)), f"--bump {name}=={version}"
            raise UsageError(f"the toolchain leaves the series {series} only on request, as in {request}.")
        log.info("Trying %s %s", name, version)
        pins = bumped(self.pins, name, version, self.store)
        self._resolver(pins).require_resolvable(self.pins)
        for new, old in zip(pins.layers, self.pins.layers, strict=True):
            for processor in new.processors:
                for specs in _changed(new, old, "conda", processor):
                    conda_packages(specs, processor, self.store)
                if _changed(new, old, "wheels", processor):
                    linux_wheels(name.partition(":")[0], version, processor, self.store)

    def _resolver(self, pins: Pins) -> Resolver:
        torch = pins.versions.get("torch") or Locks(pins.root).inputs().torch.version
        return Resolver(pins, torch, generated_locks(pins.root), self.scratch)

    def _parts_that_stay(self, name: str) -> int:
        """No resolver knows which gcc an nvcc takes, which glibc the tag allows, or which wheels form a set."""
        wheels, conda = list_of(name, "wheels", self.pins), list_of(name, "conda", self.pins)
        if len(wheels) > 1 or name.startswith(("sysroot_", "python:")):
            return 2
        return 1 if wheels or conda else 0


def _changed(new: Pins, old: Pins, kind: Kind, processor: str) -> list[list[str]]:
    before = old.unpacked(kind, processor)
    return [specs for name, specs in new.unpacked(kind, processor).items() if specs != before[name]]
