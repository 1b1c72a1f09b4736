"""From a comment, over HTTP, to the steps of the reviewed commit, with each program in a process of its own."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from checkout import ROOT
from fake_services import FakeBuildkite, FakeGitHub, workflow_environment

STEPS = """
format_version = 1
queues.default.name = "cpu"
steps.wheel = { run = "cp engine/old.py {out}/engine.whl", minutes = 1, paths = ["engine/"] }
steps.audit = { run = "cat {wheel}/*.whl > reports/audited", minutes = 1, paths = ["engine/"] }
steps.kernels = { run = "touch reports/kernels", minutes = 1, paths = ["csrc/"] }
"""


def build_tools(*arguments, cwd, variables):
    command = [sys.executable, "-m", "build_tools", *arguments]
    done = subprocess.run(command, cwd=cwd, env={**os.environ, **variables}, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return done


@pytest.mark.parametrize(
    ("comment", "keys"),
    [
        ("/ci run", ["wheel", "audit"]),
        pytest.param("/CI run  all\r\n", ["wheel", "audit", "kernels"], marks=pytest.mark.slow),
    ],
)
def test_a_comment_runs_the_requested_steps_on_the_reviewed_commit(repository, tmp_path, comment, keys):
    shutil.copytree(ROOT / "build_tools", repository.path / "build_tools")
    repository.write("tests/distributed/models.toml", (ROOT / "tests/distributed/models.toml").read_text())
    repository.write(".buildkite/steps.toml", STEPS)
    repository.commit()
    repository.git("switch", "--quiet", "--create", "topic")
    repository.write("engine/old.py", "reviewed\n")

    with FakeGitHub() as github, FakeBuildkite() as buildkite:
        github.title = '"; touch $HOME/hit #\n'
        github.push(repository.commit())
        github.wait(60)
        event = tmp_path / "event.json"
        event.write_text(json.dumps(github.comment(comment)))
        build_tools("bot", cwd=ROOT, variables=workflow_environment(github, buildkite, event))
    (build,) = buildkite.builds
    repository.commit("engine/old.py", "csrc/pushed_later.cu")

    agent = repository.clone(tmp_path / "agent")
    agent.git("switch", "--quiet", "--detach", build["commit"])
    variables = buildkite.job_environment(build)
    pipeline = build_tools("ci", "--dry-run", cwd=agent.path, variables=variables)
    local = build_tools("ci", cwd=agent.path, variables=variables)

    assert build["message"] == f"#7 {github.title}"
    assert [step["key"] for step in json.loads(pipeline.stdout)["steps"]] == keys
    assert pipeline.stderr.count(" because ") == len(keys)
    assert [line.split()[0] for line in local.stdout.splitlines() if " passed " in line] == keys
    assert (agent.path / "reports/audited").read_text() == "reviewed\n"
