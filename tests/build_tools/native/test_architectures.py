import subprocess
import sys

import pytest
from checkout import LOCKS, provide_toolchain

from build_tools.descriptions.target import Architecture, Target, format_architectures, parse_architectures
from build_tools.native.plan import gencode_flags
from build_tools.native.toolchain import pinned_toolchain
from build_tools.support.errors import UsageError


def parsed(text):
    return format_architectures(parse_architectures(text))


@pytest.mark.parametrize(
    "text",
    ["8.0 9.0 12.0", "12.0,8.0, 9.0,", "8.0;9.0a;12.0+PTX", "sm_80 SM_90a compute_120", " 80\t90 Hopper 120\r\n"],
)
def test_every_usual_spelling_gives_one_sorted_list(text):
    assert parsed(text) == "8.0 9.0 12.0"


@pytest.mark.parametrize("text", ["", " ; ", "9", "9.0.1", "Hoper", "none 9.0", "8.0a", "9.0f", "9.0;$(id)", "12"])
def test_anything_else_is_refused(text):
    with pytest.raises(UsageError, match="architecture"):
        parse_architectures(text)


@pytest.mark.parametrize("text", ["7.5 8.0", "Turing"])
def test_an_old_gpu_is_refused_with_the_reason(text):
    with pytest.raises(UsageError, match=r"8\.0 or later"):
        parse_architectures(text, oldest="8.0")


ASK_TORCH = """
import os, sys
from torch.utils.cpp_extension import _get_cuda_arch_flags
for name in sys.argv[1:]:
    os.environ["TORCH_CUDA_ARCH_LIST"] = name
    print(*(flag.rpartition("=")[2] for flag in _get_cuda_arch_flags()))
"""


@pytest.mark.slow
def test_a_generation_means_what_it_means_to_torch():
    names = ["Ampere", "Ampere+Tegra", "Ada", "Hopper", "Blackwell", "Blackwell+Tegra"]
    # That module imports setuptools, which fails in a process that has looked for pip.
    theirs = subprocess.check_output([sys.executable, "-c", ASK_TORCH, *names], text=True).splitlines()
    assert list(map(parsed, names)) == list(map(parsed, theirs))


@pytest.mark.parametrize(
    ("text", "codes"),
    [("9.0", "sm_90a compute_90"), ("12.0 12.0f 10.0a", "sm_100a sm_120f compute_120")],
)
def test_each_architecture_gets_its_own_code_and_the_last_plain_ptx(text, codes):
    flags = gencode_flags(Target("x86_64", "12.9", parse_architectures(text)))
    assert [flag.rpartition("=")[2] for flag in flags] == codes.split()


@pytest.mark.parametrize(
    ("host", "cuda", "architectures", "major"),
    [
        ("x86_64", None, "8.0 12.1a", "12"),
        ("x86_64", "13", "8.0", "13"),
        ("x86_64", None, "9.0 11.0", "13"),
        ("aarch64", None, "9.0", "13"),
    ],
)
def test_cuda_12_is_taken_wherever_it_will_do(host, cuda, architectures, major):
    toolchain = pinned_toolchain(LOCKS.inputs(), host, "aarch64", cuda, parse_architectures(architectures))
    assert toolchain.target.cuda.startswith(f"{major}.")
    assert all("aarch64" in file.filename for file in toolchain.packages["cudart"])


def test_cuda_12_is_refused_for_an_architecture_that_it_lacks():
    with pytest.raises(UsageError, match=r"does not know architecture 11\.0\. Use --cuda 13"):
        pinned_toolchain(LOCKS.inputs(), "x86_64", "x86_64", "12", parse_architectures("11.0"))


@pytest.mark.slow
def test_the_architectures_that_need_cuda_13_are_those_that_only_its_nvcc_lists(tmp_path):
    def known(cuda):
        nvcc = provide_toolchain(tmp_path / cuda, "9.0", cuda).nvcc.program
        listed = subprocess.check_output([nvcc, "--list-gpu-code"], cwd=tmp_path / cuda, text=True).split()
        return {each.plain for each in map(Architecture.parse, listed) if each.major >= 8}

    old, new = known("12"), known("13")
    assert {each for each in old | new if each.needs_cuda_13} == new - old
