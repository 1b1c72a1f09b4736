import shutil
import subprocess

import pytest
from sample_wheels import compile_library


@pytest.fixture(scope="session")
def library(tmp_path_factory):
    source = '#include <cstdio>\nint greet() { return puts("hello"); }'
    return compile_library(tmp_path_factory.mktemp("library"), source, "-Wl,-rpath,$ORIGIN").read_bytes()


@pytest.fixture(scope="session")
def cuda_library(tmp_path_factory):
    """Machine code for 8.0, 8.6 and 9.0a and PTX for 9.0, linked as NCCL is: from relocatable device code."""
    if not shutil.which("nvcc"):
        pytest.skip("needs nvcc on PATH")
    folder = tmp_path_factory.mktemp("cuda")
    (folder / "k.cu").write_text('__global__ void k(float* x) { *x = 1; }\nextern "C" int answer() { return 42; }')
    codes = ["compute_80,code=sm_80", "compute_80,code=sm_86", "compute_90a,code=sm_90a", "compute_90,code=compute_90"]
    nvcc = ["nvcc", "-Xcompiler=-fPIC", *(f"-gencode=arch={code}" for code in codes)]
    (folder / "r.cu").write_text("__global__ void r(float* x) { *x = 2; }")
    relocatable = ["nvcc", "-Xcompiler=-fPIC", "-gencode=arch=compute_80,code=sm_80"]
    subprocess.run([*nvcc, "-c", "k.cu"], cwd=folder, check=True)
    subprocess.run([*relocatable, "-dc", "r.cu"], cwd=folder, check=True)
    subprocess.run([*relocatable, "-shared", "k.o", "r.o", "-o", "libk.so"], cwd=folder, check=True)
    return folder / "libk.so"
