"""What the build wrote down about this installation."""

import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.version import Version

from engine.errors import InstallationError

LIBRARY_DIR = Path(__file__).parents[1] / "lib"
FORMAT_VERSION = 1
REINSTALL = "Reinstall pinion-engine (in a checkout: `pip install -e .`)."

Capability = tuple[int, int]

# Tegra chips (Orin, and Thor as CUDA 12 numbers it) share machine code with no other GPU.
_TEGRA = ((8, 7), (10, 1))


@dataclass(frozen=True)
class GpuCode:
    """The GPU code inside one library, by nvcc's names: "9.0", "10.0a" or "12.0f"."""

    architectures: tuple[str, ...]
    ptx: str | None = None

    def __post_init__(self) -> None:
        for name in (*self.architectures, *filter(None, [self.ptx])):
            _parse(name)

    def runs_on(self, gpu: Capability) -> bool:
        """Given a driver that can compile its PTX, which runs on every later GPU."""
        return self.has_machine_code(gpu) or (self.ptx is not None and _parse(self.ptx)[0] <= gpu)

    def has_machine_code(self, gpu: Capability) -> bool:
        """That runs on later GPUs of its major version, which are also its family, unless its name ends in "a"."""
        return any(
            code == gpu if suffix == "a" or code in _TEGRA or gpu in _TEGRA else code[0] == gpu[0] and code <= gpu
            for code, suffix in map(_parse, self.architectures)
        )

    def __str__(self) -> str:
        return " ".join([*self.architectures, *([f"and PTX for {self.ptx}"] if self.ptx else [])]) or "no GPU"


@dataclass(frozen=True)
class BundledNccl:
    path: Path
    sha256: str
    code: GpuCode


@dataclass(frozen=True)
class BuildRecord:
    raw: dict[str, Any]
    torch_minimum: str
    cuda_version: str | None
    kernels: GpuCode
    nccl: BundledNccl | None
    processor: str | None = None
    """As `platform.machine()` names it. Early records do not say."""


def read() -> BuildRecord:
    path = LIBRARY_DIR / "build_record.json"
    try:
        raw = json.loads(path.read_bytes())
        if raw["format_version"] > FORMAT_VERSION:
            raise InstallationError(f"{path} was written by a newer release. {REINSTALL}")
        cuda, nccl = raw["cuda"], raw["nccl"]
        return BuildRecord(
            raw=raw,
            torch_minimum=raw["torch_minimum"],
            cuda_version=str(Version(cuda["version"])) if cuda else None,
            kernels=GpuCode(tuple(cuda["architectures"]), cuda["ptx"]) if cuda else GpuCode(()),
            nccl=nccl
            and BundledNccl(LIBRARY_DIR / nccl["file"], nccl["sha256"], GpuCode(tuple(nccl["architectures"]))),
            processor=raw.get("processor"),
        )
    except FileNotFoundError:
        raise InstallationError(_why_missing(path)) from None
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise InstallationError(f"{path} is damaged ({error!r}). {REINSTALL}") from None


def _why_missing(record: Path) -> str:
    ours = record.parent.parent
    for package in (Path(entry, ours.name) for entry in sys.path):
        if os.path.exists(package / record.relative_to(ours)):  # noqa: PTH110 (pathlib's raises on a closed folder)
            return (
                f"The unbuilt checkout {ours} hides the installed package {package}. Run Python from another folder, "
                "with the checkout off PYTHONPATH, or build the checkout with `pip install -e .`."
            )
    return f"{record} is missing, so the kernels were never built. {REINSTALL}"


def _parse(architecture: str) -> tuple[Capability, str]:
    if not (match := re.fullmatch(r"(\d+)\.(\d)([af]?)", architecture)):
        raise ValueError(f"{architecture!r} is not a GPU architecture")
    return (int(match[1]), int(match[2])), match[3]
