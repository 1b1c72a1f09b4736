import os
import subprocess

import pytest
from checkout import ROOT

from build_tools.automation.ci import RUN_ALL_VARIABLE
from build_tools.automation.ci.table import TABLE, read_table
from build_tools.automation.dist_tests.models import listed_models


class Repository:
    def __init__(self, path):
        self.path = path

    def git(self, *arguments):
        identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
        return subprocess.check_output(["git", *identity, *arguments], cwd=self.path, text=True).strip()

    def write(self, name, text="text\n"):
        (self.path / name).parent.mkdir(parents=True, exist_ok=True)
        (self.path / name).write_text(text)

    def commit(self, *names):
        for name in names:
            self.write(name, f"{name} {os.urandom(4).hex()}\n")
        self.git("add", "--all")
        self.git("commit", "--quiet", "--allow-empty", "--message=Change")
        return self.git("rev-parse", "HEAD")

    def clone(self, path, *options):
        self.git("clone", "--quiet", *options, self.path.as_uri(), path)
        return Repository(path)


@pytest.fixture(autouse=True)
def _outside_any_build(monkeypatch):
    """These tests run on Buildkite too, whose variables describe that build and not theirs."""
    for name in list(os.environ):
        if name.startswith(("BUILDKITE", "GIT_", "TWINE_", RUN_ALL_VARIABLE)):
            monkeypatch.delenv(name)
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", os.devnull)


@pytest.fixture
def repository(tmp_path):
    """A repository with one commit on main."""
    (tmp_path / "origin").mkdir()
    repository = Repository(tmp_path / "origin")
    repository.git("init", "--quiet", "--initial-branch=main")
    repository.write(".gitignore", "/dist/\n/reports/\n__pycache__/\n")
    repository.commit("engine/old.py")
    return repository


@pytest.fixture
def table():
    """The project's own table."""
    return read_table(ROOT / TABLE, listed_models())


@pytest.fixture
def table_of(tmp_path):
    """Read a table that has these steps."""

    def read(steps, models=()):
        queues = '[queues]\ndefault = { name = "cpu" }\ngpu = { name = "gpu", gpu = true }\n'
        (tmp_path / "steps.toml").write_text(f"format_version = 1\n{queues}{steps}")
        return read_table(tmp_path / "steps.toml", models)

    return read
