"""Extensions with CUDA code. torch's CUDA build takes gigabytes, so all that compiles is slow."""

import json
import shutil
from pathlib import Path

import pytest
from tiny_project import finish, member

from build_tools.audit.check import check_wheel
from build_tools.descriptions.locks import LockedFile
from build_tools.making.extension.packages import cuda_major_of
from build_tools.support.cache import Cache
from build_tools.support.errors import UsageError

PYTHON = ("--python", "3.12")  # which torchdtw needs. With one for all, they share their torch.
LOOKS_FOR_A_GPU = """\
import os, torch
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

own = ["-lineinfo", "-gencode", "arch=compute_75,code=sm_75", "-arch=sm_86", "--threads", "4"]
has_gpu = torch.cuda.is_available() and torch.cuda.get_device_capability() >= (8, 0)
sources = [os.path.abspath("fill.cu")]
modules = [CUDAExtension("tiny_op._C", sources, extra_compile_args={"nvcc": own})] if has_gpu else []
setup(name="tiny-op", version="1", packages=["tiny_op"], ext_modules=modules, cmdclass={"build_ext": BuildExtension})
"""
FILL = """\
#include <cublas_v2.h>
namespace { __global__ void fill(int* out) { out[threadIdx.x] = 1; } }
extern "C" void launch(int* out) { fill<<<1, 32>>>(out); }
"""
ORDINARY = """\
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CUDAExtension

def module(name, sources, *flags, **more):
    return CUDAExtension(f"tiny_op.{name}", sources, extra_compile_args={"cxx": [], "nvcc": [*flags]}, **more)

modules = [
    module("_C", ["host.cpp", "caller.cu", "callee.cu"], "-rdc=true", dlink=True, libraries=["cuda"]),
    module("_hopper", ["hopper.cu"], "-gencode=arch=compute_90a,code=sm_90a"),
]
setup(name="tiny-op", version="1", packages=["tiny_op"], ext_modules=modules, cmdclass={"build_ext": BuildExtension})
"""
ORDINARY_SOURCES = {
    "host.cpp": "#include <cuda.h>\n#include <thrust/version.h>\nint start() { return cuInit(0); }\n",
    "caller.cu": "__device__ float twice(float);\n__global__ void caller(float* x) { x[0] = twice(x[0]); }\n",
    "callee.cu": '#include "part.cu"\n__device__ float twice(float x) { return lerp(0, x, 2); }\n',
    "part.cu": "#include <math.h>\n__device__ float lerp(float a, float b, float t) { return a + t * (b - a); }\n",
    "hopper.cu": '__global__ void fence() { asm volatile("wgmma.fence.sync.aligned;"); }\n',
    "spare.cu": "",
}
RUNS_CMAKE = """\
import os, subprocess
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

class RunsCMake(build_ext):
    def build_extension(self, _):
        out = f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={os.path.abspath(self.build_lib)}/tiny_op"
        subprocess.check_call(["cmake", "-B", self.build_temp, out, "-DCMAKE_CUDA_ARCHITECTURES=native"])
        subprocess.check_call(["cmake", "--build", self.build_temp, "--", "-j1"])

modules = [Extension("tiny_op._C", [])]
setup(name="tiny-op", version="1", packages=["tiny_op"], ext_modules=modules, cmdclass={"build_ext": RunsCMake})
"""
SEPARABLE = """\
cmake_minimum_required(VERSION 3.18)
project(tiny LANGUAGES CXX CUDA)
find_package(CUDAToolkit REQUIRED)
add_library(helper SHARED host.cpp)
target_link_libraries(helper CUDA::cuda_driver CUDA::cublas)
add_library(kernels SHARED caller.cu callee.cu)
set_target_properties(kernels PROPERTIES CUDA_SEPARABLE_COMPILATION ON)
target_link_libraries(kernels helper)
"""
SCIKIT_BUILD = """\
build-system = { requires = ["scikit-build-core"], build-backend = "scikit_build_core.build" }
project = { name = "tiny-op", version = "1" }
"""
CMAKE_LISTS = """\
cmake_minimum_required(VERSION 3.26)
project(tiny LANGUAGES CXX CUDA)
set(CMAKE_BUILD_WITH_INSTALL_RPATH FALSE)
find_package(Torch REQUIRED)
add_library(fill MODULE fill.cu)
target_link_libraries(fill PRIVATE ${TORCH_LIBRARIES})
set_target_properties(fill PROPERTIES INSTALL_RPATH "$ORIGIN/../torch/lib")
install(TARGETS fill DESTINATION tiny_op)
"""


@pytest.mark.parametrize(
    ("name", "version", "outcome"),
    [
        ("nvidia-cuda-runtime", "13.0.96", "13"),
        ("nvidia-cuda-runtime-cu12", "12.8.90", "12"),
        ("nvidia-cuda-runtime-cu11", "11.7.99", "built for CUDA 11.7"),
        ("pytorch-triton-rocm", "3.0", "none of NVIDIA's"),
    ],
)
def test_torchs_dependencies_give_its_cuda(name, version, outcome):
    files = [LockedFile("torch", "2.0", "", ""), LockedFile(name, version, "", "")]
    if outcome.isdecimal():
        assert cuda_major_of(files) == outcome
    else:
        with pytest.raises(UsageError, match=outcome):
            cuda_major_of(files)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_project_that_looks_for_a_gpu_gets_just_the_architectures_asked_for_or_fails(extension):
    extension.write("setup.py", LOOKS_FOR_A_GPU)
    extension.write("fill.cu", FILL)
    wheel = Path(finish(extension.start_build(*PYTHON, architectures="8.0 9.0+PTX")).stdout.strip())
    assert [str(code) for code in check_wheel(wheel).embedded_architectures.values()] == ["8.0 9.0 PTX 9.0"]
    assert json.loads(member(wheel, "extension_record.json"))["cuda"] in wheel.name.partition(".cu")[2]
    assert finish(extension.verb("reproduce", wheel, "--source", extension.root)).stdout.startswith("reproduced")

    extension.edit("setup.py", "torch.cuda.is_available()", "os.getenv('TINY_BUILD_CUDA')")
    said = extension.failure(*PYTHON, architectures="9.0")
    assert "dropped its CUDA code" in said
    assert check_wheel(extension.follow(said)).embedded_architectures


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_the_toolkit_is_an_ordinary_one_and_a_library_for_one_gpu_keeps_to_it(extension):
    extension.write("setup.py", ORDINARY)
    for name, text in ORDINARY_SOURCES.items():
        extension.write(name, text)
    result = finish(extension.start_build(*PYTHON, architectures="8.0 9.0"))
    report = check_wheel(wheel := Path(result.stdout.strip()))
    assert sorted(map(str, report.embedded_architectures.values())) == ["8.0 9.0", "9.0a"]
    assert "libcuda.so.1" in report.missing_libraries
    assert "chose not to compile spare.cu." in result.stderr
    assert finish(extension.verb("reproduce", wheel, "--source", extension.root)).stdout.startswith("reproduced")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_cmake_project_builds_keeps_its_search_path_and_is_reproduced(extension):
    (extension.root / "setup.py").unlink()
    extension.write("pyproject.toml", SCIKIT_BUILD)
    extension.write("CMakeLists.txt", CMAKE_LISTS)
    extension.write("fill.cu", FILL)
    wheel = extension.build(*PYTHON, architectures="9.0")
    report = check_wheel(wheel)
    assert list(report.search_paths.values()) == [["$ORIGIN/../torch/lib"]]
    assert "-manylinux_2_28_" in wheel.name
    assert finish(extension.verb("reproduce", wheel, "--source", extension.root)).stdout.startswith("reproduced")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_setup_py_may_run_a_cmake_that_it_does_not_declare(extension):
    for name, text in (ORDINARY_SOURCES | {"setup.py": RUNS_CMAKE, "CMakeLists.txt": SEPARABLE}).items():
        extension.write(name, text)
    report = check_wheel(wheel := extension.build(*PYTHON, architectures="9.0"))
    assert list(map(str, report.embedded_architectures.values())) == ["9.0"]
    assert report.search_paths["tiny_op/libkernels.so"] == ["$ORIGIN"]
    assert "Built with cmake" in extension.changes(wheel)


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_project_with_no_cuda_sources_builds_for_a_cuda_torch(extension):
    wheel = extension.build(*PYTHON, architectures="9.0")
    assert ".cu" in wheel.name
    assert str(check_wheel(wheel).declared_architectures) == "none"


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_kernels_that_a_library_compiles_as_it_runs_are_not_taken_as_dropped(extension):
    extension.write("fill.cu", FILL)
    extension.write("answer.cpp", f'const char* for_nvrtc = R"({FILL})";\n')
    assert "chose not to compile" not in finish(extension.start_build(*PYTHON, architectures="9.0")).stderr
    extension.write("spare.cu", "#include <cublas_v2.h>\n__global__ void f() {}\n")
    assert "dropped its CUDA code" in extension.failure(*PYTHON, architectures="9.0")


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_a_real_project_builds_from_its_unmodified_sdist_and_the_same_in_another_home(extension, tmp_path):
    wheel = Path(finish(extension.start_build(*PYTHON, spec="torchdtw==0.4.2", architectures="9.0")).stdout.strip())
    report = check_wheel(wheel)
    assert report.passed
    assert [str(code) for code in report.embedded_architectures.values()] == ["9.0"]
    assert "-cp312-abi3-manylinux_2_28_" in wheel.name
    assert b"Requires-Dist: torch>=2.10\n" in member(wheel, "METADATA")

    (home := tmp_path / "another home").mkdir()
    for name in (".condarc", ".config", ".netrc", ".pip"):  # which lead to the indexes
        (home / name).symlink_to(Path.home() / name)
    (home / "cache").mkdir()
    (home / "cache/downloads").symlink_to(Cache.from_environment().folder("downloads"))
    places = {"HOME": home, "ENGINE_BUILD_CACHE": home / "cache", "ENGINE_COMPILE_CACHE": home / "outputs"}
    assert finish(extension.verb("reproduce", wheel, **places)).stdout.startswith("reproduced")
    shutil.rmtree(home)  # It holds gigabytes.
