"""The headers of torch's stable ABI.

Their content is what is locked, not a wheel, so every build of the pinned release can supply them.
They are read out of the wheel where it lies: a few megabytes in place of several hundred.
"""

import hashlib
import re
from pathlib import Path

from packaging.version import Version

from build_tools.descriptions.target import X86
from build_tools.fetch.archives import unzip
from build_tools.fetch.http import FetchError, NoRangesError, local_path
from build_tools.fetch.index import IndexFile, list_files
from build_tools.fetch.store import Store
from build_tools.support.console import log
from build_tools.support.errors import ToolError
from build_tools.support.files import sha256_file, walk

_INCLUDE = "torch/include"
_STABLE = (f"{_INCLUDE}/torch/csrc/stable/", f"{_INCLUDE}/torch/headeronly/")
# Only torch/ is followed: ATen/ and c10/ are named under conditions that never hold here, and differ between builds.
_INCLUDED = re.compile(rb'(?m)^[ \t]*#[ \t]*include[ \t]*[<"](torch/[\w./-]+)')
_WHEELS_TRIED = 3


def cache_key(sha256: str) -> str:
    return f"torch-headers-{sha256}"


def torch_headers(store: Store, version: str, sha256: str) -> Path:
    """The include folder whose content has this hash."""

    def fill(folder: Path) -> None:
        store.require_online([f"the headers of torch {version}"])
        failures = []
        for wheel in torch_wheels(store, version)[:_WHEELS_TRIED]:
            try:
                if (found := extract_headers(store, wheel, folder)) == sha256:
                    return
                failures.append(f"{wheel.filename}: its headers have sha256 {found}, expected {sha256}")
            except ToolError as error:
                failures.append(f"{wheel.filename}: {error}")
            for file in list(walk(folder)):
                file.unlink()
        raise FetchError(
            "\n  ".join([f"no wheel gave the pinned headers of torch {version}. Check your mirror.", *failures])
        )

    return store.cache.entry("downloads", cache_key(sha256), fill, lambda it: _digest(it) == sha256) / _INCLUDE


def torch_wheels(store: Store, version: str) -> list[IndexFile]:
    """The Linux wheels of a release, for any Python and accelerator, cheapest first."""
    wheels = [
        file
        for file in list_files("torch", store.client, strict=False)
        if file.is_linux_wheel(X86) and Version(file.version.public) == Version(version)
    ]
    if not wheels:
        raise FetchError(f"no configured index offers a Linux wheel of torch {version}. Check `pip config list`.")
    return sorted(wheels, key=lambda file: (local_path(file.url) is None, file.version.local != "cpu", file.filename))


def extract_headers(store: Store, wheel: IndexFile, folder: Path) -> str:
    """Put a wheel's stable headers in an empty folder, and return the hash of their names and contents."""
    log.info("Fetching the headers of torch %s", wheel.version)
    try:
        archive = store.client.open(wheel.url)
    except NoRangesError:
        archive = store.download(wheel).open("rb")
    with archive:
        unzip(archive, folder, lambda name: name.startswith(_STABLE), wheel.filename)
        # Which other headers these need changes from release to release.
        asked: set[str] = set()
        while missing := {name for name in _included(folder) - asked if not (folder / name).exists()}:
            unzip(archive, folder, missing.__contains__, wheel.filename)
            asked |= missing
    return _digest(folder)


def _included(folder: Path) -> set[str]:
    return {f"{_INCLUDE}/{name.decode()}" for file in _files(folder) for name in _INCLUDED.findall(file.read_bytes())}


def _files(folder: Path) -> list[Path]:
    return list(walk(folder / _INCLUDE)) if (folder / _INCLUDE).is_dir() else []


def _digest(folder: Path) -> str:
    listing = "".join(f"{sha256_file(file)}  {file.relative_to(folder)}\n" for file in _files(folder))
    return hashlib.sha256(listing.encode()).hexdigest()
