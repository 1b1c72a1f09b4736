"""Opens the kernel libraries, which register their operators with torch as they load."""

import ctypes
import functools
import os
from pathlib import Path

import torch

from engine.errors import ConfigError, EngineError, InstallationError, option
from engine.installation import elf, machine
from engine.installation.build_record import LIBRARY_DIR, REINSTALL

ISA_VARIABLE = "ENGINE_CPU_ISA"


def load(device_type: str) -> None:
    """Make the operators available on "cpu" or "cuda". Later calls do nothing."""
    if device_type not in ("cpu", "cuda"):
        raise EngineError(f"There are no kernels for {device_type!r} devices. Use 'cpu' or 'cuda'.")
    _load_cpu()
    if device_type == "cuda":
        _load_cuda()


@functools.cache
def _load_cpu() -> None:
    _open(LIBRARY_DIR / "libpinion_cpu.so", REINSTALL)
    if forced := os.environ.get(ISA_VARIABLE):
        supported = torch.ops.pinion.supported_cpu_isas().split()
        if forced not in supported:
            raise ConfigError(
                f"{ISA_VARIABLE}={forced!r} names no path that this CPU can run. "
                f"Unset it, or choose one of: {', '.join(supported)}."
            )
        torch.ops.pinion.select_cpu_isa(forced)


@functools.cache
def _load_cuda() -> None:
    or_the_cpu = f"or use {option('device', 'cpu')}."
    if torch.version.cuda is None:
        raise InstallationError(
            f"torch {torch.__version__} was built without CUDA. Install a CUDA build of torch, {or_the_cpu}"
        )
    cure = f"Install a wheel from `nox -s build_wheel` that has CUDA kernels, {or_the_cpu}"
    _open(LIBRARY_DIR / "libpinion_cuda.so", cure)
    torch.ops.pinion.allow_dependent_launch(machine.launch_route(machine.find_driver()) == "dependent")


def _open(path: Path, cure: str) -> None:
    if not path.is_file():
        raise InstallationError(f"{path} is missing. {cure}")
    try:
        if problem := elf.damage(path):
            raise InstallationError(f"{path} is damaged: {problem}. {cure}")
        ctypes.CDLL(str(path))
    except OSError as error:
        raise InstallationError(f"{path} will not load with torch {torch.__version__} ({error}). {cure}") from error
