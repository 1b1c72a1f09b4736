"""The shortcuts in compiling change neither the program, nor its bytes from one build to the next, nor its errors."""

import io
import re
import subprocess
import zipfile
from pathlib import Path

import pytest
import traps
from elftools.elf.elffile import ELFFile
from tiny_project import finish

from benchmarks.extension import PROJECTS
from build_tools.audit.declared import record_of
from build_tools.audit.elf import Elf
from build_tools.audit.fatbin import fatbins
from build_tools.fetch.store import Store
from build_tools.fetch.unpacked import conda_prefix
from build_tools.making.extension.workspace import installed

pytestmark = [pytest.mark.slow, pytest.mark.timeout(7200)]

SERIAL = """\
from setuptools import Extension, setup
modules = [Extension(name, [f"{name}.cpp"], extra_compile_args=[f"-B{name}/"]) for name in ("first", "second")]
setup(name="tiny-op", version="1", packages=[], ext_modules=modules)
"""
WITH_TORCH = """\
from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension
modules = [CppExtension("tiny_op._C", ["plain.cpp", "other.cpp"])]
setup(name="tiny-op", version="1", packages=["tiny_op"], ext_modules=modules, cmdclass={"build_ext": BuildExtension})
"""
PLAIN = """\
#include <c10/core/Device.h>
#include <c10/core/ScalarType.h>
#include <torch/csrc/python_headers.h>
bool is_cpu(c10::Device device) { return device.is_cpu(); }
"""
LOADS = "import glob; [torch.ops.load_library(file) for file in glob.glob('*/_*_cuda*.so')]; "
USES = {
    "torchsort": "import torchsort; print(torchsort.soft_rank(x, regularization_strength=0.1).tolist())",
    "torch-scatter": "import torch_scatter; print(torch_scatter.scatter_mean(x, torch.arange(8) % 3, dim=0).tolist())",
    "torch-cluster": LOADS + "print(torch.ops.torch_cluster.knn(x, x, None, None, 3, False, 1).tolist())",
    "torch-spline-conv": (
        "from torch_spline_conv import spline_basis; "
        "print(spline_basis(x, torch.full([3], 5), torch.ones(3, dtype=torch.uint8), 1)[0].tolist())"
    ),
}


def build(extension, *options, **settings):
    """The wheel, and how each file was compiled."""
    ended = finish(extension.start_build(*options, **settings))
    return Path(ended.stdout.strip()), dict(re.findall(r"s\] (\S+): (.*)", ended.stderr))


def program(wheel):
    """Each library's kernels and strong symbols. Which inline functions get a weak one is up to the optimiser."""
    found = {}
    with zipfile.ZipFile(wheel) as archive:
        for name in (name for name in archive.namelist() if name.endswith(".so")):
            content = archive.read(name)
            images = [image for fatbin in fatbins(Elf(io.BytesIO(content))) for image in fatbin.images]
            cubins = [content[content.index(b"\x7fELF", each.offset) : each.offset + each.size] for each in images]
            sections = [section for cubin in cubins for section in ELFFile(io.BytesIO(cubin)).iter_sections()]
            symbols = ELFFile(io.BytesIO(content)).get_section_by_name(".dynsym").iter_symbols()
            found[name] = (
                sorted(section.data() for section in sections if section.name.startswith(".text.")),
                {
                    each.name
                    for each in symbols
                    if each["st_shndx"] != "SHN_UNDEF" and each["st_info"]["bind"] == "STB_GLOBAL"
                },
            )
    return found


def result(wheel, use):
    recipe, store = record_of(wheel).extension, Store()
    python = conda_prefix(store, "python", recipe.python) / "bin/python"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder := wheel.with_suffix(""))
    code = f"import torch; torch.manual_seed(0); x = torch.rand(8, 3)\n{use}"
    variables = {"PYTHONPATH": str(installed(recipe.torch, python, store))}
    return subprocess.check_output([python, "-B", "-c", code], cwd=folder, env=variables, text=True)


def same_both_ways(extension, use, spec=None):
    options = ("--python=3.12", "--env=NVCC_APPEND_FLAGS=--no-compress")
    fast, routes = build(extension, *options, "--out=fast", spec=spec, architectures="9.0")
    plain, plain_routes = build(extension, *options, "--out=plain", "--as-written", spec=spec, architectures="9.0")
    assert {route.partition(",")[0] for route in routes.values()} == {"pruned"}
    assert {route.partition(",")[0] for route in plain_routes.values()} == {"as written"}
    assert [record_of(wheel).extension.choices.as_written for wheel in (fast, plain)] == [False, True]
    assert any(kernels for kernels, _ in program(fast).values())
    assert program(fast) == program(plain)
    printed = result(fast, use)
    assert printed == result(plain, use)
    return printed


@pytest.mark.parametrize("spec", PROJECTS)
def test_a_real_project_is_the_same_program_both_ways(extension, spec):
    assert same_both_ways(extension, USES[spec.partition("==")[0]], spec).startswith("[[")


def test_files_that_need_more_than_it_seems_are_the_same_program_both_ways(extension):
    for name, text in (traps.SOURCES | {"setup.py": traps.SETUP}).items():
        extension.write(name, text)
    assert same_both_ways(extension, traps.USE) == traps.RESULT


def test_a_file_is_compiled_once_for_every_python_and_its_error_is_shown_once(extension):
    for name, text in {"setup.py": WITH_TORCH, "plain.cpp": PLAIN, "other.cpp": "int other;\n"}.items():
        extension.write(name, text)
    settings = {"architectures": "9.0", "MAX_JOBS": 1}  # The indexes may have torch's CPU build for one Python only.
    assert build(extension, "--python=3.11", **settings)[1] == {"plain.cpp": "pruned", "other.cpp": "whole"}
    extension.write("other.cpp", "int edited;\n")
    shared, routes = build(extension, "--python=3.12", **settings)
    assert routes == {"plain.cpp": "pruned, from the cache", "other.cpp": "whole"}
    assert finish(extension.verb("reproduce", shared, "--source", extension.root)).stdout.startswith("reproduced")

    extension.edit("plain.cpp", "device.is_cpu()", "device.is_abacus()")
    assert "plain.cpp:4:" in extension.failure("--python=3.12", **settings)
    assert (shared.parent / "build_extension.log").read_text().count("has no member named") == 1


def test_a_backend_that_takes_one_file_at_a_time_has_the_others_compiled_meanwhile(extension, tmp_path):
    extension.write("setup.py", SERIAL)
    # The first file's assembler waits for the second's.
    for name, line in (("first", "until [ -e '{}' ]; do sleep 0.1; done"), ("second", "touch '{}'")):
        extension.write(f"{name}.cpp", f"int {name};\n")
        extension.write(f"{name}/as", f'#!/bin/sh\n{line.format(tmp_path / "begun")}\nexec as "$@"\n')
        (extension.root / name / "as").chmod(0o755)
    wheel, routes = build(extension, MAX_JOBS=2)
    assert routes == {"first.cpp": "whole", "second.cpp": "whole, ahead of its turn"}
    alone, _ = build(extension, "--out=alone", MAX_JOBS=1, ENGINE_COMPILE_CACHE=tmp_path / "empty")
    assert wheel.read_bytes() == alone.read_bytes()
