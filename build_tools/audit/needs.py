"""What one binary needs and an environment lacks: libraries, their versions, symbols, a CUDA and a driver."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from build_tools.audit.binary import TORCH_LIBRARY, UNSTABLE_TORCH, Binary
from build_tools.audit.installed import Torch
from build_tools.audit.loader import Loader, Process
from build_tools.audit.report import several

_STABLE_TORCH = re.compile(r"(aoti_)?torch_")
_TORCH_CUDA = {"libc10_cuda.so", "libtorch_cuda.so"}


@dataclass(frozen=True)
class Problem:
    check: str
    text: str
    fatal: bool = True
    group: str = ""


def problems(binary: Binary, process: Process, loader: Loader, torch: Torch | None) -> Iterator[Problem]:
    """`process` has loaded the binary."""
    yield from _libraries(binary, process, loader.shipped, torch)
    yield from _symbols(binary, process, loader.shipped, torch)
    if binary.cuda_major:
        yield from _cuda(binary, binary.cuda_major, torch, loader.host.driver_cuda)


def _libraries(binary: Binary, process: Process, shipped: Sequence[Binary], torch: Torch | None) -> Iterator[Problem]:
    for name in process.missing:
        if TORCH_LIBRARY.fullmatch(name):
            cure = f"{torch} does not have it" if torch else "torch is not installed"
        elif name.startswith(("libcuda.", "libnvidia-")):
            cure = "no GPU driver is installed"
        else:
            cure = "neither the environment nor the system has it"
        yield Problem("libraries", f"{name} is needed, and {cure}.")
    for name, found in process.stranded.items():
        if found not in shipped:  # The check of the wheel by itself reports those.
            text = f"{name} is in {found.path.parent}, where no search path leads. Something must load it first."
            yield Problem("libraries", text, fatal=False, group="an installed library must be loaded first")
    absent: dict[str, list[str]] = {}
    for name, version in binary.needed_versions:
        if (offered := process.loaded.get(name)) and offered.versions and version not in offered.versions:
            absent.setdefault(name, []).append(version)
    for name, versions in absent.items():
        yield Problem("libraries", f"{process.loaded[name].path} is too old: it lacks {several(sorted(versions))}.")


def _symbols(binary: Binary, process: Process, shipped: Sequence[Binary], torch: Torch | None) -> Iterator[Problem]:
    absent = binary.undefined
    for each in (*process.loaded.values(), *shipped):
        absent = absent - each.defined
    torchs = {name for name in absent if UNSTABLE_TORCH.match(name) or _STABLE_TORCH.match(name)}
    if torchs and torch:
        lacks = f"{torch} lacks {len(torchs)} of the symbols needed: {several(sorted(torchs))}."
        yield Problem("symbols", f"{lacks} Get or build the wheel for this torch.")
    # A library that is missing may well have had them.
    elif absent and not process.missing:
        # Python and torch.ops load a library at once. What another program loads may take symbols from that program.
        is_module = any(name.startswith("PyInit_") for name in binary.defined)
        is_module |= any(map(TORCH_LIBRARY.fullmatch, binary.needed))
        text = f"nothing that it loads defines {several(sorted(absent))}."
        yield Problem("symbols", text, fatal=is_module or bool(torchs), group="symbols are needed that nothing defines")


def _cuda(binary: Binary, major: int, torch: Torch | None, driver: int | None) -> Iterator[Problem]:
    if torch and torch.cuda_major != major:
        theirs = f"is for CUDA {torch.cuda_major}" if torch.cuda_major else "has no CUDA"
        # Through the stable ABI, two CUDA runtimes work side by side.
        shares_cuda = bool(_TORCH_CUDA.intersection(binary.needed))
        fatal = shares_cuda and (not torch.cuda_major or any(map(UNSTABLE_TORCH.match, binary.undefined)))
        group = f"a binary is built for another CUDA, and {torch} {theirs}"
        yield Problem("cuda", f"built for CUDA {major}, and {torch} {theirs}.", fatal, group)
    if driver and driver < major:
        yield Problem("driver", f"built for CUDA {major}, and the GPU driver runs up to CUDA {driver}. Update it.")
