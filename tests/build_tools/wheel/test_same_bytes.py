import os
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest
from checkout import LOCKS
from prerequisites import missing
from tiny_project import CPU_ONLY, TinyProject, member, record

from build_tools.fetch.environments import locked_environment
from build_tools.making.wheel.sdist import build_sdist
from build_tools.support.cache import Cache
from build_tools.support.errors import ToolError
from build_tools.support.machine import find_python

_ODD_SETTINGS = {
    "TZ": "Pacific/Kiritimati",
    "LC_ALL": "POSIX",
    "MAX_JOBS": "1",
    "CFLAGS": "-O0",
    "CXXFLAGS": "-O0 -g",
    "LDFLAGS": "-Wl,-rpath,/nowhere",
    "LD_RUN_PATH": "/nowhere",
    "CPATH": "/nowhere",
    "CXX": "false",
    "NVCC_APPEND_FLAGS": "-G",
    "SETUPTOOLS_SCM_PRETEND_VERSION": "9.9.9",
    "PYTHONHASHSEED": "7",
}
# The assertion in libstdc++ holds its header's __FILE__.
_CHECKED_INDEX = """\
#define _GLIBCXX_ASSERTIONS
#include <array>
[[gnu::visibility("default")]] int at(std::array<int, 2>& pair, int index) { return pair[index]; }
"""


def built(project, *arguments, **keywords):
    result = project.run("build_wheel", "--sdist", *arguments, **keywords)
    return [Path(line).read_bytes() for line in result.stdout.splitlines()]


def elsewhere(project, folder, *arguments, **keywords):
    """Build a clone with CRLF line ends, under other settings, sharing nothing that was compiled."""
    clone = folder / "ein Ordner, später"
    project.git("clone", "--quiet", "--config", "core.autocrlf=true", project.root, clone)
    settings = {"ENGINE_BUILD_CACHE": Cache.from_environment().root, **_ODD_SETTINGS, **keywords}
    settings |= {"HOME": folder, "ENGINE_COMPILE_CACHE": folder / "other outputs"}
    return built(TinyProject(clone), *arguments, prefix=["sh", "-c", 'umask 077; exec "$@"', "-"], **settings)


def unpacked(sdist, folder):
    subprocess.run(["tar", "-xf", sdist, "-C", folder], check=True)
    return TinyProject(folder / sdist.name.removesuffix(".tar.gz"))


def test_folder_settings_and_stray_flags_change_neither_the_wheel_nor_the_sdist(project, tmp_path):
    project.git("tag", "v1.2.3")
    assert built(project, *CPU_ONLY) == elsewhere(project, tmp_path, *CPU_ONLY)


def test_the_compilers_own_headers_do_not_name_the_cache(project):
    project.write("csrc/cpu/where.cpp", _CHECKED_INDEX)
    assert b"\0gcc/bin/../" in member(project.build(), "libpinion_cpu.so")


def test_the_sdist_gives_the_same_wheel_and_the_same_sdist(project, tmp_path, clean_build):
    project.write("docs/page.md", "A page\n")
    project.commit()
    project.write("docs/draft.md", "Not committed\n")
    sdist = build_sdist(project.load(), tmp_path)
    with tarfile.open(sdist) as archive:
        assert [Path(name).name for name in archive.getnames() if "/docs/" in name] == ["page.md"]
        assert ".gitignore" in [Path(name).name for name in archive.getnames()]  # These tests copy it.
    subprocess.run([sys.executable, "-m", "twine", "check", "--strict", sdist, project.build()], check=True)
    copy = unpacked(sdist, tmp_path)
    assert clean_build(copy) == project.build().read_bytes()
    assert build_sdist(copy.load(), tmp_path / "again").read_bytes() == sdist.read_bytes()

    copy.write("engine/cli.py", "# edited\n")
    assert record(copy.build())["dirty"]


def test_the_pep_517_route_gives_the_same_wheel(project, tmp_path):
    variables = {"ENGINE_TOOLCHAIN": "pinned", "ENGINE_NCCL": "none", "TORCH_CUDA_ARCH_LIST": "none"}
    variables["ENGINE_COMPILE_CACHE"] = str(tmp_path / "other")
    command = [sys.executable, "-m", "build", "--no-isolation", "--skip-dependency-check", "--outdir", tmp_path / "out"]
    subprocess.run(command, cwd=project.root, env=os.environ | variables, check=True)
    assert next((tmp_path / "out").glob("*.whl")).read_bytes() == project.build().read_bytes()


def test_a_reproducible_build_refuses_another_compressor(project, tmp_path, monkeypatch):
    other = tmp_path / "site" / "zlib_ng-0.1.dist-info"
    other.mkdir(parents=True)
    (other / "METADATA").write_text("Name: zlib-ng\nVersion: 0.1\n")
    monkeypatch.syspath_prepend(other.parent)
    with pytest.raises(ToolError, match=r"zlib-ng 0\.1 is installed"):
        project.build()


@pytest.mark.slow
def test_cuda_code_and_nccl_are_the_same_from_a_cache_in_another_place(project, tmp_path):
    options = ("--nccl", "pruned", "--cuda-archs", "8.0 9.0 12.0")
    first = built(project, *options)
    moved = tmp_path / "a cache"
    moved.mkdir()
    (moved / "downloads").symlink_to(Cache.from_environment().folder("downloads"))
    assert elsewhere(project, tmp_path, *options, ENGINE_BUILD_CACHE=moved) == first


@pytest.mark.slow
@pytest.mark.parametrize("version", ["3.10", "3.13"])
def test_another_python_gives_the_same_bytes(project, tmp_path, version):
    try:
        python = locked_environment(LOCKS, "tools", python=find_python(version)).python
    except ToolError as error:
        missing(str(error))
    assert built(project, *CPU_ONLY) == elsewhere(project, tmp_path, *CPU_ONLY, python=python)


@pytest.mark.slow
def test_an_edit_that_only_one_of_nvccs_passes_sees_is_compiled(project, clean_build):
    project.write("csrc/cuda/later.cuh", "__global__ void later(int* out) { *out = 1; }\n")
    passes = (
        '#ifndef __CUDA_ARCH__\nextern "C" __attribute__((visibility("default"))) int host() { return 1; }\n#endif\n'
        '#if !defined(__CUDA_ARCH__) || __CUDA_ARCH__ == 800\n#include "cuda/later.cuh"\n#endif\n'
    )
    project.write("csrc/cuda/passes.cu", passes)
    project.build(architectures="8.0 9.0")
    for name, old, new in (("passes.cu", "return 1", "return 2"), ("later.cuh", "= 1", "= 2")):
        project.edit(f"csrc/cuda/{name}", old, new)
        wheel = project.build(architectures="8.0 9.0").read_bytes()
        assert project.timings.compiled == ["csrc/cuda/passes.cu"]
    assert wheel == clean_build(project, architectures="8.0 9.0")


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [("--debug",), ("--debug", "--cuda", "13"), ("--arch", "aarch64"), ("--arch", "aarch64", "--cuda", "13")],
    ids=" ".join,
)
def test_each_kind_of_wheel_and_its_symbols_are_the_same_elsewhere(project, tmp_path, options):
    options = (*options, "--nccl", "none", "--cuda-archs", "9.0", "--symbols")
    first = built(project, *options)
    moved = tmp_path / "a cache"
    moved.mkdir()
    (moved / "downloads").symlink_to(Cache.from_environment().folder("downloads"))
    assert elsewhere(project, tmp_path, *options, ENGINE_BUILD_CACHE=moved) == first


def test_the_pinned_toolchain_says_what_it_ignores(project, monkeypatch, caplog):
    for name in ("CXXFLAGS", "CPATH", "NVCC_APPEND_FLAGS"):
        monkeypatch.setenv(name, "-O0")
    project.inputs()
    assert "ignores CPATH, CXXFLAGS, NVCC_APPEND_FLAGS" in caplog.text
