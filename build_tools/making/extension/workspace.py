"""Laying out the folder that a project builds in: Python, torch, the compilers behind their shims, and CUDA_HOME."""

import logging
import os
import re
import shlex
import shutil
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from build_tools.audit.report import some
from build_tools.descriptions.extension import Extension
from build_tools.descriptions.locks import LockedFile, Locks
from build_tools.descriptions.target import Architecture
from build_tools.fetch.conda import conda_prefix
from build_tools.fetch.environments import run_uv
from build_tools.fetch.store import Store
from build_tools.making.extension import pretend, shim
from build_tools.making.extension.old_runtime import LINK_FLAGS, old_runtime
from build_tools.making.extension.source import EPOCH
from build_tools.native.libraries import check_architectures
from build_tools.native.plan import WORKING_FOLDER
from build_tools.native.runner import ccache_variables, ninja_program
from build_tools.native.toolchain import Toolchain, pinned_toolchain
from build_tools.support import machine
from build_tools.support.files import content_digest, fingerprint, to_json, walk, write_text
from build_tools.support.process import run

log = logging.getLogger(__name__)

SOURCE = "source"

# nvcc takes this much over torch's headers.
_MEMORY_PER_JOB = 4 << 30
_COMPILERS = {"cc": "gcc", "gcc": "gcc", "c++": "g++", "g++": "g++"}
_BINUTILS = ("ar", "as", "ld", "nm", "objcopy", "objdump", "ranlib", "readelf", "strip")
_UNITS = (".c", ".cc", ".cpp", ".cxx", ".cu")
_NATIVE = re.compile(r"\.(c|cc|cpp|cxx|cu|h|hh|hpp|hxx|cuh|inl|inc|ipp|tcc|tpp|def)$")
_INCLUDED = re.compile(rb'#\s*include\s*["<](?:[^">\n]*/)?([^">\n]+)')


@dataclass(frozen=True)
class Workspace:
    root: Path
    project: Path  # the folder with its pyproject.toml or setup.py
    variables: dict[str, str]  # all that the project's code sees

    @property
    def python(self) -> Path:
        return self.root / "environment/bin/python"


def toolchain_for(cuda: str | None, architectures: tuple[Architecture, ...]) -> Toolchain:
    return pinned_toolchain(Locks.own().inputs(), machine.processor(), machine.processor(), cuda, architectures)


def prepare(recipe: Extension, store: Store, root: Path) -> Workspace:
    """Fetch all that the recipe names, and lay it out around the source in `root`."""
    choices, tools = recipe.choices, root / "toolchain"
    toolchain = toolchain_for(recipe.cuda, recipe.architectures).with_packages(recipe.compilers)
    for name in ("toolchain", "bin", "home", "tmp"):
        (root / name).mkdir()
    toolchain.provide(store, tools)
    check_architectures(toolchain, tools)
    (root / "runtime").symlink_to(old_runtime(toolchain, tools, store.cache))
    python = conda_prefix(store, "python", recipe.python)
    # A copy, since CUDA's line information holds the dates of headers.
    shutil.copytree(python / "include", root / "python/include", copy_function=_copy_undated)
    (root / "torch").symlink_to(torch := _installed(recipe.torch, python / "bin/python", store))
    _make_environment(root, python / "bin/python", recipe, store)

    jobs = machine.job_count(_MEMORY_PER_JOB)
    programs = {name: f"toolchain/{toolchain.cxx.removesuffix('g++')}{name}" for name in (*_BINUTILS, "gcc", "g++")}
    for name in _BINUTILS:
        (root / "bin" / name).symlink_to(root / programs[name])
    (root / "bin/ninja").symlink_to(ninja_program())
    for alias, name in _COMPILERS.items():
        _write_shim(root, f"bin/{alias}", name)
    variables = {
        "PATH": os.pathsep.join([*(str(root / name) for name in ("bin", "cuda/bin", "environment/bin")), os.defpath]),
        "HOME": str(root / "home"),
        "TMPDIR": str(root / "tmp"),
        "LC_ALL": "C.UTF-8",
        "TZ": "UTC",
        "SOURCE_DATE_EPOCH": str(EPOCH),
        "PYTHONHASHSEED": "0",
        "PYTHONUNBUFFERED": "1",
        "MAX_JOBS": str(jobs),
        # Python's own would name the folders that it was built in.
        "CC": "gcc",
        "CXX": "g++",
        "LDSHARED": "gcc -shared",
        "LDCXXSHARED": "g++ -shared",
        **dict.fromkeys(("CFLAGS", "CXXFLAGS"), "-O2 -DNDEBUG -fno-strict-overflow"),
        # A GPU that this machine happens to have must not matter, and the shims call ccache themselves.
        "CUDA_VISIBLE_DEVICES": "",
        "TORCH_NO_COMPILER_WRAPPER": "1",
        "TORCH_EXTENSION_SKIP_NVCC_GEN_DEPENDENCIES": "1",
    }
    nvcc_flags: list[str] = []
    if nvcc := toolchain.nvcc:
        programs["nvcc"] = f"toolchain/{nvcc.program}"
        nvcc_flags = [*nvcc.flags]
        _make_cuda_home(root, tools / nvcc.home)
        listed = [name + "+PTX" * (name in choices.ptx) for name in choices.architectures]
        variables |= {"CUDA_HOME": str(root / "cuda"), "TORCH_CUDA_ARCH_LIST": ";".join(listed), "FORCE_CUDA": "1"}
        variables[pretend.VARIABLE] = " ".join(choices.architectures)
    settings = {
        "programs": programs,
        "links": {str(torch): "torch", str(python): "python"},
        "machine_code": [each.code for each in recipe.architectures],
        "ptx": [Architecture.parse(name).code for name in choices.ptx],
        "host_flags": [*toolchain.compile_flags, f"-fdebug-prefix-map={WORKING_FOLDER}=."],
        "link_flags": LINK_FLAGS,
        "nvcc_flags": nvcc_flags,
        "threads": 2 if len(choices.architectures) > 1 and jobs > 1 else 1,
        "ccache": toolchain.ccache and str(tools / toolchain.ccache),
        "identity": fingerprint(recipe.compilers, recipe.python, recipe.torch, recipe.requirements, choices.variables),
        "headers": _headers_digest(root / SOURCE),
        "variables": ccache_variables(store.cache.folder("ccache"), root / "tmp"),
    }
    write_text(root / shim.SETTINGS, to_json(settings))
    (root / shim.JOURNAL).touch()
    return Workspace(root, root / SOURCE / recipe.origin.subdirectory, variables | choices.variables)


def _headers_digest(source: Path) -> str:
    """Of all that nvcc could include of the project, whatever `#if` stands in the way."""
    texts = {path: path.read_bytes() for path in walk(source) if _NATIVE.search(path.name) and path.is_file()}
    included = {os.fsdecode(name) for text in texts.values() for name in _INCLUDED.findall(text)}
    headers = (path for path in texts if path.suffix not in _UNITS or path.name in included)
    return content_digest({str(path.relative_to(source)): texts[path] for path in headers})


def _installed(files: Sequence[LockedFile], python: Path, store: Store) -> Path:
    """A folder in the cache with these wheels installed, which every project that builds against them shares."""

    def fill(folder: Path) -> None:
        _install(files, python, store, f"--target={folder}")
        for header in (path for path in walk(folder) if "/include/" in str(path)):
            os.utime(header, (EPOCH, EPOCH))

    return store.cache.entry("environments", f"torch-{fingerprint(files, python.parent.parent.name)}", fill)


def _install(files: Sequence[LockedFile], python: Path, store: Store, *options: str) -> None:
    if wheels := [store.fetch(file) for file in files]:
        log.info(
            "Installing %s",
            some(f"{file.name} {file.version}" for file in sorted(files, key=lambda file: file.name != "torch")),
        )
        with store.cache.scratch() as scratch:
            settings = (f"--python={python}", f"--cache-dir={scratch / 'uv'}", "--no-config", "--no-deps", "--offline")
            run_uv(Locks.own(), "pip", "install", *settings, *options, *wheels, cure="Check the disk's free space.")


def _make_environment(root: Path, python: Path, recipe: Extension, store: Store) -> None:
    run([python, "-I", "-m", "venv", "--without-pip", root / "environment"], env={"PYTHONDONTWRITEBYTECODE": "1"})
    _install(recipe.requirements, root / "environment/bin/python", store)
    packages = next(root.glob("environment/lib/python3.*/site-packages"))
    write_text(packages / "torch.pth", f"{root / 'torch'}\n")
    if recipe.cuda:
        shutil.copyfile(pretend.__file__, packages / "sitecustomize.py")


def _make_cuda_home(root: Path, toolkit: Path) -> None:
    """nvcc's own headers come first, since they must be of its release. torch's wheels have the libraries."""
    home = root / "cuda"
    _write_shim(root, "cuda/bin/nvcc", "nvcc")
    headers = [*toolkit.glob("include/*"), *sorted(root.glob("torch/nvidia/*/include/*"))]
    links = [(f"include/{path.name}", path) for path in headers]
    libraries = [*sorted(root.glob("torch/nvidia/*/lib/*.so*")), *root.glob("toolchain/cudart/lib/*.a")]
    links += [
        (f"lib64/{name}", path) for path in libraries for name in {path.name, re.sub(r"\.so\..*", ".so", path.name)}
    ]
    for name, path in links:
        if not (home / name).is_symlink():
            (home / name).parent.mkdir(exist_ok=True)
            (home / name).symlink_to(path)


def _write_shim(root: Path, name: str, program: str) -> None:
    command = shlex.join([sys.executable, "-I", "-S", shim.__file__, str(root), program])
    write_text(root / name, f'#!/bin/sh\nexec {command} "$@"\n')
    (root / name).chmod(0o755)


def _copy_undated(source: str, target: str) -> None:
    shutil.copyfile(source, target)
    os.utime(target, (EPOCH, EPOCH))
