"""A folder that looks like an ordinary CUDA installation, made of links to nvcc's files and to torch's libraries."""

import re
from collections.abc import Iterator
from pathlib import Path

from build_tools.support.files import to_json, write_text
from build_tools.support.process import run

# bin/nvcc is the shim. nvcc takes the folder above its own name for the installation.
REAL_NVCC = "cuda/bin/nvcc.real"
DRIVER_STUB, DRIVER = "cuda/lib64/stubs/libcuda.so", "libcuda.so.1"

_PROFILE = """\
TOP = $(_HERE_)/..
CICC_PATH = $(TOP)/nvvm/bin
NVVMIR_LIBRARY_DIR = $(TOP)/nvvm/libdevice
PATH += $(CICC_PATH):$(_HERE_):
INCLUDES += "-I$(TOP)/include" $(_SPACE_)
LIBRARIES =+ $(_SPACE_) "-L$(TOP)/lib64/stubs" "-L$(TOP)/lib64"
"""
_DRIVER_FUNCTION = re.compile(r"(?:CUDAAPI\s+|__CUDA_API_PT\w+\(|#\s*define\s+cu\w+\s+)(cu[A-Z]\w+)")
_STUB_LIBRARY_ERROR = 34


def make_cuda_home(root: Path, toolkit: Path, release: str, gcc: Path) -> None:
    """`toolkit` has nvcc's own include/ and lib/, which come first since they must be of its release."""
    home = root / "cuda"
    for name, path in _links(root, toolkit):
        if not (home / name).is_symlink():
            (home / name).parent.mkdir(parents=True, exist_ok=True)
            (home / name).symlink_to(path)
    (home / "lib").symlink_to("lib64")
    write_text(home / "bin/nvcc.profile", _PROFILE)
    write_text(home / "version.json", to_json({"cuda": {"name": "CUDA SDK", "version": f"{release}.0"}}))
    _make_driver_stub(root, gcc)


def _links(root: Path, toolkit: Path) -> Iterator[tuple[str, Path]]:
    compiler = root / "toolchain/cuda"
    yield REAL_NVCC.removeprefix("cuda/"), compiler / "bin/nvcc"
    yield from ((f"bin/{path.name}", path) for path in compiler.glob("bin/*") if not path.name.startswith("nvcc"))
    yield from ((f"nvvm/{name}", compiler / "nvvm" / name) for name in ("bin", "libdevice"))
    # nvlink loads it for link-time optimisation.
    yield from (("nvvm/lib64/libnvvm.so", path) for path in sorted(compiler.glob("**/lib*/libnvvm.so.*")))
    # CUDA 13 moved thrust, cub and libcu++ to cccl/, where only nvcc looks.
    for path in (
        *toolkit.glob("include/*"),
        *toolkit.glob("include/cccl/*"),
        *sorted(root.glob("torch/nvidia/*/include/*")),
    ):
        yield f"include/{path.name}", path
    static = [*root.glob("toolchain/cudart/lib/*.a"), *toolkit.glob("lib/*.a"), *toolkit.glob("lib/cmake")]
    for path in (*sorted(root.glob("torch/nvidia/*/lib/*.so*")), *static):
        yield from ((f"lib64/{name}", path) for name in (path.name, re.sub(r"\.so\..*", ".so", path.name)))


def _make_driver_stub(root: Path, gcc: Path) -> None:
    """To link against. It has the functions that the driver's headers declare, under the driver's own name."""
    headers = (path.read_text(errors="replace") for path in (root / "cuda/include").glob("cuda*.h"))
    names = sorted({name for text in headers for name in _DRIVER_FUNCTION.findall(text)})
    aliases = (
        f'int {name}{end}() __attribute__((alias("stub")));\n' for name in names for end in ("", "_ptds", "_ptsz")
    )
    (root / DRIVER_STUB).parent.mkdir()
    text = f"static int stub() {{ return {_STUB_LIBRARY_ERROR}; }}\n{''.join(dict.fromkeys(aliases))}"
    run(
        [gcc, "-shared", "-fPIC", "-nostdlib", f"-Wl,-soname,{DRIVER}", "-xc", "-", "-o", root / DRIVER_STUB],
        stdin=text,
    )
