"""What this machine offers, and whether the installed wheel fits it."""

import ctypes
import os
import platform
from dataclasses import dataclass
from importlib import metadata

from packaging.version import Version

from engine.errors import ConfigError
from engine.installation.build_record import BuildRecord, Capability

LAUNCH_VARIABLE = "ENGINE_CUDA_LAUNCH"

# A driver goes by the newest CUDA that it runs. docs/hardware.md says what needs which.
_OLDEST_DRIVER = (12, 0)
_DEPENDENT_LAUNCH_IN_GRAPHS = (12, 3)
_USE_CPU = 'or use the device "cpu"'
# Of CUdevice_attribute: the compute capability, the memory clock in kHz, and the memory bus in bits.
_ATTRIBUTES = (75, 76, 36, 37)
_NO_GPU = (34, 100)  # CUDA_ERROR_STUB_LIBRARY and CUDA_ERROR_NO_DEVICE


@dataclass(frozen=True)
class Gpu:
    name: str
    capability: Capability
    bandwidth: int = 0
    """The memory's rated peak, in bytes a second."""

    @property
    def architecture(self) -> str:
        return f"{self.capability[0]}.{self.capability[1]}"


@dataclass(frozen=True)
class NvidiaDriver:
    cuda: tuple[int, int]
    """The newest CUDA that it runs."""
    gpus: tuple[Gpu, ...]
    failure: str | None = None
    """Why it does not start, unless that is only for want of a GPU."""

    @property
    def has_hardware(self) -> bool:
        return bool(self.gpus or self.failure)

    @property
    def release(self) -> str:
        return f"{self.cuda[0]}.{self.cuda[1]}"

    def refuses(self, toolkit: str | None) -> bool:
        """Within a major version, newer toolkits run on older drivers."""
        return toolkit is not None and Version(toolkit).major > self.cuda[0]


def find_driver() -> NvidiaDriver | None:
    """Ask the NVIDIA driver itself, which answers also where torch cannot use it."""
    try:
        cuda = ctypes.CDLL("libcuda.so.1")
    except OSError:
        return None

    def ask(function: str, *arguments: int) -> int:
        value = ctypes.c_int()
        getattr(cuda, function)(ctypes.byref(value), *arguments)
        return value.value

    status, failure = cuda.cuInit(0), None
    if status and status not in _NO_GPU:
        cuda.cuGetErrorName(status, ctypes.byref(words := ctypes.c_char_p()))
        failure = words.value.decode() if words.value else f"error {status}"
    gpus = []
    for index in range(ask("cuDeviceGetCount") if status == 0 else 0):
        device, name = ask("cuDeviceGet", index), ctypes.create_string_buffer(256)
        cuda.cuDeviceGetName(name, len(name), device)
        major, minor, clock, bus = (ask("cuDeviceGetAttribute", attribute, device) for attribute in _ATTRIBUTES)
        gpus.append(Gpu(name.value.decode(), (major, minor), 2 * 1000 * clock * bus // 8))
    version = ask("cuDriverGetVersion")
    return NvidiaDriver((version // 1000, version % 1000 // 10), tuple(gpus), failure)


def wheel_problem(record: BuildRecord) -> str | None:
    """Why it cannot load at all. torch is judged by its metadata, since one that is too old may not even import."""
    if record.processor not in (None, here := platform.machine()):
        return f"This wheel was built for {record.processor}, and this machine is {here}. Install the wheel for {here}."
    cure = f"Run `pip install 'torch>={record.torch_minimum}'`."
    try:
        version = metadata.version("torch")
    except metadata.PackageNotFoundError:
        return f"torch is not installed. {cure}"
    if Version(version).release < Version(record.torch_minimum).release:
        return f"torch {version} is too old: the kernels need the stable ABI of {record.torch_minimum}. {cure}"
    return None


def missing_gpu(driver: NvidiaDriver | None, torch_cuda: str | None) -> str | None:
    """Why a CUDA build of torch has no GPU to use. Whoever installed one probably expects it to have."""
    if torch_cuda is None or (driver and driver.has_hardware):
        return None
    if driver:
        return "NO GPU FOUND: the NVIDIA driver shows none. Check CUDA_VISIBLE_DEVICES and NVIDIA_VISIBLE_DEVICES."
    return (
        "NO GPU FOUND: torch is built for CUDA, but the NVIDIA driver's libcuda.so.1 does not load. A container needs "
        "`--gpus all`, or on Kubernetes a limit of nvidia.com/gpu, and the driver's folder on LD_LIBRARY_PATH."
    )


def launch_route(driver: NvidiaDriver | None) -> str:
    """Whether a kernel may start while the one before it runs ("dependent"), or not ("plain").

    Older drivers have dependent launch outside graphs, but the steps that it shortens are all inside them.
    """
    routes = ["dependent", "plain"] if driver and driver.cuda >= _DEPENDENT_LAUNCH_IN_GRAPHS else ["plain"]
    route = os.environ.get(LAUNCH_VARIABLE) or routes[0]
    if route not in routes:
        raise ConfigError(
            f"{LAUNCH_VARIABLE}={route!r} names no route that this driver has. "
            f"Unset it, or choose one of: {', '.join(routes)}."
        )
    return route


def has_code(record: BuildRecord, driver: NvidiaDriver, gpu: Gpu) -> bool:
    """A driver older than the toolkit loads its machine code, but cannot compile its PTX."""
    if record.cuda_version and Version(record.cuda_version).release[:2] > driver.cuda:
        return record.kernels.has_machine_code(gpu.capability)
    return record.kernels.runs_on(gpu.capability)


def cuda_problems(record: BuildRecord, driver: NvidiaDriver | None, torch_cuda: str | None) -> list[str]:
    """Why the engine cannot run on this machine's GPUs."""
    if driver and driver.failure:
        return [f"The NVIDIA driver does not start ({driver.failure}). See what nvidia-smi says, {_USE_CPU}."]
    if driver is None or not driver.gpus:
        return [f"No NVIDIA GPU is visible. Check the driver and CUDA_VISIBLE_DEVICES, {_USE_CPU}."]
    problems = []
    if torch_cuda is None:
        problems.append(f"torch was built without CUDA. Install a CUDA build of torch, {_USE_CPU}.")
    if driver.cuda < _OLDEST_DRIVER:
        return [*problems, f"The driver runs at most CUDA {driver.release}. Upgrade it to 525 or later, {_USE_CPU}."]
    for user, version, other in (("torch", torch_cuda, "torch"), ("this wheel", record.cuda_version, "wheel")):
        if driver.refuses(version):
            problems.append(
                f"CUDA mismatch: {user} was built for CUDA {version}, and the driver runs at most "
                f"{driver.release}. Upgrade the driver, or install a {other} built for CUDA {driver.cuda[0]}."
            )
    for gpu in dict.fromkeys(driver.gpus):
        if gpu.capability < (8, 0):
            problems.append(
                f"The {gpu.name} has architecture {gpu.architecture}. "
                f"Choose GPUs of 8.0 or later with CUDA_VISIBLE_DEVICES, {_USE_CPU}."
            )
        elif not record.kernels.runs_on(gpu.capability):
            problems.append(
                f"This wheel holds no code for the {gpu.name} ({gpu.architecture}); it was built for {record.kernels}. "
                f"Build one with `nox -s build_wheel -- --cuda-archs {gpu.architecture}`, {_USE_CPU}."
            )
        elif not has_code(record, driver, gpu) and not driver.refuses(record.cuda_version):
            problems.append(
                f"This wheel holds only PTX for the {gpu.name} ({gpu.architecture}), and a driver for CUDA "
                f"{driver.release} cannot compile that of CUDA {record.cuda_version}. Upgrade the driver, or build a "
                f"wheel with `nox -s build_wheel -- --cuda-archs {gpu.architecture}`."
            )
    return problems
