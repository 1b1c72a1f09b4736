"""The GitHub workflow that runs the bot."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from checkout import ROOT, pinned_program
from fake_services import workflow_environment

WORKFLOWS = sorted([*ROOT.glob(".github/workflows/*"), *ROOT.glob("examples/*/.github/workflows/*")])
WORKFLOW = yaml.load((ROOT / ".github/workflows/ci-command.yml").read_text(), yaml.BaseLoader)
(JOB,) = WORKFLOW["jobs"].values()


def test_actionlint_finds_nothing():
    done = subprocess.run([pinned_program("actionlint"), *WORKFLOWS], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the pinned zizmor needs Python 3.11")
def test_zizmor_finds_nothing():
    zizmor = shutil.which("zizmor", path=f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    options = ["--offline", "--strict-collection", "--persona=pedantic"]
    done = subprocess.run([zizmor, *options, *WORKFLOWS], capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_it_has_the_least_permissions_and_takes_nothing_from_the_pull_request():
    assert WORKFLOW["on"] == {"issue_comment": {"types": ["created"]}}
    assert (WORKFLOW["permissions"], JOB["permissions"]) == ({}, {"contents": "read", "pull-requests": "write"})
    (checkout,) = [step for step in JOB["steps"] if "uses" in step]
    assert re.fullmatch(r"actions/checkout@[0-9a-f]{40}", checkout["uses"])
    assert checkout["with"] == {"persist-credentials": "false"}
    assert "github.event" not in str(JOB["steps"])


def test_it_sets_every_variable_that_the_bots_tests_do(github, buildkite):
    set_by_the_runner = {"GITHUB_EVENT_PATH", "GITHUB_API_URL", "GITHUB_REPOSITORY", "no_proxy"}
    assert set(JOB["steps"][-1]["env"]) == set(workflow_environment(github, buildkite, "")) - set_by_the_runner


@pytest.mark.slow
def test_its_scripts_install_all_that_the_bot_needs(github, buildkite, tmp_path):
    for name in ("build_tools", "locks"):
        shutil.copytree(ROOT / name, tmp_path / name)
    (tmp_path / "event.json").write_text(json.dumps(github.comment("/ci run")))
    install, answer = (step["run"] for step in JOB["steps"] if "run" in step)
    subprocess.run(["bash", "-e", "-c", install], cwd=tmp_path, check=True)
    variables = os.environ | workflow_environment(github, buildkite, tmp_path / "event.json")
    subprocess.run(["bash", "-e", "-c", answer], cwd=tmp_path, env=variables, check=True)
    assert [build["commit"] for build in buildkite.builds] == [github.head]
