"""This machine's own compilers, which read its variables and its files."""

import json
import os
import re
import shlex
import shutil
import subprocess
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from build_tools.descriptions.locks import LockedInputs
from build_tools.descriptions.target import Architecture
from build_tools.native.toolchain import Nvcc, Toolchain, with_pinned_nvcc
from build_tools.support import machine
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import fingerprint, stamp, walk
from build_tools.support.process import run

_OLDEST_NVCC = (12, 2)
# What gcc, clang, nvcc, binutils and their usual wrappers read. PATH counts through the programs that it leads to.
_READ_BY_COMPILERS = re.compile(
    r"(?!PATH$|PYTHON|MANPATH$)\w*(PATH|FLAGS)|(GCC|NVCC|CUDA(?!_VISIBLE)|CCC|CICC|PTXAS|CLANG|NIX|LD)_\w+"
    r"|SOURCE_DATE_EPOCH|SDKROOT|CONDA_BUILD_SYSROOT|INCLUDES|LIBRARIES|GNUTARGET|LDEMULATION"
)
_OUTSIDE_FILES = "outside.json"


def system_toolchain(locked: LockedInputs, cuda: str | None, architectures: tuple[Architecture, ...]) -> Toolchain:
    cxx = _words("CXX") or ["c++"]
    cure = "Install a C++17 compiler and name it in CXX, or set ENGINE_TOOLCHAIN=pinned to have one fetched."
    if missing := [name for name in (cxx[0], "objcopy") if not shutil.which(name)]:
        raise UsageError(f"there is no program {missing[0]}. {cure}")
    cxx[0] = os.path.abspath(str(shutil.which(cxx[0])))  # noqa: PTH100
    version = run([*cxx, "--version"], cure=cure)
    helpers = [run([*cxx, f"-print-prog-name={name}"]).strip() for name in ("cc1plus", "as", "ld")]
    variables = {name: value for name, value in os.environ.items() if _READ_BY_COMPILERS.fullmatch(name)}
    # A file that is added to one of these may hide the one that was used.
    named = (path for value in variables.values() for path in (*value.split(":"), *re.findall(r"/[^\s:,]+", value)))
    folders = {path: stamp(path) for path in named if path.startswith("/") and os.path.isdir(path)}  # noqa: PTH112
    toolchain = Toolchain(
        record={"kind": "system", "compiler": version.partition("\n")[0]},
        processor=machine.processor(),
        # CXX may be several words, such as `ccache g++`, and ccache and nvcc each take one.
        cxx="bin/c++",
        scripts={"bin/c++": cxx},
        objcopy="objcopy",
        compile_flags=(*_words("CPPFLAGS"), *_words("CXXFLAGS")),
        link_flags=tuple(_words("LDFLAGS")),
        variables=dict(os.environ),
        ccache=shutil.which("ccache"),
        identity=fingerprint(cxx, version, variables, folders, _stamps([*cxx, *helpers, "objcopy"])),
    )
    if not architectures:
        return toolchain
    if program := find_nvcc():
        return replace(toolchain, nvcc=_describe_nvcc(program, cuda), architectures=architectures)
    log.info("This machine has no nvcc, so the pinned one is used with its compiler.")
    return with_pinned_nvcc(toolchain, locked, toolchain.processor, cuda, architectures)


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME") or os.environ.get("CUDA_PATH")
    nvcc = shutil.which("nvcc", path=f"{home}/bin" if home else f"{os.environ.get('PATH', '')}:/usr/local/cuda/bin")
    if home and not nvcc:  # No error, since images with only CUDA's runtime set it too.
        log.warning("CUDA_HOME or CUDA_PATH is %s, which has no bin/nvcc. Correct it to use a toolkit of yours.", home)
    return nvcc and os.path.abspath(nvcc)  # noqa: PTH100


def note_outside_files(folder: Path, entry: Path) -> None:
    """Keep, with the libraries in `entry`, the state of the machine's headers and libraries that went into them."""
    lists = (file.read_text(errors="replace") for file in walk(folder / "objects") if file.suffix in (".d", ".map"))
    names = {name.replace("\\ ", " ") for text in lists for name in re.findall(r"(?<!\S)/(?:\\ |[^\s(])+", text)}
    outside = [name for name in sorted(names) if not name.startswith((str(folder), "/proc/"))]
    (entry / _OUTSIDE_FILES).write_text(json.dumps({name: stamp(name) for name in outside}))


def is_current(entry: Path) -> bool:
    return all(stamp(name) == noted for name, noted in json.loads((entry / _OUTSIDE_FILES).read_bytes()).items())


def _describe_nvcc(program: str, cuda: str | None) -> Nvcc:
    if not (release := re.search(r"V((\d+)\.(\d+)\.\d+)", run([program, "--version"]))):
        raise ToolError(f"{program} does not print a version as nvcc does. Point CUDA_HOME at a CUDA toolkit.")
    if (int(release[2]), int(release[3])) < _OLDEST_NVCC or cuda not in (None, release[2]):
        wanted = f"CUDA {cuda} was asked for" if cuda not in (None, release[2]) else "the kernels need 12.2 or later"
        raise UsageError(f"{program} is {release[1]}, and {wanted}. Point CUDA_HOME at such a toolkit.")
    # Only nvcc knows its toolkit: the one on PATH may be a wrapper, and Debian and conda have layouts of their own.
    plan = subprocess.run([program, "--dryrun", "-x", "cu", "-c", os.devnull], capture_output=True, text=True).stderr
    settings = dict(re.findall(r"(?m)^#\$ (\w+)=(.*)", plan))
    # The nvcc of the Python wheels names a lib64 that they do not have.
    wheel_layout = [f"-L{settings['TOP']}/lib"] if "TOP" in settings else []
    runtime = (*shlex.split(settings.get("LIBRARIES", "")), *wheel_layout)
    identity = fingerprint(release[1], _stamps([program, f"{settings.get('_HERE_')}/ptxas"]))
    return Nvcc(program, release[1], runtime, home=settings.get("TOP", ""), identity=identity)


def _stamps(programs: Iterable[str]) -> dict[str, str]:
    return {path: stamp(path) for path in map(shutil.which, programs) if path}


def _words(variable: str) -> list[str]:
    try:
        return shlex.split(os.environ.get(variable, ""))
    except ValueError as error:
        raise UsageError(f"{variable} cannot be split into words ({error}). Correct its quotes.") from None
