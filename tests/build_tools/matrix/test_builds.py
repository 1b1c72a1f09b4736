"""Real builds of one-file projects, against two torches that are each a few small libraries."""

import json
import os
import shutil
import subprocess
import sys
import venv
import xml.etree.ElementTree as ET
import zipfile
import zlib

import pytest
from checkout import ROOT
from small_torch import steady_wheel, torch_files
from tiny_project import finish

pytestmark = pytest.mark.slow

SETUP = """\
import os, torch
from setuptools import Extension, setup
linked = {"libraries": ["c10"], "library_dirs": [os.path.join(torch.__path__[0], "lib")]}
setup(name=%r, version="1", packages=[%r], install_requires=%r, ext_modules=[Extension(%r, ["op.cpp"], **linked)])
"""
TIED = 'namespace c10 { int old(); } extern "C" int answer() { return c10::old(); }\n'
STABLE = 'extern "C" int answer() { return 42; }\n'
LIMITED = """\
#define Py_LIMITED_API 0x030b0000
#include <Python.h>
static PyModuleDef module = {PyModuleDef_HEAD_INIT, "_C"};
PyMODINIT_FUNC PyInit__C() { return PyModule_Create(&module); }
"""
# As torch does when two libraries register one operator.
ONE_OF_TWO = """\
#include <cstdlib>
static int registered = getenv("REGISTERED") ? (abort(), 0) : setenv("REGISTERED", "1", 1);
"""
PYTHON = "{}.{}".format(*sys.version_info)


class Team:
    def __init__(self, folder):
        self.folder, self.links, self.out = folder / "our wheels", folder / "links", folder / "our wheels/dist"
        # The cache remembers each version's hash.
        mark = zlib.crc32(repr(torch_files("")).encode())
        self.torches = [f"0.{minor}.{mark}+cpu" for minor in (1, 2)]
        self.torch_wheels = [steady_wheel(self.links, "torch", each, torch_files(each)) for each in self.torches]

    def project(self, name, code, *requires):
        (self.folder / name / name).mkdir(parents=True, exist_ok=True)
        (self.folder / name / name / "__init__.py").touch()
        (self.folder / name / "op.cpp").write_text(code)
        (self.folder / name / "setup.py").write_text(SETUP % (name, name, list(requires), f"{name}._C"))

    def write(self, torches, pythons=(PYTHON,), **packages):
        entries = "".join(f'[[package]]\nsource = "./{name}"\n{keys}\n' for name, keys in packages.items())
        (self.folder / "wheels.toml").write_text(f"torch = {torches!r}\npython = {list(pythons)!r}\n{entries}")

    def verb(self, *words, status=0, **variables):
        return finish(self.start(*words, **variables), status)

    def start(self, *words, **variables):
        ours = {"PYTHONPATH": ROOT, "PIP_FIND_LINKS": self.links, "ENGINE_COMPILE_CACHE": self.folder / "../outputs"}
        variables = os.environ | {name: str(value) for name, value in (ours | variables).items()}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        command = [sys.executable, "-m", "build_tools", *map(str, words)]
        return subprocess.Popen(command, cwd=self.folder, env=variables, **pipes)

    def cells(self, *options, **settings):
        return json.loads(self.verb("build_matrix", "--json", *options, **settings).stdout)["cells"]

    def lock(self):
        return json.loads((self.folder / "wheels.lock").read_text())


@pytest.fixture
def team(tmp_path):
    return Team(tmp_path)


def test_a_new_torch_goes_from_the_file_to_an_environment(team, tmp_path):
    team.project("tied", TIED, "stable")
    team.project("stable", STABLE)
    packages = {"tied": "test = \"python -c 'import stable, tied; assert tied.__file__'\"", "stable": ""}
    team.write(team.torches[:1], **packages)
    assert [cell["unchecked"] for cell in team.cells()] == [[], ["it has no test"]]
    before = team.lock()

    team.write(team.torches, **packages)
    assert "it lacks ./tied, torch 0.2" in team.verb("build_matrix", "--locked", status=2).stderr
    assert [cell["how"] for cell in team.cells()] == ["kept", "built", "kept", "shared"]
    after = team.lock()
    assert all(before[key].items() <= after[key].items() for key in ("sources", "pythons", "torches", "cells"))
    assert "://" not in json.dumps(after)
    assert str(tmp_path) not in json.dumps(after)

    wheels = sorted(team.out.glob("*.whl"))
    assert len(wheels) == 3
    team.verb("index", tmp_path / "index", *wheels)
    sboms = [json.loads(path.read_text()) for path in tmp_path.glob("index/simple/*/*.whl.cdx.json")]
    assert sorted(each["metadata"]["component"]["name"] for each in sboms) == ["stable", "tied", "tied"]
    venv.create(tmp_path / "env", symlinks=True)
    zipfile.ZipFile(team.torch_wheels[1]).extractall(next(tmp_path.glob("env/lib/*/site-packages")))
    said = team.verb("install", "tied", "--into", tmp_path / "env", "--index", (tmp_path / "index").as_uri())
    old, new = (each.replace("+", ".") for each in team.torches)
    assert said.stdout.split() == [f"stable==1+torch{old}", f"tied==1+torch{new}"]

    # Another machine, as the second of two parallel jobs.
    team.folder = shutil.copytree(team.folder, tmp_path / "other/place", ignore=shutil.ignore_patterns("dist"))
    cells = team.cells("--locked", BUILDKITE_PARALLEL_JOB=1, BUILDKITE_PARALLEL_JOB_COUNT=2)
    assert [(cell["source"], cell["how"]) for cell in cells] == [("./tied", "built")] * 2
    assert "it needs stable, which this run has not built" in cells[0]["unchecked"][0]
    assert [each.read_bytes() for each in sorted(team.folder.glob("dist/*.whl"))] == [
        each.read_bytes() for each in wheels[1:]
    ]
    team.project("tied", TIED + "\n", "stable")
    assert "./tied: it has changed since it was locked" in team.verb("build_matrix", "--locked", status=2).stderr
    assert team.lock() == after


def test_a_failure_stops_no_other_cell_and_the_next_run_does_only_what_is_missing(team):
    team.project("broken", "int f() { return oops; }\n")
    for name in ("unloadable", "untrue", "good"):
        team.project(name, STABLE)
    (team.folder / "unloadable/unloadable/__init__.py").write_text("import undeclared")
    (team.folder / "check.py").write_text("raise ValueError('a wrong answer')")
    team.write(team.torches[:1], broken="", unloadable="", untrue='test = "python check.py"', good="")
    said = team.verb("build_matrix", status=1)
    assert "  build ./good, torch" in said.stderr.partition("== ./")[0]  # the plan, before any cell starts
    table = said.stdout
    for text in ("oops", "No module named 'undeclared'", "its test failed: ValueError: a wrong answer", "1 of 4 cells"):
        assert text in table
    assert "oops" in next(team.out.glob("logs/broken-*-build.log")).read_text()
    assert [len(case.findall("failure")) for case in ET.parse(team.out / "junit.xml").iter("testcase")] == [1, 1, 1, 0]
    assert [wheel.name.partition("-")[0] for wheel in team.out.glob("*.whl")] == ["good"]

    (team.folder / "check.py").write_text("import untrue")
    (team.folder / "fix.patch").write_text(
        "--- a/op.cpp\n+++ b/op.cpp\n@@ -1 +1 @@\n-int f() { return oops; }\n+int f;\n"
    )
    team.write(team.torches[:1], broken='patches = ["fix.patch"]', untrue='test = "python check.py"', good="")
    assert [cell["how"] for cell in team.cells()] == ["built", "built", "kept"]
    (team.folder / "fix.patch").write_text("\n" + (team.folder / "fix.patch").read_text())
    assert "./broken has other patches" in team.verb("build_matrix", "--locked", status=2).stderr
    (team.folder / "wheels.lock").write_text(json.dumps(team.lock() | {"tool": "0.0.1"}))
    assert "it is of pinion-build 0.0.1" in team.verb("build_matrix", "--locked", status=2).stderr


def test_a_package_may_choose_one_of_two_libraries_but_none_may_crash_by_itself(team):
    for name, code in (("twins", ONE_OF_TWO), ("crashing", ONE_OF_TWO.replace('getenv("REGISTERED")', "true"))):
        team.project(name, code)
        setup = team.folder / name / "setup.py"
        setup.write_text(setup.read_text().replace("[Extension(", f'[Extension("{name}._D", ["op.cpp"]), Extension('))
    chooses = "import ctypes, glob; ctypes.CDLL(glob.glob(__path__[0] + '/_D*.so')[0])"
    (team.folder / "twins/twins/__init__.py").write_text(chooses)
    team.write(team.torches[:1], twins="", crashing="")
    twins, crashing = team.cells(status=1)
    assert twins["passed"]
    assert "ends the process that loads it: Aborted" in crashing["error"]


def test_the_cure_of_a_failed_cell_is_a_line_for_the_file(team):
    team.project("asking", STABLE)
    steady_wheel(team.links, "pinion-tests-helper", "1", {"pinion_tests_helper.py": ""})
    setup = team.folder / "asking/setup.py"
    setup.write_text(f"import pinion_tests_helper\n{setup.read_text()}")
    team.write(team.torches[:1], asking="")
    (failed,) = team.cells(status=1)
    team.write(team.torches[:1], asking=failed["error"].partition("Add this to its [[package]]: ")[2])
    assert team.cells()[0]["passed"]


def test_what_a_backend_asks_for_is_locked_too(team, tmp_path):
    team.project("asking", STABLE)
    steady_wheel(team.links, "pinion-tests-helper", "1", {"pinion_tests_helper.py": ""})
    setup = team.folder / "asking/setup.py"
    setup.write_text(setup.read_text().replace("setup(", 'setup(setup_requires=["pinion-tests-helper"], '))
    team.write(team.torches[:1], asking="")
    assert team.verb("build_matrix", "--lock-only").stdout == f"{team.folder}/wheels.lock\n"
    assert not list(team.out.glob("*.whl"))
    assert "pinion_tests_helper-1-py3-none-any.whl" in json.dumps(team.lock())
    team.cells("--locked", "--out", tmp_path / "again")
    (team.folder / "wheels.lock").unlink()
    team.cells()
    assert "pinion_tests_helper-1-py3-none-any.whl" in json.dumps(team.lock())
    assert team.cells()[0]["how"] == "kept"
    assert next(tmp_path.glob("again/*.whl")).read_bytes() == next(team.out.glob("*.whl")).read_bytes()


def test_an_abi3_wheel_from_an_index_serves_two_pythons_and_a_killed_run_goes_on(team):
    team.project("limited", LIMITED)
    setup = team.folder / "limited/setup.py"
    text = setup.read_text().replace("**linked", "py_limited_api=True")
    setup.write_text(text.replace("setup(", 'setup(options={"bdist_wheel": {"py_limited_api": "cp311"}}, '))
    shutil.make_archive(team.links / "pinion_tests_limited-1", "gztar", team.folder, "limited")
    team.project("tied", TIED)
    team.write(team.torches[:1], ["3.11", "3.12"], tied="", limited="test = \"python -c 'import limited._C'\"")
    file = team.folder / "wheels.toml"
    file.write_text(file.read_text().replace("./limited", "pinion-tests-limited"))
    with team.start("build_matrix") as killed:
        next(line for line in killed.stderr if line.startswith("==") and "Python 3.12" in line)
        killed.kill()
    # A later release changes nothing that is locked.
    shutil.copy(team.links / "pinion_tests_limited-1.tar.gz", team.links / "pinion_tests_limited-2.tar.gz")
    cells = team.cells()
    assert [cell["how"] for cell in cells] == ["kept", "built", "kept", "shared"]
    assert [cell["wheel"].split("-")[-2] for cell in cells] == ["cp311", "cp312", "abi3", "abi3"]
    assert team.lock()["sources"]["pinion-tests-limited"]["sdist"] == "pinion_tests_limited-1.tar.gz"
