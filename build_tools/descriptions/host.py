"""A Python environment and the machine under it, as far as they decide whether a wheel loads there."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from build_tools.descriptions.target import Architecture


@dataclass(frozen=True)
class Host:
    python: Path
    tags: Sequence[str]  # that it installs, the best first
    markers: Mapping[str, str]
    site_packages: Path  # where the wheel would go
    import_path: Sequence[str]
    library_path: Sequence[Path]  # LD_LIBRARY_PATH
    system_libraries: Mapping[str, Sequence[Path]]  # the loader's cache, by name
    driver_cuda: int | None  # the newest CUDA major version that the GPU driver runs
    gpus: Sequence[Architecture]
    default_folders: Sequence[str] = ("/lib64", "/usr/lib64", "/lib", "/usr/lib")  # where the loader looks last
