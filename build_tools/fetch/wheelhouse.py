"""Gathering the wheels of a lock, so that it installs with no network."""

import shutil
from pathlib import Path

from packaging.requirements import Requirement
from packaging.tags import Tag, compatible_tags, cpython_tags
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from build_tools.descriptions.locks import LockedFile, LockedRequirement, Locks, parse_lock
from build_tools.descriptions.pins import pinned_version
from build_tools.fetch.http import FetchError
from build_tools.fetch.index import list_files
from build_tools.fetch.store import Store
from build_tools.support.files import fingerprint
from build_tools.support.machine import processor

# What a machine with glibc 2.28, the oldest that the wheel supports, can install.
_PLATFORMS = [
    *(f"manylinux_2_{minor}_{processor()}" for minor in range(28, 4, -1)),
    *(f"manylinux{name}_{processor()}" for name in ("2014", "2010", "1")),
]
_PATCHES = 40


def wheelhouse(store: Store, locks: Locks, lock: str, python: str) -> Path:
    """A folder in the cache with a lock's wheels for one Python ("3.11"), for pip's --find-links."""
    tags = supported_tags(python)
    wanted = [locked for locked in parse_lock(locks.text(lock)) if applies_to(locked.requirement, python)]
    found = [(locked, _cached(store, locked, tags)) for locked in wanted]
    store.require_online(f"{locked.requirement} (for Python {python})" for locked, wheel in found if not wheel)
    wheels = [wheel or _fetch(store, locked, tags) for locked, wheel in found]

    def fill(folder: Path) -> None:
        for wheel in wheels:
            shutil.copyfile(wheel, folder / wheel.name)

    return store.cache.entry("wheelhouses", f"{lock}-{python}-{fingerprint([w.parent.name for w in wheels])}", fill)


def supported_tags(python: str) -> list[Tag]:
    """Those that this Python ("3.11", or the free-threaded "3.14t") installs here, best first."""
    version = tuple(map(int, python.removesuffix("t").split(".")[:2]))
    interpreter = "cp{}{}".format(*version)
    abi = interpreter + "t" * python.endswith("t")
    return [*cpython_tags(version, [abi], _PLATFORMS), *compatible_tags(version, interpreter, _PLATFORMS)]


def applies_to(requirement: Requirement, python: str) -> bool:
    """To any patch release of this Python: a lock may tell them apart, and the one that will install is unknown."""
    releases = ({"python_version": python, "python_full_version": f"{python}.{patch}"} for patch in range(_PATCHES))
    return requirement.marker is None or any(map(requirement.marker.evaluate, releases))


def _cached(store: Store, locked: LockedRequirement, tags: list[Tag]) -> Path | None:
    files = filter(None, map(store.cached, sorted(locked.hashes)))
    wheels = (file for file in files if file.suffix == ".whl")
    return next((wheel for wheel in wheels if parse_wheel_filename(wheel.name)[3].intersection(tags)), None)


def _fetch(store: Store, locked: LockedRequirement, tags: list[Tag]) -> Path:
    name, version = locked.requirement.name, str(pinned_version(locked.requirement))
    offers = [
        file
        for file in list_files(name, store.client, strict=False)
        if file.version == Version(version) and file.tags.intersection(tags) and file.sha256 in (*locked.hashes, None)
    ]
    for offer in sorted(offers, key=lambda file: min(map(tags.index, file.tags.intersection(tags)))):
        # A plain folder publishes no hashes, so its file has to be read to learn whether it is a locked one.
        if (sha256 := store.sha256_of(offer)) in locked.hashes:
            return store.fetch(LockedFile(name, version, offer.filename, sha256))
    raise FetchError(f"no configured index has a locked wheel of {name}=={version} for {tags[0]}. Check your mirror.")
