"""What to build: the command line first, then the variables, then the defaults."""

import logging
import os
import platform
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from build_tools.errors import UsageError
from build_tools.files import ROOT
from build_tools.machine import gpu_architectures
from build_tools.native.architectures import OLDEST, parse_architectures
from build_tools.native.toolchain import find_nvcc
from build_tools.pins.declared import read_pins

log = logging.getLogger(__name__)

TOOLCHAINS = ("pinned", "system")
NCCL_MODES = ("full", "pruned", "none")


@dataclass(frozen=True)
class BuildOptions:
    toolchain: str
    nccl: str
    architectures: tuple[str, ...]
    offline: bool = False
    release: bool = False

    def __post_init__(self) -> None:
        if sys.platform != "linux":
            raise UsageError(
                f"Pinion builds and runs on Linux only, and this is {sys.platform}. Use a Linux container."
            )
        if self.nccl != "none" and platform.machine() != "x86_64":
            raise UsageError("the pinned NCCL is for x86-64 only. Build with --nccl none, or ENGINE_NCCL=none.")
        if self.nccl == "pruned" and not self.architectures:
            raise UsageError(
                "NCCL is pruned to the wheel's GPU architectures, and it has none. Use --nccl none or full."
            )
        if self.release and self.toolchain != "pinned":
            raise UsageError(
                "a release must be reproducible, so it needs the pinned toolchain. Unset ENGINE_TOOLCHAIN."
            )

    def variables(self) -> dict[str, str]:
        """What makes a PEP 517 build choose the same content."""
        architectures = " ".join(self.architectures) or "none"
        return {"ENGINE_TOOLCHAIN": self.toolchain, "ENGINE_NCCL": self.nccl, "TORCH_CUDA_ARCH_LIST": architectures}

    @classmethod
    def resolve(
        cls,
        nccl: str | None = None,
        architectures: str | None = None,
        *,
        offline: bool = False,
        release: bool = False,
        root: Path = ROOT,
    ) -> "BuildOptions":
        """The options of the wheel that ships, which depend on nothing about this machine."""
        if architectures is None:
            architectures = os.environ.get("TORCH_CUDA_ARCH_LIST") or read_pins(root).cuda_architectures
        return cls(
            toolchain=_choice("ENGINE_TOOLCHAIN", TOOLCHAINS, "pinned"),
            nccl=nccl or _choice("ENGINE_NCCL", NCCL_MODES, "full"),
            architectures=parse_architectures(architectures),
            offline=offline or _choice("ENGINE_OFFLINE", ("0", "1"), "0") == "1",
            release=release,
        )

    @classmethod
    def for_pip(cls, root: Path = ROOT) -> "BuildOptions":
        """The options of a PEP 517 build: no more than this machine needs, unless the pinned toolchain is asked for."""
        if _choice("ENGINE_TOOLCHAIN", TOOLCHAINS, "system") == "pinned":
            return cls.resolve(root=root)
        architectures = os.environ.get("TORCH_CUDA_ARCH_LIST") or (local_architectures() if find_nvcc() else "none")
        shipped = cls.resolve(_choice("ENGINE_NCCL", NCCL_MODES, "none"), architectures, root=root)
        return cls("system", shipped.nccl, shipped.architectures, shipped.offline)


def local_architectures() -> str:
    """The architectures of the GPUs here that the kernels support, or "none"."""
    usable = []
    for architecture in gpu_architectures():
        if tuple(map(int, architecture.split("."))) >= OLDEST:
            usable.append(architecture)
        else:
            log.warning(
                "No kernels are built for this machine's GPU of architecture %s, which is too old.", architecture
            )
    return " ".join(usable) or "none"


def _choice(variable: str, choices: Sequence[str], default: str) -> str:
    value = os.environ.get(variable, "").strip().lower() or default
    if value not in choices:
        raise UsageError(f"{variable} is {os.environ[variable]!r}. Set it to {' or '.join(choices)}, or unset it.")
    return value
