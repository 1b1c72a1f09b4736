import pytest

from build_tools.automation.ci.changes import Changes
from build_tools.automation.ci.selection import select, select_by_key
from build_tools.support.errors import UsageError

ALWAYS = {"lint", "pins"}


def reasons(table, *files):
    return {step.group: step.reason for step in select(table, Changes("a diff", files))}


def ordinary(table):
    return {step.group for step in table.steps if step.when in ("always", "change")}


@pytest.mark.parametrize(
    ("files", "steps"),
    [
        ([], set()),
        (["README.md", "docs/ci.md"], set()),
        (["build_tools/automation/bot/reply.py"], {"tests"}),
        (["tests/distributed/models.toml"], {"tests", "wheel", "dist", "dist-gpu"}),
        (["docker/Dockerfile", "docs/images.md"], {"tests", "wheel", "image", "slow-tests"}),
    ],
)
def test_a_change_runs_only_what_it_can_affect(table, files, steps):
    assert set(reasons(table, *files)) == ALWAYS | steps


@pytest.mark.parametrize("path", ["engine", "engine/", "engine/*.py", "*/a.py", "engine/loop/a.py"])
def test_a_path_is_a_file_a_pattern_or_a_folder_with_or_without_its_slash(table_of, path):
    step = "[steps.{}]\nrun = 'true'\nminutes = 1\npaths = {}\n"
    table = table_of(step.format("narrow", [path]) + step.format("wide", ["engine/", "engines/"]))
    assert set(reasons(table, "engine/loop/a.py")) == {"narrow", "wide"}
    assert set(reasons(table, "engines/b.py")) == {"wide"}


def test_each_step_says_why_it_runs(table):
    why = reasons(table, "docs/ci.md", "tests/distributed/a.py", "tests/distributed/b.py")
    assert why["lint"] == "it always runs"
    assert why["dist"] == "tests/distributed/a.py and 1 more changed"
    assert why["wheel"].endswith("uses its artifacts")


@pytest.mark.parametrize("file", ["pyproject.toml", "versions.json", "locks/tools.txt", ".buildkite/steps.toml"])
def test_a_change_of_pins_or_steps_runs_everything(table, file):
    why = reasons(table, file)
    assert set(why) == ordinary(table)
    assert why["extras"] == f"{file} changed, which affects every step"


@pytest.mark.parametrize(
    "file", ["setup.py", "build_tools/support/cache.py", "engine.py", "new/docs/a.md", "new/README.md"]
)
def test_a_file_that_no_rule_covers_runs_everything(table, file):
    why = reasons(table, "docs/ci.md", file)
    assert set(why) == ordinary(table)
    assert why["extras"] == f"no rule covers {file}"


def test_a_file_name_cannot_write_its_own_line_in_the_log(table):
    assert reasons(table, "a\n--- \x1b[2J")["extras"] == r"no rule covers 'a\n--- \x1b[2J'"


@pytest.mark.parametrize(
    ("occasion", "added"),
    [
        (None, set()),
        ("nightly", {"compat", "newest-torch", "advisories", "extensions", "slowdown"}),
        ("release", {"second-wheel", "second-arm-wheel", "compare", "publish"}),
    ],
)
def test_nightly_and_release_steps_run_only_then(table, occasion, added):
    steps = select(table, Changes("reason", everything=True, occasion=occasion))
    assert {step.group for step in steps} == ordinary(table) | added


def test_a_named_step_brings_its_inputs_and_a_heading_names_every_model(table):
    assert [step.key for step in select_by_key(table, ["compat", "audit"])] == ["wheel", "audit", "compat"]
    assert "dist-facebook-opt-125m" in [step.key for step in select_by_key(table, ["dist"])]


def test_an_unknown_step_is_answered_with_the_known_ones(table):
    with pytest.raises(UsageError, match=r"no step 'lnt'.*lint, pins"):
        select_by_key(table, ["lnt"])
