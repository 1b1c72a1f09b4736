"""The commands that turn csrc/ into libraries. Every flag is here."""

import os
import platform
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import PurePosixPath

from build_tools.errors import ToolError
from build_tools.files import content_digest
from build_tools.native.architectures import gencode_flags
from build_tools.native.toolchain import Toolchain

CPU_LIBRARY = "libpinion_cpu.so"
CUDA_LIBRARY = "libpinion_cuda.so"
TORCH_INCLUDE = "torch-include"

_TORCH_STUB = "stub/libtorch_cpu.so"
_HOST_FLAGS = ("-fPIC", "-fvisibility=hidden", "-fvisibility-inlines-hidden", "-ffunction-sections", "-fdata-sections")
_LINK_FLAGS = ("-shared", "-s", "-Wl,--exclude-libs,ALL", "-Wl,--gc-sections", "-Wl,-z,relro,-z,noexecstack")
_AVX2 = ("-mavx2", "-mfma", "-mf16c")
_X86_FLAGS = {"_avx2": _AVX2, "_avx512": (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq")}


@dataclass(frozen=True)
class Step:
    output: str
    inputs: tuple[str, ...]
    command: tuple[str, ...]
    source: str | None = None  # set where the step is a compilation
    unseen: str = ""  # a digest of inputs that ccache cannot find by itself


def plan(
    sources: Mapping[str, bytes],
    toolchain: Toolchain,
    architectures: Sequence[str],
    torch_minimum: str,
    torch_headers_sha256: str,
) -> list[Step]:
    """The steps, slowest first, so that no core waits for one long file at the end."""
    major, minor = map(int, torch_minimum.split(".")[:2])
    common = (
        *("-std=c++17", "-O3", "-DNDEBUG", f"-DTORCH_TARGET_VERSION={major << 56 | minor << 48:#018x}"),
        *("-Icsrc", "-isystem", TORCH_INCLUDE),
    )
    cpu = [step for name in _files(sources, "csrc/cpu/*.cpp") if (step := _compile_cpu(name, toolchain, common))]
    links = [_link(CPU_LIBRARY, cpu, toolchain, ())]
    cuda = []
    if toolchain.nvcc:
        # nvcc preprocesses a file once for the host and once for each architecture, and shows ccache only one pass.
        cuda = [
            replace(
                _compile_cuda(name, toolchain, common, architectures),
                unseen=_reach(name, sources) + torch_headers_sha256,
            )
            for name in _files(sources, "csrc/cuda/*.cu")
        ]
        runtime = (*toolchain.cuda_link_flags, "-lcudart_static", "-ldl", "-lrt")
        links.append(_link(CUDA_LIBRARY, cuda, toolchain, runtime))
    # Linking against an empty library of that name records the need for torch's, without downloading it.
    stub = (*toolchain.cxx, "-shared", "-nostdlib", "-Wl,-soname,libtorch_cpu.so", "-xc++", "/dev/null")
    compilations = sorted([*cuda, *cpu], key=lambda step: (step not in cuda, -len(sources[step.inputs[0]])))
    return [*compilations, Step(_TORCH_STUB, (), (*stub, "-o", _TORCH_STUB)), *links]


def _files(sources: Mapping[str, bytes], pattern: str) -> list[str]:
    if not (names := sorted(name for name in sources if PurePosixPath(name).match(pattern))):
        raise ToolError(f"there is nothing to compile: no file matches {pattern}. Restore the sources.")
    return names


def _reach(source: str, sources: Mapping[str, bytes]) -> str:
    """A digest of the file and of all in csrc/ that it could include, whatever `#if` stands in the way."""
    reached = [source]
    for name in reached:
        for line in re.findall(rb"(?m)^[ \t]*#[ \t]*include(.*)", sources[name]):
            # Only the path after any `./` or `../` is certain. Where a macro names the header, it could be any.
            header = re.match(rb'\s*["<](?:.*[./]/)?([^">]+)[">]', line.partition(b"//")[0].partition(b"/*")[0])
            found = (other for other in sources if not header or other.endswith(f"/{os.fsdecode(header[1])}"))
            reached += [other for other in found if other not in reached]
    return content_digest({name: sources[name] for name in reached})


def _compile_cpu(source: str, toolchain: Toolchain, common: Sequence[str]) -> Step | None:
    isa = next((flags for suffix, flags in _X86_FLAGS.items() if source.endswith(f"{suffix}.cpp")), ())
    if isa and platform.machine() != "x86_64":
        return None
    return _compilation(source, (*toolchain.cxx, *common, *_HOST_FLAGS, "-Wall", *toolchain.compile_flags, *isa))


def _compile_cuda(source: str, toolchain: Toolchain, common: Sequence[str], architectures: Sequence[str]) -> Step:
    host_compiler = next(word for word in reversed(toolchain.cxx) if not word.startswith("-"))
    command = (
        *(str(toolchain.nvcc), "-ccbin", host_compiler, *common, "-DUSE_CUDA", "--expt-relaxed-constexpr"),
        *gencode_flags(architectures),
        *("-Xcompiler=" + flag.replace(",", r"\,") for flag in (*_HOST_FLAGS, *toolchain.compile_flags)),
        # Names in anonymous namespaces embed a hash of this path, which is otherwise the absolute one.
        *(f"-X{tool}=--orig_src_path_name={source}" for tool in ("cudafe", "cicc")),
        # A file with no external symbol otherwise gets a module name that is drawn at random.
        f"--frandom-seed={source}",
    )
    return _compilation(source, command)


def _compilation(source: str, command: Sequence[str]) -> Step:
    output = f"objects/{source}.o"
    return Step(output, (source,), (*command, "-c", source, "-o", output), source)


def _link(library: str, compilations: Sequence[Step], toolchain: Toolchain, libraries: Sequence[str]) -> Step:
    objects = [step.output for step in compilations]
    command = (
        *(*toolchain.cxx, *_LINK_FLAGS, *toolchain.link_flags, f"-Wl,-soname,{library}", *objects),
        *("-Wl,--no-as-needed", _TORCH_STUB, "-Wl,--as-needed", *libraries, "-pthread", "-o", library),
    )
    return Step(library, (*objects, _TORCH_STUB), command)
