"""What one binary needs and an environment lacks: libraries, their versions, symbols, a CUDA and a driver."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from build_tools.audit.installed import Torch
from build_tools.audit.linking import TORCH_LIBRARY
from build_tools.audit.loader import Binary, Process
from build_tools.audit.report import several
from build_tools.audit.scan import UNSTABLE_TORCH, Library
from build_tools.descriptions.host import Host
from build_tools.descriptions.target import Architecture

_STABLE_TORCH = re.compile(r"(aoti_)?torch_")
_TORCH_CUDA = {"libc10_cuda.so", "libtorch_cuda.so"}


@dataclass(frozen=True)
class Problem:
    check: str
    text: str
    fatal: bool = True
    group: str = ""


@dataclass(frozen=True)
class Situation:
    host: Host
    torch: Torch | None  # if the wheel uses it
    shipped: Sequence[Binary]


def problems(library: Library, binary: Binary, process: Process, situation: Situation) -> Iterator[Problem]:
    """`process` has loaded the binary."""
    yield from _libraries(binary, process, situation)
    yield from _symbols(binary, process, situation)
    if library.cuda_major:
        yield from _cuda(library, library.cuda_major, situation)


def gpu_runs(library: Library, gpu: Architecture) -> bool:
    def parsed(names: list[str]) -> Iterator[Architecture]:
        for name in names:
            major, _, minor = name.partition(".")
            yield Architecture(int(major), int(minor[0]), minor[1:])

    # The driver compiles plain PTX for any later GPU.
    compiles = any(each.runs_on(gpu) if each.suffix else each <= gpu for each in parsed(library.ptx))
    return compiles or any(each.runs_on(gpu) for each in parsed(library.machine_code))


def _libraries(binary: Binary, process: Process, situation: Situation) -> Iterator[Problem]:
    for name in process.missing:
        if TORCH_LIBRARY.fullmatch(name):
            cure = f"{situation.torch} does not have it" if situation.torch else "torch is not installed"
        elif name.startswith(("libcuda.", "libnvidia-")):
            cure = "no GPU driver is installed"
        else:
            cure = "neither the environment nor the system has it"
        yield Problem("libraries", f"{name} is needed, and {cure}.")
    for name, found in process.stranded.items():
        if found not in situation.shipped:  # The check of the wheel by itself reports those.
            text = f"{name} is in {found.path.parent}, where no search path leads. Something must load it first."
            yield Problem("libraries", text, fatal=False, group="an installed library must be loaded first")
    absent: dict[str, list[str]] = {}
    for name, version in binary.needed_versions:
        if (offered := process.loaded.get(name)) and offered.versions and version not in offered.versions:
            absent.setdefault(name, []).append(version)
    for name, versions in absent.items():
        yield Problem("libraries", f"{process.loaded[name].path} is too old: it lacks {several(sorted(versions))}.")


def _symbols(binary: Binary, process: Process, situation: Situation) -> Iterator[Problem]:
    absent = binary.undefined
    for each in (*process.loaded.values(), *situation.shipped):
        absent = absent - each.defined
    torchs = {name for name in absent if UNSTABLE_TORCH.match(name) or _STABLE_TORCH.match(name)}
    if torchs and situation.torch:
        lacks = f"{situation.torch} lacks {len(torchs)} of the symbols needed: {several(sorted(torchs))}."
        yield Problem("symbols", f"{lacks} Get or build the wheel for this torch.")
    # A library that is missing may well have had them.
    elif absent and not process.missing:
        # Python and torch.ops load a library at once. What another program loads may take symbols from that program.
        is_module = any(name.startswith("PyInit_") for name in binary.defined)
        is_module |= any(map(TORCH_LIBRARY.fullmatch, binary.needed))
        text = f"nothing that it loads defines {several(sorted(absent))}."
        yield Problem("symbols", text, fatal=is_module or bool(torchs), group="symbols are needed that nothing defines")


def _cuda(library: Library, major: int, situation: Situation) -> Iterator[Problem]:
    torch, driver = situation.torch, situation.host.driver_cuda
    if torch and torch.cuda_major != major:
        theirs = f"is for CUDA {torch.cuda_major}" if torch.cuda_major else "has no CUDA"
        # Through the stable ABI, two CUDA runtimes work side by side.
        shares_cuda = bool(_TORCH_CUDA.intersection(library.needed))
        fatal = shares_cuda and (not torch.cuda_major or bool(library.unstable_torch_symbols))
        group = f"a binary is built for another CUDA, and {torch} {theirs}"
        yield Problem("cuda", f"built for CUDA {major}, and {torch} {theirs}.", fatal, group)
    if driver and driver < major:
        yield Problem("driver", f"built for CUDA {major}, and the GPU driver runs up to CUDA {driver}. Update it.")
