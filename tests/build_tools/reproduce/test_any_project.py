"""A project that has a pyproject.toml, its sources and none of our files."""

import re
import sys
import zipfile
from pathlib import Path

import pytest
from checkout import ROOT
from plain_project import plain_project
from release_index import write_wheel
from tiny_project import EXPORT

from build_tools.support.process import run

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The project, in a subfolder, and the wheel of its first commit. The last of three changes the answer."""
    project = plain_project(tmp_path_factory.mktemp("repository") / "our kernels")
    project.write("csrc/answer.cpp", f'{EXPORT} const char* answer() {{ return "answer 42"; }}\n')
    project.git("init", "--quiet", "--template=", "..")
    project.commit()
    out = tmp_path_factory.mktemp("out")
    wheel = Path(tool(project, "build_wheel", "--cuda-archs=none", "--out", out).stdout.strip())
    project.commit()
    project.edit("csrc/answer.cpp", "42", "43")
    project.commit()
    return project, wheel


def tool(project, *words, status=0):
    return project.run(*words, status=status, PYTHONPATH=ROOT)


def test_its_wheel_is_rebuilt_after_it_moved_on_and_another_release_of_the_tool_is_named(built, tmp_path):
    (project, wheel), other = built, tmp_path / built[1].name
    with zipfile.ZipFile(wheel) as given, zipfile.ZipFile(other, "w") as made:
        release = given.read("my_ops/lib/build_record.json").partition(b'"tool": "')[2].partition(b'"')[0]
        for member in given.infolist():
            made.writestr(member, given.read(member).replace(release, b"0.1"))
    result = tool(project, "reproduce", other, status=1)
    assert f"record tool: 0.1 -> {release.decode()}" in result.stdout
    assert "libops.so: the same content" in result.stdout  # which this test has compressed anew
    assert f"made by pinion-build 0.1, and this is {release.decode()}" in result.stderr.partition("error:")[2]
    logs = re.findall(r"(?m)^Log: (.+)$", result.stderr)
    assert {Path(log).is_file() for log in logs} == {True}


def test_its_commits_are_bisected(built, tmp_path):
    project, own = built[0], tmp_path / "own"
    run([sys.executable, "-m", "venv", "--without-pip", own])
    torch = write_wheel(tmp_path, "torch", "2.13.0", {})
    run([sys.executable, "-m", "uv", "pip", "install", "--no-index", f"--python={own}", torch])
    check = "import my_ops; assert b'answer 42' in open(my_ops.__path__[0] + '/lib/libops.so', 'rb').read()"
    options = ["--good=@~2", "--bad=@", f"--python={own}", f"--reports={tmp_path}", "--cuda-archs=none"]
    result = tool(project, "bisect", "--commits", *options, "--", "python", "-c", check)
    assert result.stdout.splitlines()[-1].startswith(project.git("rev-parse", "HEAD"))
