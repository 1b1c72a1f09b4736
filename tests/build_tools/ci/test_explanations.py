"""What a step says of its tests. The real pytest runs them, under the project's own conftest."""

import os
import shlex
import shutil
import sys

import pytest
from checkout import ROOT
from release_index import write_wheel

from build_tools.__main__ import main
from build_tools.automation.ci.local import run_steps
from build_tools.automation.pytest_run import run_pytest
from build_tools.support.isolation import Job, Suite

TESTS = """
from pathlib import Path
from prerequisites import missing

def test_good(): pass

def test_broken(): raise ValueError("<b>no</b> good\\nsecond line")

def test_unsteady():
    first = not Path("ran").exists()
    Path("ran").touch()
    assert not first, "cold start"

def test_container(): missing("needs podman")
"""


@pytest.fixture
def suite(tmp_path, monkeypatch):
    shutil.copy(ROOT / "tests/conftest.py", tmp_path)
    (tmp_path / "test_a.py").write_text(TESTS)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests/support"))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")


@pytest.fixture
def annotations(tmp_path, monkeypatch):
    """Makes this a job of main, whose agent writes down what it is asked."""
    agent = tmp_path / "buildkite-agent"
    agent.write_text('#!/bin/sh\n{ echo "$@"; cat; } >> "$0.log"\n')
    agent.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("BUILDKITE", "true")
    monkeypatch.setenv("BUILDKITE_BRANCH", "main")
    return agent.with_suffix(".log")


def test_the_local_table_names_failed_tests_and_other_errors(suite, table_of, tmp_path, capsys):
    command = f"{shlex.quote(sys.executable)} -m pytest -k"
    steps = {"red": f"{command} broken", "other": "echo error: why; false"}
    table = table_of("".join(f'[steps.{key}]\nminutes = 1\nrun = "{run}"\n' for key, run in steps.items()))
    assert run_steps(tmp_path, table.steps, []) == 1
    red, other = capsys.readouterr().out.splitlines()[2:]
    assert red.endswith("FAILED test_a.py::test_broken: ValueError: <b>no</b> good")
    assert other.endswith("error: why")


def test_a_test_that_would_pass_a_second_time_fails_the_step(suite, tmp_path):
    assert [run_pytest(sys.executable, ["-k", "unsteady"], tmp_path, os.environ) for _ in range(2)] == [1, 0]


def test_on_buildkite_they_are_annotated_as_text_and_a_missing_prerequisite_fails(suite, annotations, tmp_path, capfd):
    assert run_pytest(sys.executable, [], tmp_path, os.environ) == 1
    assert "3 failed, 1 passed" in capfd.readouterr().out
    text = annotations.read_text()
    assert text.startswith("annotate --style=error")
    assert "FAILED test_a.py::test_broken: ValueError: &lt;b&gt;no&lt;/b&gt; good\n" in text
    assert "FAILED test_a.py::test_container" in text
    assert "test_good" not in text


def test_a_stand_in_shows_in_the_result_column_and_on_the_build(annotations, tmp_path, capsys):
    with Suite("dist_tests", tmp_path) as models:
        models.run(Job("a/b", ["sh", "-c", 'echo "stand-in weights, seeded" >> "$ENGINE_JOB_NOTES"'], 60))
    assert "passed on stand-in weights" in capsys.readouterr().out
    assert "--style=warning" in annotations.read_text()
    assert "a/b: stand-in weights" in annotations.read_text()


def test_the_sites_command_gets_the_wheels_of_main_and_never_a_pull_requests(annotations, tmp_path, monkeypatch):
    (tmp_path / "a $(b)").mkdir()
    tags = ("py3-none-linux_x86_64", "py3-none-linux_aarch64")
    words = ["ship", *(str(write_wheel(tmp_path / "a $(b)", "pinion-engine", "1+g0", {}, tag=tag)) for tag in tags)]
    assert main(words) == 0
    assert "CI_INDEX_UPLOAD is not set" in annotations.read_text()
    monkeypatch.setenv("CI_INDEX_UPLOAD", "false | true")
    assert main(words) == 1
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CI_INDEX_UPLOAD", 'mkdir sent; cp "$@" sent')
    monkeypatch.setenv("BUILDKITE_PULL_REQUEST", "7")
    assert (main(words), (tmp_path / "sent").exists()) == (2, False)
    monkeypatch.setenv("BUILDKITE_PULL_REQUEST", "false")
    of_a_tag = write_wheel(tmp_path, "pinion-engine", "1", {}, tag=tags[0])
    assert (main(["ship", str(of_a_tag)]), (tmp_path / "sent").exists()) == (0, False)
    assert (main(words), len(list(tmp_path.glob("sent/*.whl")))) == (0, 2)
