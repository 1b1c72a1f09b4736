"""Which NCCL to load: the user's, else the bundled one, else torch's."""

import functools
import hashlib
import logging
import os
import re
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from engine.distributed.nccl import Library
from engine.errors import InstallationError
from engine.installation import build_record, elf
from engine.installation.build_record import Capability

PATH_VARIABLES = ("ENGINE_NCCL_SO_PATH", "VLLM_NCCL_SO_PATH")
# These releases keep gigabytes of GPU memory for collectives inside CUDA graphs, unless NCCL_CUMEM_ENABLE is 0.
_LEAKS_FROM, _LEAKS_UNTIL = (2, 19, 0), (2, 22, 3)
# Earlier releases can crash while machines with NVLink SHARP connect, unless NCCL_NVLS_ENABLE is 0.
_NVLS_CRASHES_UNTIL = (2, 18, 5)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Candidate:
    source: str
    path: Path | None
    eligible: bool
    reason: str
    cure: str = ""
    sha256: str | None = None

    def open(self) -> Library:
        """Load it, once it is known to be whole."""
        if self.path is None:
            raise InstallationError(f"{self.reason}.")
        try:
            if damage := elf.damage(self.path):
                raise InstallationError(f"{self.path} is damaged: {damage}.")
            if self.sha256 is not None and (actual := _sha256(self.path)) != self.sha256:
                raise InstallationError(
                    f"{self.path} is damaged (sha256 {actual[:12]}..., expected {self.sha256[:12]}...)."
                )
            return Library(self.path)
        except OSError as error:
            raise InstallationError(f"{self.path} cannot be read: {error.strerror}. {self.cure}") from None
        except InstallationError as error:
            raise InstallationError(f"{error} {self.cure}") from None


def candidates(gpu: Capability | None) -> list[Candidate]:
    """Every place an NCCL can come from, best first."""
    return [_from_variable(), _bundled(gpu), _from_torch()]


def load(gpu: Capability | None, *, announce: bool = True, several_machines: bool = False) -> Library:
    """Load the first eligible candidate. A damaged one is an error, never a reason to take the next."""
    reasons = []
    for candidate in candidates(gpu):
        reasons.append(candidate.reason)
        if candidate.eligible:
            break
    else:
        raise InstallationError(f"No NCCL found: {'; '.join(reasons)}. Set {PATH_VARIABLES[0]} to a libnccl.so.2.")
    library = candidate.open()
    note = ""
    if _LEAKS_FROM <= library.version < _LEAKS_UNTIL and "NCCL_CUMEM_ENABLE" not in os.environ:
        os.environ["NCCL_CUMEM_ENABLE"] = "0"
        note = " Set NCCL_CUMEM_ENABLE=0, because this release otherwise wastes GPU memory in CUDA graphs."
    if several_machines and library.version < _NVLS_CRASHES_UNTIL and "NCCL_NVLS_ENABLE" not in os.environ:
        os.environ["NCCL_NVLS_ENABLE"] = "0"
        note += " Set NCCL_NVLS_ENABLE=0, because this release can otherwise crash while machines connect."
    if announce:
        logger.info("Using NCCL %s from %s: %s.%s", library.release, library.path, "; ".join(reasons), note)
    return library


def _from_variable() -> Candidate:
    for name in PATH_VARIABLES:
        if value := os.environ.get(name):
            cure = f"Point {name} at a whole libnccl.so.2, or unset it."
            path = Path(os.path.expanduser(value))  # noqa: PTH111 (pathlib raises on an unknown `~user`)
            return Candidate("variable", path.absolute(), True, f"{name} is set", cure)
    return Candidate("variable", None, False, f"{PATH_VARIABLES[0]} is not set")


def _bundled(gpu: Capability | None) -> Candidate:
    nccl = build_record.read().nccl
    if nccl is None:
        return Candidate("bundled", None, False, "this build bundles no NCCL")
    eligible = gpu is None or nccl.code.runs_on(gpu)
    reason = f"the bundled library holds code for {nccl.code}"
    if gpu is not None:
        reason += f", {'which covers' if eligible else 'not for'} this GPU ({gpu[0]}.{gpu[1]})"
    return Candidate("bundled", nccl.path, eligible, reason, build_record.REINSTALL, nccl.sha256)


def _from_torch() -> Candidate:
    if path := _mapped_by_torch():
        return Candidate("torch", path, True, "torch ships one", "Reinstall torch.")
    return Candidate("torch", None, False, f"torch {torch.__version__} has no NCCL library")


@functools.cache
def _mapped_by_torch() -> Path | None:
    """torch links its NCCL, so until we load another it is the one mapped, wherever its package manager put it."""
    mapped = (Path(mapping.path) for mapping in psutil.Process().memory_maps())
    return next((path for path in mapped if re.fullmatch(r"lib[nr]ccl\.so[.\d]*", path.name)), None)


def _sha256(path: Path) -> str:
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()
