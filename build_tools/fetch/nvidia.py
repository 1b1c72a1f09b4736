"""NVIDIA's compilers, headers and libraries, out of its wheels."""

import logging
import os
import shutil
from collections.abc import Sequence
from pathlib import Path

from build_tools.descriptions.locks import LockedFile
from build_tools.fetch.archives import unzip
from build_tools.fetch.store import Store
from build_tools.support.errors import UsageError
from build_tools.support.files import fingerprint, walk

log = logging.getLogger(__name__)

# Arguments for the linker, with which a library in PACKAGE/lib finds these wheels' libraries once all are installed.
SEARCH_PATH_FILE = "search-path"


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
