"""Other projects' extensions, built for torch's CPU build."""

import ctypes
import json
import socket
import subprocess
import tarfile
from pathlib import Path

import pytest
import torch
from checkout import PROJECT
from tiny_project import finish, member, names

from build_tools.audit.declared import record_of

TORCH = PROJECT.pins["torch"]
STALLS = """
import time
class Stalls(build_ext):
    def run(self):
        super().run()
        time.sleep(600)
"""
# Places in ccache's files of counters.
DIRECT_HITS, OTHER_HITS = 22, 8

pytestmark = pytest.mark.skipif(bool(torch.version.cuda), reason="the indexes here may lack torch's CPU build")


def built(process):
    return Path(finish(process).stdout.strip())


def answer(wheel):
    (library := wheel.with_suffix(f".{wheel.stat().st_mtime_ns}.so")).write_bytes(member(wheel, ".so"))
    return ctypes.CDLL(str(library)).answer()


def test_a_folder_gives_a_wheel_that_says_what_it_is(extension):
    wheel = built(extension.start_build())
    assert wheel.name.startswith(f"tiny_op-1.0+torch{TORCH}.cpu-cp3")
    assert "-manylinux_2_28_" in wheel.name
    assert f"Requires-Dist: torch>={TORCH.rpartition('.')[0]}\n" in member(wheel, "METADATA").decode()
    assert (answer(wheel), record_of(wheel).extension.torch_version) == (42, f"{TORCH}+cpu")
    assert sorted(path.name for path in extension.root.iterdir()) == ["answer.cpp", "setup.py", "tiny_op"]


@pytest.mark.slow
def test_two_folders_and_compile_caches_give_one_wheel_that_is_then_kept(extension, tmp_path):
    other = type(extension)(extension.copy(tmp_path / "elsewhere/project").root)
    for name in ("build/lib/tiny_op/stale.py", "wheels/SHA256SUMS", "wheels/tiny_op-1+torch2.cpu-a-b-c.whl"):
        other.write(name, "")
    strays = {"CXXFLAGS": "-DTENS=9", "TENS": "9", "TZ": "NPT-5:45", "TMPDIR": other.root.parent}
    first, second = map(built, [extension.start_build(), other.start_build(**strays)])
    assert first.read_bytes() == second.read_bytes()
    assert not any("stale" in name for name in names(first))
    assert "Building" not in finish(extension.start_build()).stderr


def test_a_failure_shows_the_first_error_its_cause_and_the_log(extension):
    extension.write("answer.cpp", '#include "left_out.h"\n')
    said = finish(extension.start_build(), status=1).stderr
    assert "answer.cpp:1:10: fatal error: left_out.h" in said
    assert "git+URL@TAG" in said
    assert "left_out.h" in Path(said.partition("The full log is ")[2].strip()).read_text()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--torch", "1.0.99"], "have no torch 1.0.99"),
        (["--torch", "new"], "not a version"),
        (["--python", "/usr/bin/python3"], "Write it as 3.12"),
        (["--env", "NAME"], "not NAME=VALUE"),
        (["--env", "TORCH_CUDA_ARCH_LIST=8.0"], "come from --cuda-archs"),
        (["--requires", "torch<2"], "builds only with torch<2"),
    ],
)
def test_bad_options_are_refused(extension, options, message):
    assert message in finish(extension.start_build(*options), status=2).stderr


def test_a_name_that_is_also_a_folder_is_not_taken_from_an_index(extension):
    assert "Write ./tiny or tiny==VERSION" in finish(extension.start_build(spec="tiny"), status=2).stderr


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sdist", "index", "git", "folder"])
def test_each_kind_of_source_builds_and_is_reproduced_from_its_record(extension, kind, monkeypatch):
    sdist = extension.root.with_name("links") / "tiny_op-1.0.tar.gz"
    sdist.parent.mkdir()
    with tarfile.open(sdist, "w:gz") as archive:
        archive.add(extension.root, "tiny_op-1.0")
    repository = type(extension)(extension.root.parent)
    repository.write(".gitignore", "/outputs/\n/dist/\n")
    repository.git("init", "--quiet")
    repository.commit()
    repository.git("tag", "v1")
    if kind == "index":
        monkeypatch.setenv("PIP_FIND_LINKS", sdist.parent.as_uri(), prepend=" ")
    url = f"git+{repository.root.as_uri()}@v1#subdirectory=tiny"
    spec = {"sdist": sdist, "index": "tiny-op<2", "git": url, "folder": "./tiny"}[kind]
    wheel = built(extension.start_build("--env", "TENS=7", spec=spec))
    assert answer(wheel) == 72
    repository.git("tag", "--annotate", "v2", "--message", "Later")
    source = ["--source", spec] if kind in ("sdist", "folder") else []
    assert finish(extension.verb("reproduce", wheel, *source)).stdout.startswith("reproduced")
    if kind == "folder":
        assert "--source" in finish(extension.verb("reproduce", wheel), status=2).stderr
        extension.write("answer.cpp", "")
        assert "was built from the source" in finish(extension.verb("reproduce", wheel, *source), status=2).stderr


@pytest.mark.slow
def test_requirements_are_named_when_missing_and_recorded_when_given_or_asked_for(extension):
    extension.edit("setup.py", "import os\n", "import os, six\n")
    assert "imports six. Add it with --requires" in finish(extension.start_build(), status=1).stderr
    extension.edit("setup.py", '    version="1.0",', '    version="1.0",\n    setup_requires=["iniconfig"],')
    wheel = built(extension.start_build("--requires", "six", "-C--build-option=--build-number=7"))
    assert {"six", "iniconfig"} <= {
        file["name"] for file in json.loads(member(wheel, "extension_record.json"))["requirements"]
    }
    assert ".cpu-7-cp3" in wheel.name


@pytest.mark.slow
def test_the_projects_code_has_no_network_or_the_log_says_so(extension):
    with socket.create_server(("127.0.0.1", 0)) as server:
        reach = f"import socket; os.getenv('TINY_FORCE_BUILD'); socket.create_connection({server.getsockname()})"
        extension.edit("setup.py", "import os\n", f"import os\n{reach}\n")
        is_isolated = subprocess.run("unshare --map-current-user --net true", shell=True).returncode == 0
        said = finish(extension.start_build(), status=int(is_isolated)).stderr
    assert ("has no network" in said and "TINY_FORCE_BUILD" in said) if is_isolated else "WITH the network" in said


@pytest.mark.slow
def test_a_killed_build_keeps_its_finished_compilations(extension):
    extension.write("second.cpp", "int second;\n")
    extension.edit("setup.py", "[source]", '[source, "second.cpp"]')
    extension.edit(
        "setup.py",
        "setup(\n",
        "from setuptools.command.build_ext import build_ext\n" + STALLS + "setup(cmdclass={'build_ext': Stalls},\n",
    )
    process = extension.start_build()
    assert any("second.cpp" in line for line in process.stderr)
    process.terminate()
    finish(process, status=130)
    extension.edit("setup.py", "time.sleep(600)", "pass")
    assert answer(built(extension.start_build())) == 42
    statistics = (path.read_text().split() for path in (extension.root.parent / "outputs/ccache").rglob("stats"))
    assert sum(int(counters[DIRECT_HITS]) + int(counters[OTHER_HITS]) for counters in statistics) == 2


@pytest.mark.slow
def test_a_project_that_writes_its_folder_into_the_wheel_is_refused(extension):
    extension.edit("setup.py", "setup(\n", "open('tiny_op/__init__.py', 'w').write(repr(source))\nsetup(\n")
    assert "its build folder into tiny_op/__init__.py" in finish(extension.start_build(), status=1).stderr
