"""Bisecting another project's dependency, and commits."""

import sys

import pytest
from release_index import ReleaseIndex, write_wheel
from tiny_project import CPU_ONLY, TinyProject

from build_tools.__main__ import main
from build_tools.descriptions.locks import Locks
from build_tools.fetch import environments
from build_tools.fetch.settings import pip_settings

# A build backend that hands over the wheel that was committed.
PYPROJECT = '[build-system]\nrequires = []\nbuild-backend = "backend"\nbackend-path = ["."]\n'
BACKEND = """import glob, os, shutil
def build_wheel(out, *_, **__):
    return os.path.basename(shutil.copy(glob.glob("*.whl")[0], out))
"""


@pytest.fixture
def index(tmp_path, monkeypatch):
    index, settings = ReleaseIndex(tmp_path / "index", monkeypatch), pip_settings()
    monkeypatch.setattr(environments, "pip_settings", lambda _: settings)
    monkeypatch.chdir(tmp_path)
    for version in "123":
        index.publish("dep", version)
    (tmp_path / "requirements.txt").write_text("app\n")
    files = {"app.py": "import dep\ndef main(): return dep.VERSION > '1'"}
    files["app-1.dist-info/entry_points.txt"] = "[console_scripts]\napp = app:main\n"
    index.publish("app", "1", files, requires=["dep"])
    return index


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_an_environment_is_copied_with_its_commands_and_left_alone(index, tmp_path, capsys):
    own = environments.create_environment(Locks.own(), tmp_path / "my env")
    own.install("app", "dep==1")
    before = snapshot(own.site_packages)
    assert main(["bisect", "dep", "--good=1", "--bad=3", "--python=my env", "--reports=r", "--", "app"]) == 0
    assert capsys.readouterr().out.endswith("dep==2\n")
    assert snapshot(own.site_packages) == before


@pytest.mark.slow
def test_an_environment_is_made_from_requirements(index, capsys):
    options = ["-r", "requirements.txt", "--python", sys.executable, "--reports=r"]
    assert main(["bisect", "dep", "--good=1", "--bad=2", *options, "--", "app"]) == 0
    assert capsys.readouterr().out.endswith("dep==2\n")


def history(folder, states):
    """A commit for each state of the package, and none that builds for None."""
    project, commits = TinyProject(folder), []
    project.write("pyproject.toml", PYPROJECT)
    project.git("init", "--quiet")
    for state in states:
        project.write("backend.py", BACKEND if state else "")
        write_wheel(folder, "own", "1", {"own.py": f"STATE = {state!r}"})
        project.commit()
        commits.append(project.git("rev-parse", "HEAD"))
    project.write("own.py", "STATE = 'uncommitted'")
    return commits


@pytest.mark.parametrize(
    ("states", "suspects"),
    [
        (["good", None, "good", "bad", "bad"], [3]),
        pytest.param(["good", "bad"], [1], marks=pytest.mark.slow),
        pytest.param(["good", "good", None, "bad"], [2, 3], marks=pytest.mark.slow),
    ],
)
def test_the_first_bad_commit_is_found_and_the_checkout_left_alone(
    index, tmp_path, monkeypatch, capsys, states, suspects
):
    commits = history(tmp_path / "own", states)
    monkeypatch.chdir(tmp_path / "own")
    before = snapshot(tmp_path / "own")
    options = [f"--good={commits[0]}", "--bad=HEAD", "-r../requirements.txt", "--reports=../r"]
    check = "import own, sys; assert (own.STATE, sys.argv[1]) == ('good', '--')"
    status = main(["bisect", "--commits", *options, "--", "python", "-Bc", check, "--"])
    out, err = capsys.readouterr()
    if len(suspects) == 1:
        assert (status, out.splitlines()[-1]) == (0, f"{commits[suspects[0]]} Change")
    else:
        assert (status, f"one of {commits[2]}, {commits[3]}." in err) == (1, True)
    assert snapshot(tmp_path / "own") == before


@pytest.mark.parametrize(("good", "message"), [("HEAD", "must be an ancestor"), ("--help", "has no commit named")])
def test_ends_that_enclose_no_commit_are_refused(tmp_path, monkeypatch, capsys, good, message):
    history(tmp_path, ["good", "bad"])
    monkeypatch.chdir(tmp_path)
    assert main(["bisect", "--commits", f"--good={good}", "--bad=HEAD~", "--", "true"]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_each_commit_of_a_kernel_is_built_with_its_own_tools(tmp_path):
    project = TinyProject.create(tmp_path / "project")
    project.commit()
    project.edit("csrc/answer.h", "42", "43")
    project.commit()
    check = """import ctypes, engine, glob, os, torch
assert ctypes.CDLL(glob.glob(engine.__path__[0] + "/lib/*cpu.so")[0]).answer() == 42"""
    done = project.run("bisect", "--commits", "--good=HEAD~2", "--bad=HEAD", *CPU_ONLY, "--", "python", "-c", check)
    assert done.stdout.splitlines()[-1].startswith(project.git("rev-parse", "HEAD"))
    assert not project.git("status", "--porcelain")
