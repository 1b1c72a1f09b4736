"""Laying out the folder that a project builds in: Python, torch, the compilers behind their shims, and CUDA_HOME."""

import os
import re
import shlex
import shutil
import signal
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType

import build_tools
from build_tools.audit.report import some
from build_tools.descriptions.extension import Extension
from build_tools.descriptions.locks import LockedFile, Locks
from build_tools.descriptions.target import Architecture
from build_tools.fetch.environments import run_uv
from build_tools.fetch.store import Store
from build_tools.fetch.unpacked import conda_prefix
from build_tools.making.extension import native_text, startup, variables
from build_tools.making.extension.cmake import cmake_variables
from build_tools.making.extension.cuda_home import REAL_NVCC, make_cuda_home
from build_tools.making.extension.old_runtime import LINK_FLAGS, old_runtime
from build_tools.making.extension.outcomes import Amendments
from build_tools.making.extension.packages import cuda_release_of
from build_tools.making.extension.shim import run as shim
from build_tools.making.extension.shim.files import (
    JOURNAL,
    KILLED,
    PRUNING_COMPILER,
    PRUNING_HOST,
    SOURCE,
    Gpus,
    ShimSettings,
)
from build_tools.making.extension.shim.pruning import compiler as pruning_compiler
from build_tools.making.extension.shim.turns import TURNS
from build_tools.making.extension.source import EPOCH
from build_tools.native.jobs import MEMORY_PER_EXTENSION_JOB
from build_tools.native.plan import WORKING_FOLDER
from build_tools.native.runner import ccache_variables, ninja_program
from build_tools.native.toolchain import Toolchain, pinned_toolchain
from build_tools.support import machine
from build_tools.support.console import log
from build_tools.support.files import content_digest, fingerprint, walk, write_text
from build_tools.support.process import run

_COMPILERS = {"cc": "gcc", "gcc": "gcc", "c++": "g++", "g++": "g++"}
_BINUTILS = ("ar", "as", "c++filt", "ld", "nm", "objcopy", "objdump", "ranlib", "readelf", "strip")
_START = "import sys; sys.path.append(sys.argv[1]); from {} import main; sys.exit(main(*sys.argv[2:]))"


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


def prepare(recipe: Extension, store: Store, root: Path, amendments: Amendments) -> Workspace:
    """Fetch all that the recipe names, and lay it out around the source in `root`."""
    choices, tools = recipe.choices, root / "toolchain"
    toolchain = toolchain_for(recipe.cuda, recipe.architectures).with_packages(recipe.compilers)
    for name in ("toolchain", "bin", "home", "tmp", TURNS):
        (root / name).mkdir()
    toolchain.provide(store, tools)
    (root / "runtime").symlink_to(old_runtime(toolchain, tools, store.cache))
    python = conda_prefix(store, "python", recipe.python)
    # A copy, since CUDA's line information holds the dates of headers.
    shutil.copytree(python / "include", root / "python/include", copy_function=_copy_undated)
    (root / "torch").symlink_to(torch := installed(recipe.torch, python / "bin/python", store))
    _make_environment(root, python / "bin/python", recipe, store)

    programs = {name: f"toolchain/{toolchain.cxx.removesuffix('g++')}{name}" for name in (*_BINUTILS, "gcc", "g++")}
    for name in _BINUTILS:
        (root / "bin" / name).symlink_to(root / programs[name])
    (root / "bin/ninja").symlink_to(ninja_program())
    for alias, name in _COMPILERS.items():
        _write_shim(root / "bin" / alias, root, name)
    _write_script(root / PRUNING_COMPILER, f"exec {_starting(pruning_compiler)}")
    _write_script(root / PRUNING_HOST, pruning_compiler.HOST_SCRIPT)
    release, known, link_flags = "", [], [*LINK_FLAGS, *amendments.link_flags]
    if nvcc := toolchain.nvcc:
        release, programs["nvcc"] = cuda_release_of(recipe.torch), REAL_NVCC
        make_cuda_home(root, tools / nvcc.home, release, root / programs["gcc"])
        _write_shim(root / "cuda/bin/nvcc", root, "nvcc")
        known = run([root / REAL_NVCC, "--list-gpu-code"]).split()
        link_flags += [f"-L{root}/cuda/lib64", f"-L{root}/cuda/lib64/stubs"]

    jobs = amendments.jobs or machine.job_count(MEMORY_PER_EXTENSION_JOB)
    texts = native_text.native_texts(root / SOURCE)
    variables.check_abi(choices.variables, abi := _abi_of(torch))
    ShimSettings(
        programs=programs,
        links={str(torch): "torch", str(python): "python"},
        standard=_standard_of(torch),
        abi=abi,
        cuda_release=release,
        has_own_lerp=native_text.hide_lerp(texts, root / shim.NO_LERP),
        gpus=Gpus(choices.architectures, choices.ptx, known, amendments.every_gpu),
        user_flags=variables.user_flags(choices.variables),
        host_flags=[*toolchain.compile_flags, f"-fdebug-prefix-map={WORKING_FOLDER}=."],
        link_flags=link_flags,
        jobs=jobs,
        threads=2 if len(choices.architectures) > 1 and jobs > 1 else 1,
        ccache=toolchain.ccache and str(tools / toolchain.ccache),
        compilers=fingerprint(recipe.compilers, choices.variables),
        shortcuts=choices.takes_shortcuts,
        pruner=content_digest(
            {path.name: path.read_bytes() for path in Path(pruning_compiler.__file__).parent.glob("*.py")}
        ),
        identity=fingerprint(recipe.compilers, recipe.python, recipe.torch, recipe.requirements, choices.variables),
        headers=native_text.headers_digest(texts),
        variables=ccache_variables(store.cache.folder("ccache"), root / "tmp"),
    ).write(root)
    (root / JOURNAL).touch()
    project = root / SOURCE / recipe.origin.subdirectory
    ours = _variables(recipe, root, jobs) | cmake_variables(root, project, recipe.architectures, jobs)
    return Workspace(root, project, variables.combined(ours, choices.variables))


def _variables(recipe: Extension, root: Path, jobs: int) -> dict[str, str]:
    common = {
        "PATH": os.pathsep.join([*(str(root / name) for name in ("bin", "cuda/bin", "environment/bin")), os.defpath]),
        "HOME": str(root / "home"),
        "TMPDIR": str(root / "tmp"),
        "GIT_CEILING_DIRECTORIES": str(root),  # Projects stamp the commit of whatever repository they lie in.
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
        startup.SOURCE_VARIABLE: str(root / SOURCE),
    }
    asked, ptx = recipe.choices.architectures, recipe.choices.ptx
    for_cuda = {
        **dict.fromkeys(("CUDA_HOME", "CUDA_PATH"), str(root / "cuda")),
        "TORCH_CUDA_ARCH_LIST": ";".join(name + "+PTX" * (name in ptx) for name in asked),
        "FORCE_CUDA": "1",
        startup.GPUS_VARIABLE: " ".join(asked),
    }
    return common | for_cuda if recipe.cuda else common


def _standard_of(torch: Path) -> int:
    """The C++ that torch's headers ask for."""
    years = re.findall(rb"__cplusplus < 20(\d\d)", (torch / "torch/include/ATen/ATen.h").read_bytes())
    return max(map(int, years), default=17)


def _abi_of(torch: Path) -> int:
    return int(b"__cxx11" in (torch / "torch/lib/libc10.so").read_bytes())


def installed(files: Sequence[LockedFile], python: Path, store: Store) -> Path:
    """A folder in the cache with these wheels installed, which every project that builds against them shares."""

    def fill(folder: Path) -> None:
        with store.cache.scratch() as scratch:  # which a killed build does not leave half filled
            (target := scratch / "packages").mkdir()
            _install(files, python, store, f"--target={target}")
            for header in (path for path in walk(target) if "/include/" in str(path)):
                os.utime(header, (EPOCH, EPOCH))
            for each in target.iterdir():
                shutil.move(each, folder)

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
    shutil.copyfile(startup.__file__, packages / "sitecustomize.py")


def _starting(module: ModuleType, *words: str) -> str:
    """A line of sh that hands these words and its own to the module's `main`."""
    tools = str(Path(build_tools.__file__).parent.parent)
    return f'{shlex.join([sys.executable, "-I", "-S", "-c", _START.format(module.__name__), tools, *words])} "$@"'


def _write_shim(path: Path, root: Path, program: str) -> None:
    """The shell stays, to tell of a shim that was killed before it could."""
    telling = f"[ $status = {128 + signal.SIGKILL} ] && : >> {shlex.quote(str(root / KILLED))}"
    _write_script(path, f"{_starting(shim, str(root), program)}\nstatus=$?\n{telling}\nexit $status")


def _write_script(path: Path, text: str) -> None:
    write_text(path, f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)


def _copy_undated(source: str, target: str) -> None:
    shutil.copyfile(source, target)
    os.utime(target, (EPOCH, EPOCH))
