"""A machine's own compiler reads variables and files that the tree does not hold."""

import os
import shutil

import pytest
from checkout import pinned_program, provide_toolchain
from sample_wheels import pinned_compiler
from tiny_project import call, member, record

from build_tools.support.errors import UsageError
from build_tools.support.machine import processor


@pytest.fixture(autouse=True)
def system(project, monkeypatch, tmp_path):
    """This machine's compiler, or where it has none, the pinned one as if it were."""
    monkeypatch.setenv("ENGINE_TOOLCHAIN", "system")
    if not shutil.which("c++"):
        (tmp_path / "bin").mkdir()
        (tmp_path / "bin/objcopy").symlink_to(str(pinned_compiler()).replace("-g++", "-objcopy"))
        monkeypatch.setenv("CXX", str(pinned_compiler()))
        monkeypatch.setenv("PATH", str(tmp_path / "bin"), prepend=os.pathsep)


def test_a_missing_compiler_names_the_pinned_one(project, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UsageError, match="ENGINE_TOOLCHAIN=pinned"):
        project.build()


@pytest.mark.slow
def test_no_flag_variable_or_outside_header_goes_stale_even_behind_ccache(project, monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(pinned_program("ccache").parent), prepend=os.pathsep)
    monkeypatch.setenv("CXX", f"ccache {os.environ.get('CXX', 'c++')}")
    monkeypatch.setenv("CXXFLAGS", "-DTENS=1")
    for value in (1, 2):
        (tmp_path / f"include {value}").mkdir()
        (tmp_path / f"include {value}/ones.h").write_text(f"#define ONES {value}\n")
    monkeypatch.setenv("CPATH", str(tmp_path / "include 1"))
    project.write("csrc/answer.h", "#include <ones.h>\nconstexpr int kAnswer = 10 * TENS + ONES;\n")
    wheel = project.build()
    assert wheel.name.endswith(f"-py3-none-linux_{processor()}.whl")
    assert (call(wheel), record(wheel)["reproducible"]) == (11, False)
    project.build()
    assert "compile" not in project.timings.seconds

    monkeypatch.setenv("CXXFLAGS", "-DTENS=2")
    assert call(project.build()) == 21
    monkeypatch.setenv("CPATH", str(tmp_path / "include 2"))
    assert call(project.build()) == 22
    (tmp_path / "include 2/ones.h").write_text("#define ONES 3\n")
    assert call(project.build()) == 23
    (tmp_path / "include 0").mkdir()
    monkeypatch.setenv("CPATH", str(tmp_path / "include 0"), prepend=os.pathsep)
    assert call(project.build()) == 23
    (tmp_path / "include 0/ones.h").write_text("#define ONES 4\n")
    assert call(project.build()) == 24


@pytest.mark.parametrize(
    ("variable", "counts"),
    [("NVCC_APPEND_FLAGS", True), ("CPLUS_INCLUDE_PATH", True), ("LIBRARY_PATH", True), ("SHLVL", False)],
)
def test_the_cache_key_covers_the_variables_that_compilers_read(project, monkeypatch, variable, counts):
    before = project.inputs().native
    monkeypatch.setenv(variable, "77")
    assert (project.inputs().native != before) == counts


@pytest.mark.slow
def test_an_nvcc_behind_a_wrapper_is_used_with_its_variables(project, tmp_path, monkeypatch):
    provide_toolchain(tmp_path, "9.0", "13")
    wrapper = tmp_path / "wrappers/bin/nvcc"
    wrapper.parent.mkdir(parents=True)
    wrapper.write_text(f'#!/bin/sh\nexec "{tmp_path}/cuda/bin/nvcc" "$@"\n')
    wrapper.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(wrapper.parent.parent))
    first = member(project.build(architectures="9.0"), "libpinion_cuda.so")
    monkeypatch.setenv("NVCC_APPEND_FLAGS", "-lineinfo")
    assert member(project.build(architectures="9.0"), "libpinion_cuda.so") != first
    with pytest.raises(UsageError, match="CUDA 12 was asked for"):
        project.build(architectures="9.0", cuda="12")
