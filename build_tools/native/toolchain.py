"""A set of compilers, and the pinned ones. system.py describes a machine's own."""

import os
import re
import shlex
import shutil
import time
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from build_tools.descriptions.locks import LockedFile, LockedInputs
from build_tools.descriptions.target import OLDEST, X86, Architecture, Target, format_architectures
from build_tools.fetch.http import FetchError
from build_tools.fetch.store import Store
from build_tools.fetch.unpacked import conda_prefix, nvidia_prefix
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError, how_to
from build_tools.support.files import fingerprint, write_text
from build_tools.support.process import run

# The lists of pyproject.toml that hold each toolkit: its compiler, and the runtime that is linked in.
_NVCC_12, _RUNTIME_12, _CUDA_13 = "nvcc-12", "cudart-12", "nvcc"
# conda's specs file adds an -rpath to gcc's own prefix. Without it gcc uses its built-in specs.
_OMITTED = {"gcc": ["lib/gcc/*/*/specs"], "cuda": ["targets/*/lib/libnvptxcompiler_static.a"]}
_USE_SYSTEM = "ENGINE_TOOLCHAIN=system builds with this machine's own compiler instead; that wheel is not reproducible."
_MEANT_FOR_COMPILERS = re.compile(r"CXX|(CPP|CXX|LD|CUDA)FLAGS|NVCC_\w*FLAGS|NVCC_CCBIN|CPATH|CPLUS_INCLUDE_PATH")


@dataclass(frozen=True)
class Nvcc:
    program: str
    version: str
    runtime_flags: tuple[str, ...]  # with which the linker finds CUDA's static runtime
    flags: tuple[str, ...] = ()
    home: str = ""  # the folder with its bin/ and include/
    identity: str = ""


@dataclass(frozen=True)
class Toolchain:
    """A description that costs no download. Its relative paths exist once `provide` has linked them into a folder.

    No command names the cache or the checkout, so neither can reach the output or the compile cache's keys.
    """

    record: dict[str, str]  # for the build record
    processor: str  # that it compiles for
    cxx: str
    objcopy: str
    compile_flags: tuple[str, ...]
    link_flags: tuple[str, ...]
    variables: Mapping[str, str] = field(repr=False)  # all that the compilers see
    ccache: str | None
    identity: str  # changes whenever the same command could give other output
    nvcc: Nvcc | None = None
    architectures: tuple[Architecture, ...] = ()
    packages: Mapping[str, list[LockedFile]] = field(default_factory=dict)  # by the folder that they appear as
    scripts: Mapping[str, list[str]] = field(default_factory=dict)  # programs that stand for several words

    @property
    def is_pinned(self) -> bool:
        return self.record["kind"] == "pinned"

    @property
    def target(self) -> Target:
        return Target(self.processor, self.nvcc.version if self.nvcc else None, self.architectures)

    def with_packages(self, packages: Mapping[str, list[LockedFile]]) -> "Toolchain":
        return replace(self, packages={**self.packages, **packages})

    def provide(self, store: Store, folder: Path, oldest: str = OLDEST) -> None:
        """Fetch and link it into `folder`. If nvcc lacks an architecture, those from `oldest` on are offered."""
        for name, files in self.packages.items():
            try:
                omitted = _OMITTED.get(name, ())
                prefix = conda_prefix(store, name, files, omitted) if files[0].subdir else nvidia_prefix(store, files)
            except FetchError as error:
                cure = _USE_SYSTEM if self.is_pinned and name in ("gcc", "ccache") else ""
                raise ToolError(f"the pinned {name} could not be fetched: {error}\n{cure}".strip()) from None
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).symlink_to(prefix)
        for name, words in self.scripts.items():
            write_text(folder / name, f'#!/bin/sh\nexec {shlex.join(words)} "$@"\n')
            (folder / name).chmod(0o755)
        if nvcc := self.nvcc:
            known = set(map(Architecture.parse, run([nvcc.program, "--list-gpu-code"], cwd=folder).split()))
            if unknown := " ".join(str(each) for each in self.architectures if each.plain not in known):
                choices = format_architectures(sorted(each for each in known if each >= Architecture.parse(oldest)))
                raise UsageError(f"nvcc {nvcc.version} cannot compile for {unknown}. Choose from: {choices}.")


def pinned_toolchain(
    locked: LockedInputs, host: str, processor: str, cuda: str | None, architectures: tuple[Architecture, ...]
) -> Toolchain:
    """The compilers that run on `host`, and compile for `processor`."""
    tools, group = locked.on(host), "gcc" if processor == host else f"gcc-{processor}"
    if not tools.has("conda", group):
        cure = _USE_SYSTEM if processor == host else "docs/hardware.md names the pins with which x86-64 builds for Arm."
        raise UsageError(f"pyproject.toml pins no compiler that runs on {host} and builds for {processor}.\n{cure}")
    packages = {"gcc": tools.conda(group)} | ({"ccache": tools.conda("ccache")} if tools.has("conda", "ccache") else {})
    versions = {package.name.partition("_linux-")[0]: package.version for package in packages["gcc"]}
    programs = f"gcc/bin/{processor}-conda-linux-gnu"
    toolchain = Toolchain(
        record={
            "kind": "pinned",
            "host": host,
            "compiler": f"gcc {versions['gxx_impl']}",
            "linker": f"binutils {versions['ld_impl']}",
            "glibc": versions["sysroot"],
        },
        processor=processor,
        cxx=f"{programs}-g++",
        objcopy=f"{programs}-objcopy",
        # These keep gcc from resolving the links, so that __FILE__ stays relative even in its own headers.
        compile_flags=("-no-canonical-prefixes", "-fno-canonical-system-headers"),
        # This libstdc++ is newer than most machines'. libgcc stays shared, or exceptions could not reach torch.
        link_flags=("-no-canonical-prefixes", "-static-libstdc++"),
        # ccache insists on a home, even for a user who has none.
        variables={"PATH": os.defpath, "LC_ALL": "C", "HOME": "/nonexistent", **_moved_clock()},
        ccache="ccache/bin/ccache" if "ccache" in packages else shutil.which("ccache"),
        identity=fingerprint(packages["gcc"]),
        packages=packages,
    )
    return with_pinned_nvcc(toolchain, locked, host, cuda, architectures) if architectures else toolchain


def with_pinned_nvcc(
    toolchain: Toolchain, locked: LockedInputs, host: str, cuda: str | None, architectures: tuple[Architecture, ...]
) -> Toolchain:
    """`cuda` is a major version. Left out, it is 12 wherever that will do, as its kernels run on older drivers."""
    tools, libraries = locked.on(host), locked.on(toolchain.processor)
    obstacles = [f"it does not know architecture {each}" for each in architectures if each.needs_cuda_13]
    obstacles += [] if tools.has("conda", _NVCC_12) else [f"none is pinned that runs on {host}"]
    if cuda == "12" and obstacles:
        raise UsageError(f"CUDA 12 cannot build this wheel: {obstacles[0]}. Use --cuda 13, or ENGINE_CUDA=13.")
    if cuda is None and locked.is_overridden("wheels", _CUDA_13) and not locked.is_overridden("conda", _NVCC_12):
        cuda = "13"  # The project has chosen its toolkit.
    if cuda is None and obstacles:
        log.info("CUDA 13 is used, whose kernels need driver 580. CUDA 12 will not do: %s.", obstacles[0])
    if cuda == "13" or obstacles:
        compiler, runtime = tools.wheels(_CUDA_13), _only("nvidia-cuda-runtime", libraries.wheels(_CUDA_13))
        version, home, flags = _only("nvidia-cuda-nvcc", compiler)[0].version, "cuda", tuple[str, ...]()
    else:
        compiler, runtime = tools.conda(_NVCC_12), libraries.wheels(_RUNTIME_12)
        version = _only("cuda-nvcc-tools", compiler)[0].version
        # The headers are the same for every processor, and nvcc would look for a folder of the target's.
        home, flags = f"cuda/targets/{X86}-linux", (f"--target-directory={X86}-linux",)
    nvcc = Nvcc("cuda/bin/nvcc", version, ("-Lcudart/lib",), flags, home, fingerprint(compiler, runtime))
    record = toolchain.record | {"cuda_runtime": f"{runtime[0].name} {runtime[0].version}"}
    toolchain = replace(toolchain, record=record, nvcc=nvcc, architectures=architectures)
    return toolchain.with_packages({"cuda": compiler, "cudart": runtime})


def warn_of_ignored_variables() -> None:
    if names := sorted(name for name, value in os.environ.items() if value and _MEANT_FOR_COMPILERS.fullmatch(name)):
        log.warning(
            "Warning: the pinned toolchain ignores %s, so that every machine builds the same bytes. Put flags in "
            "[tool.pinion.libraries] of pyproject.toml, or set ENGINE_TOOLCHAIN=system.",
            ", ".join(names),
        )


def _only(name: str, files: list[LockedFile]) -> list[LockedFile]:
    if not (found := [file for file in files if file.name == name]):
        raise UsageError(f"the pins of CUDA in pyproject.toml do not bring {name}. Add it, then run {how_to('pins')}.")
    return found


def _moved_clock() -> dict[str, str]:
    """Under faketime, make __DATE__ follow this process's clock. Preloading faketime itself would deadlock nvcc."""
    return {"SOURCE_DATE_EPOCH": str(int(time.time()))} if "FAKETIME" in os.environ else {}
