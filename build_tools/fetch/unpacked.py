"""Locked packages, unpacked into the cache: conda-forge's programs without conda, and what NVIDIA's wheels hold."""

import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from build_tools.descriptions.libraries import SEARCH_PATH_FILE
from build_tools.descriptions.locks import LockedFile, Locks
from build_tools.fetch.archives import unpack_conda, unzip
from build_tools.fetch.store import Store
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import fingerprint, walk
from build_tools.support.machine import processor

_NCCL_LIBRARY, _NCCL_LICENCE = "libnccl.so.2", "license.txt"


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


def nvidia_prefix(store: Store, wheels: Sequence[LockedFile]) -> Path:
    """One folder with the bin/, include/ and lib/ that the wheels keep under nvidia/NAME/."""

    def fill(prefix: Path) -> None:
        log.info("Fetching NVIDIA's wheels")
        for wheel in wheels:
            if not unzip(store.fetch(wheel), prefix, lambda name: name.startswith("nvidia/")):
                raise UsageError(f"{wheel.filename} has no nvidia/NAME/include or lib. Pin one of NVIDIA's wheels.")
        folders = sorted(folder.relative_to(prefix) for folder in prefix.glob("nvidia/*/lib"))
        (prefix / SEARCH_PATH_FILE).write_text("".join(f"-rpath $ORIGIN/../../{folder}\n" for folder in folders))
        for file in list(walk(prefix / "nvidia")):
            if parts := file.relative_to(prefix).parts[2:]:
                os.renames(file, prefix.joinpath(*parts))
                os.utime(prefix.joinpath(*parts), (0, 0))  # CUDA's line information holds the dates of headers.
        shutil.rmtree(prefix / "nvidia", ignore_errors=True)

    return store.cache.entry("tools", f"{wheels[0].name}-{fingerprint([wheel.sha256 for wheel in wheels])}", fill)


def unpack_nccl(store: Store, wheel: LockedFile) -> tuple[Path, Path]:
    """Its library and its licence."""

    def fill(folder: Path) -> None:
        unzip(store.fetch(wheel), folder, lambda name: Path(name).name.lower() in (_NCCL_LIBRARY, _NCCL_LICENCE))

    folder = store.cache.entry("tools", f"nccl-{wheel.sha256[:24]}", fill)
    files = {path.name.lower(): path for path in folder.rglob("*")}
    if not {_NCCL_LIBRARY, _NCCL_LICENCE} <= files.keys():
        raise ToolError(f"{wheel.filename} does not hold both {_NCCL_LIBRARY} and its licence. Pin another release.")
    return files[_NCCL_LIBRARY], files[_NCCL_LICENCE]
