"""Extensions with CUDA code. torch's CUDA build takes gigabytes, so all that compiles is slow."""

import json
import shutil
from pathlib import Path

import pytest
from tiny_project import finish, member

from build_tools.audit.check import check_wheel
from build_tools.descriptions.locks import LockedFile
from build_tools.making.extension.diagnosis import explain
from build_tools.making.extension.packages import cuda_major_of
from build_tools.making.extension.shim import relative, with_architectures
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


def test_the_projects_architectures_give_way_to_those_asked_for():
    own = ["-O3", "-gencode", "arch=compute_90a,code=sm_90a", "--generate-code=arch=compute_75,code=sm_75", "-t4"]
    assert with_architectures([*own, "-arch", "native", "a.cu"], ["80", "90"], ["90"]) == [
        *("-O3", "a.cu", "-gencode=arch=compute_80,code=sm_80"),
        *("-gencode=arch=compute_90a,code=sm_90a", "-gencode=arch=compute_90a,code=compute_90a"),
    ]


def test_no_compiler_sees_the_builds_folder_and_no_search_path_leads_there():
    words = [
        "-I/w/torch/include",
        "-Wl,-rpath,/w/cuda/lib64",
        "-Wl,-O1,-rpath,$ORIGIN:/w",
        "-L/cache/python/lib",
        "/w/build/w/a.o",
    ]
    places = {"/w": "..", "/cache/python": "../python"}
    assert relative(words, places) == [
        "-I../torch/include",
        "-Wl,-O1,-rpath,$ORIGIN",
        "-L../python/lib",
        "../build/w/a.o",
    ]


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


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("g++: fatal error: Killed signal terminated program cc1plus", "MAX_JOBS=1"),
        ("ninja: error: '/a/b.cpp', needed by '/a/b.o', missing and no known rule", "sources are missing"),
        ('a.cu(3): error: identifier "x" is undefined\na.cu(4): error: second\nRuntimeError: Error compiling', '"x"'),
    ],
)
def test_a_log_is_explained(log, words, tmp_path):
    said = explain(log, tmp_path, killed=False)
    assert words in said
    assert "second" not in said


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
    said = finish(extension.start_build(*PYTHON, architectures="9.0"), status=1).stderr
    assert "dropped its CUDA code" in said
    assert "TINY_BUILD_CUDA" in said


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
