"""compile_commands.json, with which clangd reads the sources as the build's compilers do."""

import os
import re
import shutil
from itertools import pairwise
from pathlib import Path

from build_tools.descriptions.libraries import Library
from build_tools.descriptions.target import HOPPER
from build_tools.fetch.store import Store
from build_tools.fetch.torch_headers import torch_headers
from build_tools.native.plan import TORCH_INCLUDE, Plan
from build_tools.support.files import to_json, write_text
from build_tools.support.process import run

DATABASE = "compile_commands.json"

# clang's CUDA support includes these, and no kernel needs them. The toolkit has them only with cuRAND, or before 13.
_EXPECTED_BY_CLANG = ("curand_mtgp32_kernel.h", "texture_fetch_functions.h")
# nvcc has these for host code too, and clang only for the device.
_HOST_MATH = "".join(
    f"template <class A, class B> decltype(A() + B()) {name}(A, B);\n" for name in ("min", "max", "llmin", "llmax")
)
# gcc's intrinsics, which clang cannot parse, and has its own of.
_GCC_PRIVATE = re.compile(r".*/lib/gcc/[^/]+/[^/]+/include(-fixed)?")


def write_compile_commands(plan: Plan, store: Store, folder: Path) -> Path:
    """Write the database into the project. It names headers through links into the cache, which go in `folder`."""
    shutil.rmtree(folder, ignore_errors=True)
    (folder / "shims").mkdir(parents=True)
    plan.toolchain.provide(store, folder)
    (folder / TORCH_INCLUDE).symlink_to(torch_headers(store, plan.torch.version, plan.torch.headers_sha256))
    for name in _EXPECTED_BY_CLANG:
        (folder / "shims" / name).touch()
    write_text(folder / "shims/host_math.h", _HOST_MATH)
    root, standard = plan.project.root, ["-nostdlibinc", *map("-isystem{}".format, _standard_folders(plan, folder))]
    entries = [
        {"directory": str(root), "file": file, "arguments": [*_command(plan, library, file, folder), *standard, file]}
        for library, files in plan.libraries.items()
        for file in files
    ]
    write_text(root / DATABASE, to_json(entries))
    return root / DATABASE


def _command(plan: Plan, library: Library, source: str, folder: Path) -> list[str]:
    flags = pairwise(["", "clang++", *plan.preprocessor_flags(library, source)])
    words = [str(folder / word) if before == "-isystem" else word for before, word in flags]
    if not (library.cuda and (nvcc := plan.toolchain.nvcc)):
        return [*words, *plan.declared_flags(library, source), "-c"]
    # Most of nvcc's flags mean nothing to clang.
    words = [word.replace(r"\,", ",") for word in words]
    words += [flag for flag in plan.declared_flags(library, source) if flag.startswith(("-D", "-U", "-std="))]
    home, architecture = folder / nvcc.home, plan.toolchain.architectures[0]
    words += [f"-isystem{home / 'include'}", f"-isystem{home / 'include/cccl'}", f"-idirafter{folder / 'shims'}"]
    if source.endswith(".cu"):
        words += ["-xcuda", f"--cuda-path={home}", "-nocudalib", "--no-cuda-version-check", "-Wno-unknown-cuda-version"]
        words += ["-include", str(folder / "shims/host_math.h")]
        words.append(f"--cuda-gpu-arch=sm_{architecture.plain.code}{'a' * (architecture == HOPPER)}")
    return [*words, "-c"]


def _standard_folders(plan: Plan, folder: Path) -> list[str]:
    """Where the compiler finds the standard library. clangd would take this machine's, or find none."""
    command = [str(folder / plan.toolchain.cxx), *plan.toolchain.compile_flags, "-xc++", "-E", "-v", os.devnull]
    said: list[str] = []
    run(command, env={**plan.toolchain.variables, "LC_ALL": "C"}, watch=said.append)
    listed = "\n".join(said).partition("<...> search starts here:\n")[2].partition("End of search list")[0]
    return [path for line in listed.splitlines() if not _GCC_PRIVATE.fullmatch(path := os.path.normpath(line.strip()))]
