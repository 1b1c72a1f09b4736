"""The commands that turn sources into libraries. Every flag that pyproject.toml does not give is here."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from pathlib import Path

from packaging.version import Version

from build_tools.descriptions.libraries import SEARCH_PATH_FILE, Library
from build_tools.descriptions.locks import LockedTorch
from build_tools.descriptions.project import Project
from build_tools.descriptions.target import HOPPER, Target
from build_tools.native import torch_stubs
from build_tools.native.sources import assign_sources, reach
from build_tools.native.toolchain import Nvcc, Toolchain
from build_tools.support.files import content_digest, fingerprint, read_text

TORCH_INCLUDE = "torch-include"
TORCH_STUB_SOURCE = "stub/torch.cpp"
FORWARDERS_SOURCE = "stub/torch_cuda.cpp"
SYMBOLS_SUFFIX = ".debug"
REMOTE_CACHE = "ENGINE_REMOTE_CACHE"  # the variable that shares compilations between machines
# The compilers are told that this is their folder, so that the real one reaches no debug information.
WORKING_FOLDER = "/proc/self/cwd"

_TORCH_STUB, _FORWARDERS = "stub/libtorch_cpu.so", "stub/torch_cuda.o"
_HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden", "-ffunction-sections", "-fdata-sections")
_LINK_FLAGS = ("-shared", "-Wl,--exclude-libs,ALL,--gc-sections,--build-id=sha1", "-Wl,-z,relro,-z,noexecstack,-z,defs")
_TO_HOST = ("-Xcompiler", "--compiler-options")
_FIRST_NVCC_WITH_SEED = Version("12.9")


@dataclass(frozen=True)
class Step:
    output: str
    inputs: tuple[str, ...]
    command: tuple[str, ...]
    source: str | None = None  # set where the step is a compilation
    unseen: str = ""  # a digest of inputs that ccache cannot find by itself


def wheel_folder(group: str) -> str:
    return f"wheels/{group}"


def gencode_flags(target: Target) -> list[str]:
    """Machine code for each architecture, and the PTX of the last."""
    codes = [each.code + "a" * (each == HOPPER) for each in target.architectures]
    return [
        *(f"-gencode=arch=compute_{code},code=sm_{code}" for code in codes),
        f"-gencode=arch=compute_{target.ptx.code},code=compute_{target.ptx.code}",
    ]


@dataclass(frozen=True)
class Plan:
    """All that decides a project's libraries. Its paths are relative to a folder with `files` and the toolchain."""

    project: Project
    files: Mapping[str, bytes]
    toolchain: Toolchain
    torch: LockedTorch
    debug: bool = False
    remote_storage: str | None = field(default=None, repr=False)  # ccache's

    @cached_property
    def inputs(self) -> dict[str, str]:
        """A hash of each thing that the libraries are made from, under a name that tells a user what it is."""
        packages = {name: files for name, files in self.toolchain.packages.items() if name != "ccache"}
        stubs = read_text(Path(torch_stubs.__file__))
        return {
            **{name: content_digest({"": content}) for name, content in self.files.items()},
            "the compilers' commands": fingerprint(sorted(step.command for step in self.steps), stubs),
            "the compilers and NVIDIA's wheels": fingerprint(self.toolchain.identity, self.toolchain.nvcc, packages),
            "torch's headers": self.torch.headers_sha256,
        }

    @cached_property
    def libraries(self) -> dict[Library, list[str]]:
        """Those that the target gets, each with its sources for it. With no GPU architecture, .cu files stay out."""

        def suits(library: Library, source: str) -> bool:
            if source.endswith(".cu") and not self.toolchain.nvcc:
                return False
            return all(each.processor in ("", self.toolchain.processor) for each in library.overrides_of(source))

        taken = {
            library: [source for source in sources if suits(library, source)]
            for library, sources in assign_sources(self.project.libraries, self.files).items()
        }
        return {library: sources for library, sources in taken.items() if sources}

    def uses_nvcc(self, library: Library) -> bool:
        return library.cuda and self.toolchain.nvcc is not None

    @cached_property
    def steps(self) -> list[Step]:
        """Slowest first, so that no core waits for one long file at the end."""
        units = [(library, source) for library, sources in self.libraries.items() for source in sources]
        units.sort(key=lambda unit: (not unit[0].cuda, -len(self.files[unit[1]])))
        # Linking against a stand-in records the need for torch's library, without downloading it.
        stub = (self.toolchain.cxx, "-shared", "-fPIC", "-nostdlib", "-Wl,-soname,libtorch_cpu.so", TORCH_STUB_SOURCE)
        forwarders = (self.toolchain.cxx, *_HOST_FLAGS, *self.toolchain.compile_flags, "-O2", "-c", FORWARDERS_SOURCE)
        return [
            *(self._compile(*unit) for unit in units),
            Step(_TORCH_STUB, (), (*stub, "-o", _TORCH_STUB)),
            *([Step(_FORWARDERS, (), (*forwarders, "-o", _FORWARDERS))] if self.toolchain.nvcc else []),
            *(step for library in self.libraries for step in self._link(library)),
        ]

    def preprocessor_flags(self, library: Library, source: str) -> list[str]:
        """What every compiler and editor takes alike."""
        major, minor = Version(self.project.pins.torch_minimum).release[:2]
        defines = [*library.defines, *(name for each in library.overrides_of(source) for name in each.defines)]
        if self.uses_nvcc(library):
            # nvcc's own -D would split a value at its commas.
            defines = [name.replace(",", r"\,") for name in dict.fromkeys(["USE_CUDA", *defines])]
        system = [TORCH_INCLUDE, *(f"{wheel_folder(group)}/include" for group in library.wheels)]
        return [
            *("-std=c++17", "-O3", "-DNDEBUG", f"-DTORCH_TARGET_VERSION={major << 56 | minor << 48:#018x}"),
            *(f"-D{name}" for name in defines),
            *(f"-I{folder}" for folder in library.include_dirs),
            *(word for folder in system for word in ("-isystem", folder)),
        ]

    def declared_flags(self, library: Library, source: str) -> list[str]:
        flags = [*library.flags, *(flag for each in library.overrides_of(source) for flag in each.flags)]
        return _for_host_compiler(flags) if library.cuda and not self.toolchain.nvcc else flags

    def _compile(self, library: Library, source: str) -> Step:
        toolchain, output = self.toolchain, _object(library, source)
        # -g1 gives the line tables, and nothing else.
        host = [*_HOST_FLAGS, "-g" if self.debug else "-g1", f"-fdebug-prefix-map={WORKING_FOLDER}=."]
        host += toolchain.compile_flags
        command, unseen = [toolchain.cxx, *self.preprocessor_flags(library, source)], ""
        if library.cuda and (nvcc := toolchain.nvcc):
            command = [nvcc.program, "-ccbin", *command, *self._nvcc_flags(nvcc, source, host)]
            # nvcc preprocesses a file once for the host and once for each architecture, and shows ccache only one pass.
            wheels = [toolchain.packages[wheel_folder(group)] for group in library.wheels]
            reached = reach(source, self.files, self.declared_flags(library, source))
            unseen = fingerprint(nvcc.identity, reached, self.torch.headers_sha256, wheels)
        else:
            command += host
        command += self.declared_flags(library, source)
        command += [] if toolchain.is_pinned else ["-MD", "-MF", f"{output}.d"]
        return Step(output, (source,), (*command, "-c", source, "-o", output), source, unseen)

    def _nvcc_flags(self, nvcc: Nvcc, source: str, host: Sequence[str]) -> list[str]:
        return [
            *nvcc.flags,
            *gencode_flags(self.toolchain.target),
            *("-Xcompiler=" + flag.replace(",", r"\,") for flag in host),
            *(["-lineinfo"] if self.debug else []),
            # The names of its temporary files reach the symbols, and otherwise hold the process id.
            "--objdir-as-tempdir",
            # Names in anonymous namespaces embed a hash of this path, which is otherwise the absolute one.
            *(f"-X{tool}=--orig_src_path_name={source}" for tool in ("cudafe", "cicc")),
            # A file with no external symbol otherwise gets a module name that is drawn at random.
            *([f"--frandom-seed={source}"] if Version(nvcc.version) >= _FIRST_NVCC_WITH_SEED else []),
        ]

    def _link(self, library: Library) -> list[Step]:
        toolchain, name = self.toolchain, library.file
        objects = [_object(library, source) for source in self.libraries[library]]
        linked, symbols = f"objects/{name}", name + SYMBOLS_SUFFIX
        needs = [f"-L{wheel_folder(group)}/lib" for group in library.wheels] + [f"-l:{file}" for file in library.link]
        if library.shared_links:
            needs += [f"-Wl,@{wheel_folder(group)}/{SEARCH_PATH_FILE}" for group in library.wheels]
        if library.cuda and toolchain.nvcc:
            objects.append(_FORWARDERS)
            needs += [*toolchain.nvcc.runtime_flags, "-lcudart_static"]
        link = (
            *(toolchain.cxx, *_LINK_FLAGS, f"-Wl,-soname,{name}", *objects),
            *("-Wl,--no-as-needed", _TORCH_STUB, "-Wl,--as-needed", *needs, *library.link_flags, *toolchain.link_flags),
            *([] if toolchain.is_pinned else [f"-Wl,-Map={linked}.map"]),
            *("-ldl", "-lrt", "-pthread", "-o", linked),
        )
        strip = () if self.debug else ("--strip-all", f"--add-gnu-debuglink={symbols}")
        return [
            Step(linked, (*objects, _TORCH_STUB), link),
            Step(symbols, (linked,), (toolchain.objcopy, "--only-keep-debug", linked, symbols)),
            Step(name, (linked, symbols), (toolchain.objcopy, *strip, linked, name)),
        ]


def _for_host_compiler(nvcc_flags: Sequence[str]) -> list[str]:
    """Those of nvcc's flags that it would pass on to gcc."""
    flags = []
    for before, flag in pairwise(["", *nvcc_flags]):
        option, _, value = flag.partition("=")
        if before in _TO_HOST or option in _TO_HOST:
            flags += re.findall(r"[^, ]+", flag if before in _TO_HOST else value)
        elif flag.startswith(("-std=", "-O", "-D", "-U")) and not before.startswith("-X"):
            flags.append(flag)
    return flags


def _object(library: Library, source: str) -> str:
    return f"objects/{library.name}/{source}.o"
