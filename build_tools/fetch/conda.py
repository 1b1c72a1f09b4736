"""Programs from conda-forge, without conda."""

import logging
from collections.abc import Sequence
from pathlib import Path

from build_tools.descriptions.locks import LockedFile, Locks
from build_tools.fetch.archives import unpack_conda
from build_tools.fetch.store import Store
from build_tools.support.files import fingerprint
from build_tools.support.machine import processor

log = logging.getLogger(__name__)


def conda_prefix(store: Store, name: str, packages: Sequence[LockedFile], omit: Sequence[str] = ()) -> Path:
    """A folder with these packages unpacked in it, less the `omit` globs. It works wherever the cache is mounted."""

    def fill(prefix: Path) -> None:
        log.info("Fetching %s", name)
        for package in packages:
            unpack_conda(store.fetch(package), prefix)
        for path in [path for pattern in omit for path in prefix.glob(pattern)]:
            path.unlink()

    key = fingerprint([package.sha256 for package in packages], omit)
    return store.cache.entry("tools", f"{name}-{key}", fill)


def conda_tool(store: Store, locks: Locks, name: str, program: str = "") -> Path:
    """A program of the packages that [tool.pinion.conda] pins as `name`; by default the one of that name."""
    prefix = conda_prefix(store, name, locks.inputs().on(processor()).conda(name))
    program = program or name
    return next(path for path in (prefix / "bin" / program, *sorted(prefix.rglob(program))) if path.is_file())
