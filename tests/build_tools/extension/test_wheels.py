"""A wheel that is delivered works. What has one right answer is put right and recorded, and the rest is refused."""

import subprocess
import sys
import zipfile

import pytest
import torch
from tiny_project import finish, member

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(bool(torch.version.cuda), reason="the indexes here may lack torch's CPU build"),
]

SETUP = """\
import importlib.util, os, subprocess
from setuptools import Extension, setup

include = os.path.dirname(importlib.util.find_spec("torch").origin) + "/include"
{before}
module = Extension("tiny_op._C", ["answer.cpp"], include_dirs=[include], {extension})
setup(name="tiny-op", version="1", packages=["tiny_op"], ext_modules=[module], {setup})
"""
MODULE = """\
{before}
#include <Python.h>
static PyObject* value(PyObject*, PyObject*) {{ return PyLong_FromLong({value}); }}
static PyMethodDef table[] = {{{{"value", value, METH_NOARGS, ""}}, {{}}}};
static PyModuleDef definition = {{PyModuleDef_HEAD_INIT, "_C", nullptr, -1, table}};
PyMODINIT_FUNC PyInit__C() {{ return PyModule_Create(&definition); }}
"""
HELPER = 'subprocess.run("mkdir -p {0} && gcc -shared helper.c -o {0}/libhelper.so", shell=True, check=True)'
PYTHON = "cp3{0}-cp3{0}".format(sys.version_info.minor)  # noqa: UP032


def write(project, value="42", code="", before="", extension="", setup=""):
    project.write("setup.py", SETUP.format(before=before, extension=extension, setup=setup))
    project.write("answer.cpp", MODULE.format(before=code, value=value))
    project.write("helper.c", "int helper(void) { return 40; }\n")


def value(wheel, folder):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
    script = "import torch, tiny_op._C as module; print(module.value())"
    return int(subprocess.check_output([sys.executable, "-c", script], cwd=folder))


def test_wrong_flags_a_forgotten_library_and_a_lost_search_path_are_put_right(extension, tmp_path):
    write(
        extension,
        'helper() + c10::Device("cpu").str().size() - 1',
        '#include <c10/core/Device.h>\nextern "C" int helper();\n#ifdef __AVX2__\n#error native\n#endif',
        HELPER.format("tiny_op/lib"),
        'libraries=["helper"], library_dirs=["tiny_op/lib"], runtime_library_dirs=[os.path.abspath("tiny_op/lib")], '
        'extra_compile_args=["-march=native", "-std=c++14", "-D_GLIBCXX_USE_CXX11_ABI=0"]',
        'package_data={"tiny_op": ["lib/*"]}',
    )
    wheel = extension.build()
    assert value(wheel, tmp_path / "installed") == 42
    for words in ("-march=native", "C++ standard", "CXX11_ABI=1", "Linked libc10.so", "search path $ORIGIN/lib"):
        assert words in extension.changes(wheel)


def test_a_symbol_or_a_library_that_nothing_supplies_is_named(extension):
    code, linked = 'extern "C" int helper();\nlong never_written();', 'libraries=["helper"], library_dirs=["aside"]'
    write(extension, "helper()", code, HELPER.format("aside"), linked)
    assert "needs libhelper.so, which neither" in extension.failure()
    write(extension, "never_written()", code)
    assert "uses never_written(), which nothing" in extension.failure()
    assert not list(extension.root.parent.glob("dist/*.whl"))


def test_a_library_may_come_from_a_dependency_that_is_declared(extension, tmp_path, monkeypatch):
    write(extension)
    subprocess.run(["cc", "-shared", "helper.c", "-o", tmp_path / "libhelper.so"], cwd=extension.root, check=True)
    name = f"tiny_helper_{tmp_path.stat().st_ino}"  # The cache remembers what a name resolved to.
    with zipfile.ZipFile(tmp_path / f"{name}-1-py3-none-any.whl", "w") as archive:
        archive.write(tmp_path / "libhelper.so", "tiny_helper/libhelper.so")
        archive.writestr(f"{name}-1.dist-info/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
        archive.writestr(f"{name}-1.dist-info/WHEEL", "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n")
        archive.writestr(f"{name}-1.dist-info/RECORD", "tiny_helper/libhelper.so,,\n")
    monkeypatch.setenv("PIP_FIND_LINKS", tmp_path.as_uri(), prepend=" ")
    linked = 'libraries=["helper"], library_dirs=["aside"]'
    write(
        extension,
        "helper()",
        'extern "C" int helper();',
        HELPER.format("aside"),
        linked,
        f'install_requires=["{name}"]',
    )
    wheel = extension.build()
    with zipfile.ZipFile(tmp_path / f"{name}-1-py3-none-any.whl") as archive:
        archive.extractall(tmp_path / "installed")
    assert value(wheel, tmp_path / "installed") == 40


@pytest.mark.parametrize(
    ("claimed", "code", "result", "tag"),
    [
        ("cp310-abi3", "#define Py_LIMITED_API 0x030A0000", "42", "cp310-abi3"),
        ("cp310-abi3", "", "42", PYTHON),
        (
            "cp310-abi3",
            '#define Py_LIMITED_API 0x030A0000\nextern "C" int PyGILState_Check();',
            "PyGILState_Check()",
            PYTHON,
        ),
        ("py3-none", "#define Py_LIMITED_API 0x030A0000", "42", PYTHON),
    ],
)
def test_a_tag_stays_only_if_the_modules_honour_it(extension, claimed, code, result, tag):
    before = "from setuptools.command.bdist_wheel import bdist_wheel\n"
    before += f"bdist_wheel.get_tag = lambda self: (*{claimed.split('-')}, 'linux_' + os.uname().machine)"
    write(extension, result, code, before, "py_limited_api=True")
    assert f"-{tag}-manylinux" in extension.build().name


def test_a_stale_limit_on_torch_is_refused_then_overridden_and_a_patch_travels(extension, tmp_path):
    write(extension, before="import pkg_resources", setup='install_requires=["torch<2.5", "six"]')
    extension.write("tiny_op/__init__.py", "from pkg_resources import get_distribution\n")
    (patch := tmp_path / "a fix.patch").write_text("--- /dev/null\n+++ b/tiny_op/added.py\n@@ -0,0 +1 @@\n+added = 1\n")
    said = extension.failure("--patch", patch, status=2)
    assert "runs only with torch<2.5" in said
    wheel = extension.follow(said)
    assert b"torch<2.5" not in member(wheel, "METADATA")
    assert {b"Requires-Dist: six", b"Requires-Dist: setuptools<81"} <= set(member(wheel, "METADATA").splitlines())
    assert "torch<2.5" in extension.changes(wheel)
    assert member(wheel, "added.py") == b"added = 1\n"
    patch.unlink()
    assert finish(extension.verb("reproduce", wheel, "--source", extension.root)).stdout.startswith("reproduced")


def test_the_users_flags_are_added_and_old_sources_still_compile(extension, tmp_path):
    code = """\
#ifndef __OPTIMIZE__
#error slow
#endif
#include <string>
#include <math.h>
using namespace std;
template <class T> T lerp(T share, T from, T to) { return from + share * (to - from); }
std::uint32_t half() {
  const char* text = u8"a";
  std::array<int, 1> one{1};
  return lerp(0.5, 0.0, 20.0) * one[0] * !!text;
}
"""
    write(extension, "half() + A + B + C", code, extension='extra_compile_args=["-std=c++20"]')
    wheel = extension.build("--env", "CXXFLAGS=-DA=2", "--env", "CXXFLAGS=-DB=10", "--env", "CPPFLAGS=-DC=20")
    assert value(wheel, tmp_path / "installed") == 42
