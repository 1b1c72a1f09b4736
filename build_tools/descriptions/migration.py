"""Opening the files of the first two releases, which left unsaid what their tools took for granted."""

from typing import Any

from build_tools.support.files import parse_toml

_UNSAID = """
nccl = "full"
oldest-cuda-architecture = "8.0"
pip-toolchain = "system"
size-limit-with-full-nccl = 300
develop-lock = "test"
offline-locks = ["tools"]

[locks]
bootstrap = ["bootstrap"]
bot = ["bot"]
build = ["build"]
tools = ["build", "bootstrap", "bot", "tools"]
runtime-cpu = ["project", "runtime"]
runtime-cuda = ["project", "runtime"]
test-cpu = ["project", "runtime", "build", "bootstrap", "bot", "tools", "test", "lint"]
test-cuda = ["project", "runtime", "build", "bootstrap", "bot", "tools", "test", "lint"]
extras-cuda = ["project", "runtime", "extras"]

[separate-locks]
bench-cpu = ["project", "runtime", "bench"]
bench-cuda = ["project", "runtime", "bench"]
harness-cpu = ["project", "runtime", "harness"]
harness-cuda = ["project", "runtime", "harness"]
kserve = ["kserve"]
makers-cpu = ["runtime", "makers"]
makers-cuda = ["runtime", "makers"]

[versions-json]
CUDA_VERSION = "cuda-nvcc-impl"
CUDA_13_VERSION = "nvidia-cuda-nvcc"
FLASH_ATTN_VERSION = "flash-attn-4"
GCC_VERSION = "gxx_impl_linux-64"
GCC_VERSION_AARCH64 = "gxx_impl_linux-aarch64"
NCCL_VERSION = "nvidia-nccl-cu12"
NCCL_VERSION_AARCH64 = "nvidia-nccl-cu12:aarch64"
PYTHON_VERSION = "python"
TORCH_VERSION = "torch"
XFORMERS_VERSION = "xformers"

[libraries.pinion_cpu]
sources = ["csrc/cpu"]
include-dirs = ["csrc"]
flags = ["-Wall"]
overrides = [
    { sources = ["**/*_avx2.cpp", "**/*_avx512.cpp"], processor = "x86_64", flags = ["-mavx2", "-mfma", "-mf16c"] },
    { sources = ["**/*_avx512.cpp"], flags = ["-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq"] },
]

[libraries.pinion_cuda]
cuda = true
sources = ["csrc/cuda"]
include-dirs = ["csrc"]
flags = ["--expt-relaxed-constexpr"]
"""


def migrated_record(document: dict[str, Any]) -> dict[str, Any]:
    match document:
        case {"nccl": {"mode": "full"}}:
            return {"size_limit": 300} | document
    return document


def migrated_pyproject(document: dict[str, Any]) -> dict[str, Any]:
    """The document as it would be written today."""
    match document:
        case {
            "build-system": {"build-backend": "setuptools.build_meta", "requires": list(requires)},
            "dependency-groups": {"bootstrap": _, "bot": _} as groups,
            "tool": {"pinion": {"locks-stop-at-python": _} as settings} as tools,
        } if "locks" not in settings:
            unsaid = parse_toml(_UNSAID)
            unsaid["separate-locks"] = {name: of for name, of in unsaid["separate-locks"].items() if of[-1] in groups}
            if "aarch64" not in settings:  # The first release, which had neither Arm nor CUDA 12.
                variables = {name: pin for name, pin in unsaid["versions-json"].items() if "AARCH64" not in name}
                unsaid["versions-json"] = variables | {"CUDA_VERSION": "nvidia-cuda-nvcc"}
            tools = {**tools, "pinion": unsaid | {**settings}}
            return document | {"dependency-groups": {**groups, "build": requires}, "tool": tools}
    return document
