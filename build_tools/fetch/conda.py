"""Programs from conda-forge, without conda."""

from collections.abc import Sequence
from pathlib import Path

from build_tools.fetch.archives import unpack_conda
from build_tools.fetch.store import Store
from build_tools.files import ROOT, fingerprint
from build_tools.pins.locks import LockedFile, read_inputs


def conda_prefix(store: Store, name: str, packages: Sequence[LockedFile], omit: Sequence[str] = ()) -> Path:
    """A folder with these packages unpacked in it, less the `omit` globs. It works wherever the cache is mounted."""

    def fill(prefix: Path) -> None:
        for package in packages:
            unpack_conda(store.fetch(package), prefix)
        for path in [path for pattern in omit for path in prefix.glob(pattern)]:
            path.unlink()

    key = fingerprint([package.sha256 for package in packages], omit)
    return store.cache.entry("tools", f"{name}-{key}", fill)


def conda_tool(name: str, store: Store | None = None, root: Path = ROOT) -> Path:
    """The executable of a program that [tool.pinion.conda] pins."""
    prefix = conda_prefix(store or Store(), name, read_inputs(root).conda(name))
    return next(path for path in (prefix / "bin" / name, *sorted(prefix.rglob(name))) if path.is_file())
