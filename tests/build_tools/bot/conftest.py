import json

import pytest
from fake_services import FakeBuildkite, FakeGitHub, workflow_environment

from build_tools.__main__ import main
from build_tools.automation.bot import grammar, rest


@pytest.fixture
def github():
    """A pull request whose head, forty `a`s, was pushed an hour ago."""
    with FakeGitHub() as service:
        service.push("a" * 40)
        service.wait(3600)
        yield service


@pytest.fixture
def buildkite():
    with FakeBuildkite() as service:
        yield service


@pytest.fixture
def waits(monkeypatch):
    """The pauses that the bot asked for, none of which is really made."""
    asked = []
    monkeypatch.setattr(rest, "sleep", asked.append)
    monkeypatch.setattr("build_tools.automation.bot.buildkite.sleep", asked.append)
    return asked


@pytest.fixture
def deliver(github, buildkite, waits, tmp_path, monkeypatch, capsys, caplog):
    """Run the bot on an event and return its exit status. Every run is checked for leaks and loops."""
    path = tmp_path / "event.json"
    for name, value in workflow_environment(github, buildkite, path).items():
        monkeypatch.setenv(name, value)

    def run(event):
        path.write_text(json.dumps(event))
        status = main(["bot"])
        run.log = "".join(capsys.readouterr()) + caplog.text
        for token in (github.token, buildkite.token):
            assert token not in run.log + "".join(github.replies)
        assert not any(grammar.parse(reply) for reply in github.replies)
        return status

    return run
