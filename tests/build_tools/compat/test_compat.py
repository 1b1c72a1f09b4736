import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
from checkout import LOCKS, PINS
from release_index import ReleaseIndex, write_wheel

from build_tools.__main__ import main
from build_tools.automation.newest import newest_requirement
from build_tools.automation.verbs.compat import NEWEST_PYTHON, Pair, choose_pairs
from build_tools.fetch.environments import create_environment
from build_tools.support.errors import UsageError
from build_tools.support.machine import find_python


@pytest.fixture
def index(tmp_path, monkeypatch):
    index = ReleaseIndex(tmp_path / "index", monkeypatch)
    for version in ("2.9.0", "2.10.0", "2.11.0rc1"):
        index.publish("torch", version)
    return index


def test_the_default_pairs_are_the_ends_of_the_declared_ranges():
    pins = PINS
    oldest, newest = choose_pairs(pins, None, None)
    assert f">={oldest.python}" == pins.project["requires-python"]
    assert f"torch>={oldest.torch}" in pins.project["dependencies"]
    assert newest == Pair(NEWEST_PYTHON, "newest", may_lag=True)
    assert choose_pairs(pins, "3.12", None) == [Pair("3.12", pins["torch"])]
    assert choose_pairs(pins, None, "oldest") == [Pair(NEWEST_PYTHON, oldest.torch)]


def test_the_newest_final_release_is_asked_for_by_version(index, tmp_path):
    assert newest_requirement("torch", create_environment(LOCKS, tmp_path / "env").python) == ("torch==2.10.0", ())


def test_a_release_with_no_wheel_for_this_python_is_reported(index, tmp_path):
    index.publish("torch", "3.0", tag="cp399-cp399-linux_x86_64")
    _, (note,) = newest_requirement("torch", create_environment(LOCKS, tmp_path / "env").python)
    assert "NOT the newest torch, which is 3.0: pip found no wheel" in note


def test_asking_for_the_newest_torch_fails_and_says_what_held_it_back(index, tmp_path, monkeypatch, capsys):
    (tmp_path / "constraints.txt").write_text("torch<2.10\n")
    monkeypatch.setenv("PIP_CONSTRAINT", str(tmp_path / "constraints.txt"))
    wheel = write_wheel(tmp_path, "pinion-engine", "1", {})
    python = "{}.{}".format(*sys.version_info)
    assert main(["compat", f"--python={python}", "--torch=newest", f"--wheel={wheel}", f"--reports={tmp_path}"]) == 1
    assert "NOT the newest torch, which is 2.10.0: pip's settings constrain it to torch<2.10" in capsys.readouterr().out
    assert not list(tmp_path.glob("*install.log"))


@pytest.mark.parametrize(
    ("option", "message"),
    [("--python=3.9", "needs Python"), ("--torch=2.9", "needs torch"), ("--torch=2.99", "no torch 2.99. Newest: 2.9")],
)
def test_an_impossible_pair_is_refused_before_any_work(index, tmp_path, capsys, option, message):
    wheel = write_wheel(tmp_path, "pinion-engine", "1", {})
    python = [] if option.startswith("--python") else ["--python={}.{}".format(*sys.version_info)]
    assert main(["compat", *python, option, f"--wheel={wheel}", f"--reports={tmp_path}"]) == 2
    assert message in capsys.readouterr().err


def test_a_failed_install_runs_no_test(index, tmp_path):
    wheel = write_wheel(tmp_path, "pinion-engine", "1", {}, requires=["no-such-package"])
    python = "{}.{}".format(*sys.version_info)
    assert main(["compat", f"--python={python}", "--torch=2.10", f"--wheel={wheel}", f"--reports={tmp_path}"]) == 1
    install, tests = ET.parse(tmp_path / "junit.xml").iter("testcase")
    assert install.find("failure") is not None
    assert tests.find("skipped") is not None


def test_a_shim_that_does_not_work_is_passed_over(tmp_path, monkeypatch):
    def program(path, script):
        path.parent.mkdir(parents=True)
        path.write_text(f"#!/bin/sh\n{script}\n")
        path.chmod(0o755)
        return path

    program(tmp_path / "shims" / "python3.99", "exit 127")
    monkeypatch.setenv("PATH", str(tmp_path / "shims"))
    monkeypatch.setenv("PYENV_ROOT", str(tmp_path))
    with pytest.raises(UsageError, match=r"Python 3\.99 is not on PATH"):
        find_python("3.99")
    installed = program(Path(tmp_path, "versions", "3.99.1", "bin", "python3.99"), "echo 3.99")
    assert find_python("3.99") == installed
