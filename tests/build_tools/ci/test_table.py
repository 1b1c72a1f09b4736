import re
import subprocess
from fnmatch import fnmatchcase

import pytest
from checkout import ROOT

from build_tools.automation.ci.table import TABLE, read_table
from build_tools.automation.dist_tests.models import Model, listed_models
from build_tools.support.errors import UsageError

STEP = '[steps.a]\nrun = "true"\nminutes = 1\n'


def test_three_lines_make_a_step(table_of):
    (step,) = table_of(STEP).steps
    assert (step.key, step.label, step.command([]), step.agents.name, step.paths) == ("a", "a", "true", "cpu", ["*"])


def test_naming_a_steps_folder_is_what_makes_it_an_input(table_of):
    maker, user = table_of("""
        [steps.maker]
        run = "make {out}"
        minutes = 1
        [steps.user]
        run = "use {maker}/*.whl ${home} {}"
        options = { release = "--release", buildkite = "--strict" }
        minutes = 1
    """).steps
    assert (maker.command([]), str(maker.output)) == ("make dist/ci/maker", "dist/ci/maker")
    assert (user.inputs, user.output) == (["maker"], None)
    assert user.command(["release"]) == "use dist/ci/maker/*.whl ${home} {} --release"


def test_a_table_saved_on_windows_reads_the_same(table, tmp_path):
    (tmp_path / "steps.toml").write_text((ROOT / TABLE).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert read_table(tmp_path / "steps.toml", listed_models()) == table


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs the whole checkout")
def test_the_first_releases_table_reads_the_same_under_its_old_names(first_release):
    steps = {step.key: step for step in read_table(first_release.root / TABLE, []).steps}
    assert [key for key, step in steps.items() if step.needs_container] == ["image", "slow-tests"]
    assert steps["wheel"].command([]).endswith("--out dist/ci/wheel")
    assert steps["wheel"].command(["release", "container"]).endswith("/wheel --container --release --nccl pruned")


@pytest.mark.parametrize(
    ("steps", "message"),
    [
        ("[steps.a\n", "at line 5"),
        ("[steps]\na = 1", "steps.a must be a table"),
        ("[steps.a]", "steps.a lacks the key 'run'"),
        (STEP + "path = []", "unknown key 'path'. Did you mean 'paths'?"),
        (STEP + 'paths = "engine/"', "steps.a.paths must be a list"),
        (STEP + 'paths = ["./engine/"]', "paths[0] must be a path from the repository's root"),
        (STEP + r"paths = ['engine\loop']", "must be a path"),
        (STEP.replace("1", "0"), "minutes must be a positive whole number"),
        (STEP.replace("1", "true"), "minutes must be a positive whole number"),
        (STEP.replace("true", " "), "run must be a command"),
        (STEP + 'queue = "tpu"', "queue cannot be 'tpu'. Did you mean 'gpu'?"),
        (STEP + 'when = "weekly"', "when cannot be 'weekly'"),
        (STEP + 'options.docker = "-x"', "cannot be 'docker'"),
        (STEP + "needs_engine = true\nneeds_container = true", "both needs_container and its old name, needs_engine"),
        (STEP + 'options = { container = "-x", engine = "-x" }', "options has both container and its old name"),
        (STEP + "env.JOBS = 2", "env.JOBS must be a text"),
        (STEP + 'models = "small"\nretry = true', "could hide a race"),
        (STEP + 'when = "always"\npaths = ["a"]', "paths have no effect"),
        (STEP.replace("steps.a", 'steps."a b"'), "'a b' cannot be a key"),
        (STEP.replace("true", "use {a}"), "uses {a}, but no step above it"),
        (STEP + STEP.replace(".a", ".b").replace("true", "use {a}"), "uses {a}, but no step above it"),
        (STEP + 'models = "small"', "'a-x-y' cannot be a key"),
    ],
)
def test_a_mistake_is_named_with_its_file(table_of, steps, message):
    with pytest.raises(UsageError, match=rf"steps\.toml.*{re.escape(message)}"):
        table_of(steps, [Model("x/y"), Model("X.Y")])


def test_a_newer_format_is_refused(tmp_path):
    (tmp_path / "steps.toml").write_text("format_version = 2\n")
    with pytest.raises(UsageError, match="newer table"):
        read_table(tmp_path / "steps.toml", [])


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs the whole checkout")
def test_every_folder_that_a_step_watches_exists(table):
    listing = subprocess.check_output(["git", "ls-files", "-co", "--exclude-standard"], cwd=ROOT, text=True)
    patterns = {*table.run_everything, *(pattern for step in table.steps for pattern in step.paths)} - {"*"}
    assert [pattern for pattern in patterns if not fnmatchcase(f"\n{listing}", f"*\n{pattern}*")] == []
