"""What stands between a project and its compilers, and what is made of their errors."""

import pytest

from build_tools.making.extension.diagnosis import explain
from build_tools.making.extension.shim import corrections
from build_tools.making.extension.shim.files import Compilation, Gpus
from build_tools.making.extension.shim.gpus import with_gpus
from build_tools.making.extension.shim.words import normalised, relative, without_search_paths


def nvcc(text):
    return list(normalised(text.split(), is_nvcc=True))


@pytest.mark.parametrize(
    ("own", "chosen", "for_every_file"),
    [
        ("", "8.0 9.0 10.0", "8.0 9.0 10.0"),
        ("-arch native", "8.0 9.0 10.0", "8.0 9.0 10.0"),
        ("-gencode arch=compute_90a,code=sm_90a", "9.0a", "8.0 9.0a 10.0"),
        ("--generate-code=arch=compute_90,code=[compute_90,sm_90]", "9.0 10.0", "8.0 9.0 10.0"),
        ("-arch=sm_90", "9.0 10.0", "8.0 9.0 10.0"),
        ("-arch=compute_90 -code=sm_90", "9.0", "8.0 9.0 10.0"),
        ("-gencode=arch=compute_89,code=sm_89", "8.9", "8.0 9.0 10.0"),
        ("-gencode=arch=compute_70,code=sm_70", "8.0 9.0 10.0", "8.0 9.0 10.0"),
        (" ".join(f"-gencode=arch=compute_{n},code=sm_{n}" for n in (75, 80, 90)), "8.0 9.0 10.0", "8.0 9.0 10.0"),
    ],
)
def test_a_file_is_compiled_for_the_gpus_that_it_is_meant_for(own, chosen, for_every_file):
    for is_forced, wanted in ((False, chosen), (True, for_every_file)):
        gpus = Gpus(["8.0", "9.0", "10.0"], [], ["sm_75", "sm_89"], is_forced)
        codes = [name.replace(".", "") for name in wanted.split()]
        words = [f"-gencode=arch=compute_{code},code=sm_{code}" for code in codes]
        assert with_gpus(nvcc(f"-O3 {own} a.cu"), gpus)[0] == ["-O3", "a.cu", *words]


def test_no_compiler_sees_the_builds_folder_and_no_search_path_leads_there():
    given = "-I/w/include -Wl,-rpath -Wl,/w/lib -Xlinker -rpath -Xlinker lib "
    given += "-Wl,-O1,-rpath,$ORIGIN:/w: -L/cache/python/lib /w/build/w/a.o"
    places = {"/w": "..", "/cache/python": "../python"}
    words = relative(without_search_paths(normalised(given.split(), is_nvcc=False)), places)
    assert " ".join(words) == "-I../include -Wl,-O1,-rpath,$ORIGIN -L../python/lib ../build/w/a.o"


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("-O3 -march=native -D__AVX512__ -mavx2", "-O3"),
        ("-mtune=native -mavx2", "-mavx2"),
        ("-mcpu=native+sve -Xcompiler -march=native", ""),
        ("--compiler-options=-O2,-march=native,-g", "-Xcompiler=-O2,-g"),
        ("-march=haswell -mavx512f", "-march=haswell -mavx512f"),
    ],
)
def test_nothing_is_compiled_for_this_very_processor(given, wanted, tmp_path):
    (tmp_path / "flags").write_text(given)
    for text in (given, f"--options-file {tmp_path}/flags"):
        assert corrections.for_any_processor(nvcc(text)) == wanted.split()


@pytest.mark.parametrize(
    ("given", "wanted"),
    [
        ("", "-std=c++20"),
        ("--std c++14", "-std=c++20"),
        ("-std=gnu++1z -Xcompiler -O2,-std=c++17", "-std=gnu++20 -Xcompiler=-O2,-std=c++20"),
        ("-std=c++23", "-std=c++23"),
    ],
)
def test_the_standard_is_raised_and_never_lowered(given, wanted):
    assert corrections.with_standard(nvcc(given), 20) == wanted.split()


def failed(errors):
    return Compilation("nvcc", "source/a.cu", "", "a.o", 1, [], [], [], errors)


@pytest.mark.parametrize(
    "error",
    [
        "a.cpp:1:2: error: 'x' was not declared",
        'a.cu(3): error: identifier "x" is undefined',
        "nvcc fatal   : Unsupported gpu architecture",
        "ptxas /tmp/a.ptx, line 24; error   : Instruction 'wgmma.fence' not supported",
        "ptxas error   : Entry function uses too much shared data",
        "nvlink error   : Undefined reference to '_Z5twicef' in 'a.o'",
        "a.cpp:(.text+0x0): multiple definition of `f()'; b.o: first defined here",
    ],
)
def test_the_first_real_error_is_shown(error):
    said, probe = f"a.cu(1): warning: first\n{error}\na.cu(4): error: second\n", "probe.c:1:1: fatal error: second\n"
    assert explain(f"{probe}FAILED: a.o\n{said}RuntimeError: Error compiling", []).strip() == error
    assert explain(f"{probe}{said}error: command 'g++' failed", [failed(probe), failed(said)]).strip() == error


@pytest.mark.parametrize(
    ("log", "words"),
    [
        ("ninja: error: '/a/b.cpp', needed by '/a/b.o', missing and no known rule", "sources are missing"),
        ("CMake Error at CMakeLists.txt:3 (find_package):\n  No Marmalade\n\n\n-- second", "No Marmalade"),
        ("probe.c:1:1: fatal error: second\nRuntimeError: needs a newer torch", "needs a newer torch"),
    ],
)
def test_a_log_is_explained(log, words):
    said = explain(log, [])
    assert words in said
    assert "second" not in said
