"""The compilers: pinned ones out of the cache, or this machine's own."""

import logging
import os
import platform
import re
import shlex
import shutil
import subprocess
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from build_tools.errors import ToolError, UsageError
from build_tools.fetch.archives import unzip
from build_tools.fetch.conda import conda_prefix
from build_tools.fetch.http import FetchError
from build_tools.fetch.store import Store
from build_tools.files import fingerprint
from build_tools.pins.locks import LockedFile, LockedInputs
from build_tools.process import run

log = logging.getLogger(__name__)

_USE_SYSTEM = "ENGINE_TOOLCHAIN=system builds with this machine's own compiler instead; that wheel is not reproducible."
_PINNED_CUDA_FLAGS = ("-Lcuda/lib",)


@dataclass(frozen=True)
class Toolchain:
    """A description that costs no download. Its relative paths exist once `provide` has linked them into a folder.

    No command names the cache or the checkout, so neither can reach the output or the compile cache's keys.
    """

    record: dict[str, str]  # for the build record
    cxx: tuple[str, ...]
    compile_flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    variables: Mapping[str, str] = field(repr=False)  # all that the compilers see
    ccache: str | None
    nvcc: str | None = None
    nvcc_version: str | None = None
    cuda_link_flags: tuple[str, ...] = _PINNED_CUDA_FLAGS
    conda: Mapping[str, list[LockedFile]] = field(default_factory=dict)
    nvcc_wheels: list[LockedFile] = field(default_factory=list)

    @property
    def identity(self) -> str:
        return fingerprint(self.record, self.cxx, self.compile_flags, self.link_flags, self.conda.get("gcc"))

    @property
    def cuda_identity(self) -> str:
        return fingerprint(self.nvcc, self.nvcc_version, self.nvcc_wheels)

    @property
    def downloads(self) -> list[LockedFile]:
        return [*(package for packages in self.conda.values() for package in packages), *self.nvcc_wheels]

    def provide(self, store: Store, folder: Path) -> None:
        for name, packages in self.conda.items():
            try:
                # conda's specs file adds an -rpath to gcc's own prefix. Without it gcc uses its built-in specs.
                (folder / name).symlink_to(conda_prefix(store, name, packages, omit=["lib/gcc/*/*/specs"]))
            except FetchError as error:
                raise ToolError(f"the pinned {name} could not be fetched: {error}\n{_USE_SYSTEM}") from None
        if self.nvcc_wheels:
            (folder / "cuda").symlink_to(_unpack_nvcc(store, self.nvcc_wheels))


def pinned_toolchain(inputs: LockedInputs, cuda: bool) -> Toolchain:
    if platform.machine() != "x86_64":
        raise UsageError(
            f"the pinned compiler runs on x86-64, and this machine is {platform.machine()}.\n{_USE_SYSTEM}"
        )
    versions = {package.name: package.version for package in inputs.conda("gcc")}
    wheels = inputs.wheels("nvcc") if cuda else []
    return Toolchain(
        record={
            "kind": "pinned",
            "compiler": f"gcc {versions['gxx_impl_linux-64']}",
            "linker": f"binutils {versions['ld_impl_linux-64']}",
            "glibc": versions["sysroot_linux-64"],
        },
        cxx=("gcc/bin/x86_64-conda-linux-gnu-g++",),
        # These keep gcc from resolving the links, so that __FILE__ stays relative even in its own headers.
        compile_flags=("-no-canonical-prefixes", "-fno-canonical-system-headers"),
        # This libstdc++ is newer than most machines'. libgcc stays shared, or exceptions could not reach torch.
        link_flags=("-no-canonical-prefixes", "-static-libstdc++"),
        # ccache insists on a home, even for a user who has none.
        variables={"PATH": os.defpath, "LC_ALL": "C", "HOME": "/nonexistent", **_moved_clock()},
        ccache="ccache/bin/ccache",
        nvcc="cuda/bin/nvcc" if cuda else None,
        nvcc_version=_nvcc_pin(wheels),
        conda={name: inputs.conda(name) for name in ("gcc", "ccache")},
        nvcc_wheels=wheels,
    )


def system_toolchain(inputs: LockedInputs, cuda: bool) -> Toolchain:
    cxx = _words("CXX") or ("c++",)
    cure = "Install a C++17 compiler and name it in CXX, or set ENGINE_TOOLCHAIN=pinned to have one fetched."
    if not shutil.which(cxx[0]):
        raise UsageError(f"there is no program {cxx[0]}. {cure}")
    compiler = run([*cxx, "--version"], cure=cure).partition("\n")[0]
    nvcc, wheels = find_nvcc() if cuda else None, []
    if nvcc:
        release = re.search(r"V(\d+\.\d+\.\d+)", run([nvcc, "--version"]))
        if not release:
            raise ToolError(f"{nvcc} does not print a version as nvcc does. Point CUDA_HOME at a CUDA toolkit.")
    elif cuda:
        log.info("This machine has no nvcc, so the pinned one is used with its compiler.")
        wheels = inputs.wheels("nvcc")
    return Toolchain(
        record={"kind": "system", "compiler": compiler},
        cxx=cxx,
        compile_flags=_words("CPPFLAGS") + _words("CXXFLAGS"),
        link_flags=_words("LDFLAGS"),
        variables=dict(os.environ),
        ccache=shutil.which("ccache"),
        nvcc=nvcc or ("cuda/bin/nvcc" if cuda else None),
        nvcc_version=release[1] if nvcc and release else _nvcc_pin(wheels),
        cuda_link_flags=_library_flags(nvcc) if nvcc else _PINNED_CUDA_FLAGS,
        nvcc_wheels=wheels,
    )


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = shutil.which("nvcc", path=f"{home}/bin" if home else f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin")
    if home and not nvcc:  # No error, since images with only CUDA's runtime set it too.
        log.warning("CUDA_HOME or CUDA_PATH is %s, which has no bin/nvcc. Correct it to use a toolkit of yours.", home)
    return nvcc


def _library_flags(nvcc: str) -> tuple[str, ...]:
    """Only nvcc knows its toolkit: the one on PATH may be a wrapper, and Debian and conda have layouts of their own."""
    plan = subprocess.run([nvcc, "--dryrun", "-x", "cu", "-c", os.devnull], capture_output=True, text=True).stderr
    settings = dict(re.findall(r"(?m)^#\$ (\w+)=(.*)", plan))
    # The nvcc of the Python wheels names a lib64 that they do not have.
    wheel_layout = [f"-L{settings['TOP']}/lib"] if "TOP" in settings else []
    return (*shlex.split(settings.get("LIBRARIES", "")), *wheel_layout)


def _moved_clock() -> dict[str, str]:
    """Under faketime, make __DATE__ follow this process's clock. Preloading faketime itself would deadlock nvcc."""
    return {"SOURCE_DATE_EPOCH": str(int(time.time()))} if "FAKETIME" in os.environ else {}


def _words(variable: str) -> tuple[str, ...]:
    try:
        return tuple(shlex.split(os.environ.get(variable, "")))
    except ValueError as error:
        raise UsageError(f"{variable} cannot be split into words ({error}). Correct its quotes.") from None


def _nvcc_pin(wheels: list[LockedFile]) -> str | None:
    return next((wheel.version for wheel in wheels if wheel.name == "nvidia-cuda-nvcc"), None)


def _unpack_nvcc(store: Store, wheels: list[LockedFile]) -> Path:
    def fill(folder: Path) -> None:
        for wheel in wheels:
            unzip(store.fetch(wheel), folder, lambda name: name.startswith("nvidia/"))

    folder = store.cache.entry("tools", f"nvcc-{fingerprint([wheel.sha256 for wheel in wheels])}", fill)
    return next(folder.glob("nvidia/*/bin/nvcc")).parent.parent
