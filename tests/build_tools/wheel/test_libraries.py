"""What [tool.pinion.libraries] declares is what the compilers get."""

import ctypes
import io
import json

import pytest
from checkout import FIRST_RELEASE, ROOT
from tiny_project import EXPORT, call, member, names, record

from build_tools.audit.elf import Elf
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.machine import processor

CPU = 'flags = ["-Wall"]'
CUDA = 'flags = ["--expt-relaxed-constexpr"]'
EXTRA = """
[tool.pinion.libraries.extra]
sources = ["csrc/extra", "third_party/*.cc"]
exclude = ["csrc/extra/tests"]
include-dirs = ["third_party/include"]
defines = ['GREETING="a, $b"']

[[tool.pinion.libraries.extra.overrides]]
sources = ["third_party"]
defines = ["THIRD"]
flags = ["-fno-exceptions"]

[tool.pinion.wheels]"""


def test_a_source_and_a_header_in_a_new_folder_need_no_other_edit(project):
    project.write("csrc/cpu/new/deep/seven.hpp", "constexpr int kSeven = 7;\n")
    project.write("csrc/cpu/new/answer.cpp", f'#include "deep/seven.hpp"\n{EXPORT} int seven() {{ return kSeven; }}\n')
    project.write("csrc/cpu/a plain$one.cpp", "#ifdef __AVX__\n#error\n#endif\n")
    project.write("csrc/cpu/a_avx2.cpp", "#if !defined(__FMA__) || defined(__AVX512F__)\n#error\n#endif\n")
    project.write("csrc/cpu/new/a_avx512.cpp", "#if !defined(__F16C__) || !defined(__AVX512BW__)\n#error\n#endif\n")
    assert call(project.build(), "seven") == 7
    assert len(project.timings.compiled) == (6 if processor() == "x86_64" else 4)


def test_a_define_or_another_library_needs_one_edit_in_pyproject_toml(project):
    project.edit("csrc/answer.h", "42", "VALUE")
    project.edit("pyproject.toml", CPU, 'defines = ["VALUE=6*7+1"]')
    project.edit("pyproject.toml", "\n[tool.pinion.wheels]", EXTRA)
    project.write("third_party/include/third.h", "")
    project.write("third_party/third.cc", "#include <third.h>\n#if !THIRD || __EXCEPTIONS\n#error\n#endif\n")
    project.write("csrc/extra/a.cpp", f"#if THIRD\n#error\n#endif\n{EXPORT} const char* f() {{ return GREETING; }}\n")
    project.write("csrc/extra/tests/main.cpp", "#error\n")
    wheel = project.build()
    assert call(wheel) == 43
    assert b"\0a, $b\0" in member(wheel, "engine/lib/libextra.so")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("csrc/common/helper.cpp", "no library takes csrc/common/helper.cpp"),
        ("csrc/rocm/kernel.hip", "no library takes"),
        ("csrc/cpu/kernel.cu", "compiles only"),
        ("csrc/cuda/plain.c", "compiles only"),
    ],
)
def test_a_source_that_nothing_would_compile_is_an_error(project, name, message):
    project.write(name, "")
    with pytest.raises(UsageError, match=message):
        project.build()


@pytest.mark.parametrize(
    ("new", "message"),
    [
        ('flag = ["-Wall"]', "unknown key 'flag'"),
        ('flags = "-Wall"', "must be a list"),
        ('defines = ["-DX"]', "without -D"),
        ('flags = ["-I/usr/include"]', "include-dirs"),
        ('flags = ["-include", "/opt/x.h"]', "include-dirs"),
        ('flags = ["-idirafter../x"]', "include-dirs"),
        ('link-flags = ["-Wl,-L/opt"]', "include-dirs"),
        ('exclude = ["../x"]', "below the project's root"),
        ('exclude = ["csrc/cpu"]', "nothing to compile"),
        ('wheels = ["cublas"]', "no list in"),
        ('cuda = "false"', "must be true or false"),
        ('wheels = ["nccl"]\nlink = ["libnccl.so.2"]', "Add nvidia-nccl-cu12 to project.dependencies"),
    ],
)
def test_a_mistaken_declaration_is_named(project, new, message):
    project.edit("pyproject.toml", CPU, new)
    with pytest.raises(UsageError, match=message):
        project.build()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("namespace ns { int absent(); }\n@ { return ns::absent(); }", r"no source of the library defines ns::absent"),
        (
            "namespace at { int unstable(); }\n@ {\n return at::unstable(); }",
            r"stable ABI.* at::unstable.*\n.*build_extension",
        ),
        ('extern "C" int aoti_torch_later();\n@ { return aoti_torch_later(); }', "stable ABI.* aoti_torch_later"),
        ("#include <torch/extension.h>\nat::Tensor x;", r"at::Tensor \(csrc/cpu/call.cpp:2\).* torch/extension.h"),
        ("@ { TORCH_CHECK(true); return 0; }", "stable ABI.* TORCH_CHECK"),
        ("#if 0\nat::Tensor x;\n#endif\nnonsense", "^compiling failed"),
    ],
)
def test_a_failure_says_whether_and_where_the_code_leaves_torchs_stable_abi(project, source, message):
    project.write("csrc/cpu/call.cpp", source.replace("@", f"{EXPORT} int f()"))
    with pytest.raises(ToolError, match=message):
        project.build()


@pytest.mark.slow
def test_a_cuda_kernel_in_a_new_folder_calls_cublas_after_one_edit_and_nox_s_pins(project):
    project.edit(
        "pyproject.toml", "\n[tool.pinion.wheels]", '\n[tool.pinion.wheels]\nblas = ["nvidia-cublas-cu12==12.9.1.4"]'
    )
    project.edit("pyproject.toml", CUDA, 'defines = ["PAIR=1,2"]\nwheels = ["blas"]\nlink = ["libcublas.so.12"]')
    project.edit("pyproject.toml", '    "fastapi",', '    "fastapi",\n    "nvidia-cublas-cu12",')
    project.write("csrc/cuda/blas/pair.hpp", "constexpr int kPair[] = {PAIR};\nstatic_assert(kPair[1] == 2);\n")
    source = '#include <cublas_v2.h>\n#include "pair.hpp"\n'
    source += f"{EXPORT} int open_blas(cublasHandle_t* h) {{ return cublasCreate(h); }}"
    project.write("csrc/cuda/blas/handle.cu", source)
    project.run("pins")
    wheel = project.build(architectures="9.0")
    library = Elf(io.BytesIO(member(wheel, "libpinion_cuda.so")))
    assert "libcublas.so.12" in library.dynamic_strings("DT_NEEDED")
    assert library.dynamic_strings("DT_RPATH", "DT_RUNPATH") == ["$ORIGIN/../../nvidia/cublas/lib"]
    assert "nvidia-cublas-cu12" in [each["name"] for each in json.loads(member(wheel, ".cdx.json"))["components"]]


@pytest.mark.slow
def test_the_pins_and_locks_of_the_first_release_still_build_with_their_cuda(project):
    project.git("fetch", "--quiet", ROOT, FIRST_RELEASE)
    project.git("checkout", FIRST_RELEASE, "--", "pyproject.toml", "versions.json", "locks")
    project.run("pins", "--check")
    wheel = project.build("pruned", "9.0")
    assert record(wheel)["cuda"]["version"] == "13.0.88"
    assert {"engine/lib/libpinion_cpu.so", "engine/lib/libpinion_cuda.so"} < names(wheel)


def test_a_librarys_exclude_excuses_no_source_outside_it(project, caplog):
    project.edit("pyproject.toml", CPU, 'exclude = ["**/draft.cpp", "csrc/cpu/gone.cpp"]')
    project.write("csrc/gemm/draft.cpp", "")
    with pytest.raises(UsageError, match="no library takes csrc/gemm/draft"):
        project.build()
    assert "csrc/cpu/gone.cpp, which matches no source" in caplog.text


ASKS_FOR_THE_STREAM = f"""#include <torch/csrc/inductor/aoti_torch/c/shim.h>
{EXPORT} int answer() {{
#ifdef USE_CUDA
  void* stream;
  return 100 + aoti_torch_get_current_cuda_stream(0, &stream);
#else
  return FROM_A_HOST_FLAG;
#endif
}}
"""


@pytest.mark.parametrize("architectures", ["none", "9.0"])
def test_a_cuda_library_with_cpp_files_loads_beside_a_cpu_torch_and_builds_without_gpus(project, architectures):
    import torch

    if torch.version.cuda:
        pytest.skip("needs torch's CPU build")
    project.write("csrc/cuda/host.cpp", ASKS_FOR_THE_STREAM)
    project.edit("pyproject.toml", '"--expt-relaxed-constexpr"', '"--use_fast_math", "-Xcompiler=-DFROM_A_HOST_FLAG=7"')
    library = project.root.parent / "library.so"
    library.write_bytes(member(project.build(architectures=architectures), "libpinion_cuda.so"))
    assert ctypes.CDLL(str(library)).answer() == (7 if architectures == "none" else 101)
