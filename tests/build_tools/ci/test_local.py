"""The local runner, on small steps that are real shell commands."""

import xml.etree.ElementTree as ET

import psutil
import pytest
from filelock import FileLock

from build_tools.automation.ci.local import run_steps
from build_tools.automation.dist_tests.models import Model
from build_tools.support.errors import UsageError


@pytest.fixture
def run(table_of, tmp_path):
    """Run steps given as KEY=TOML, and return the exit status and each step's (verdict, notes) from the JUnit file."""

    def run(conditions=(), **steps):
        text = "".join(f"[steps.{key}]\nminutes = 1\n{fields}\n" for key, fields in steps.items())
        status = run_steps(tmp_path, table_of(text, [Model("a/B"), Model("c", large=True)]).steps, conditions)
        report = {}
        for case in ET.parse(tmp_path / "reports/ci/junit.xml").iter("testcase"):
            verdict = next((child.tag for child in case if child.tag in ("failure", "skipped")), "passed")
            report[case.get("name")] = (verdict, case.findtext("system-out"))
        return status, report

    return run


def test_artifacts_reach_later_steps_and_an_earlier_runs_do_not(run, tmp_path):
    (tmp_path / "dist/ci/wheel").mkdir(parents=True)
    (tmp_path / "dist/ci/wheel/old.whl").write_text("stale\n")
    status, _ = run(wheel="run = 'echo fresh > {out}/new.whl'", audit="run = 'cat {wheel}/*.whl > seen'")
    assert (status, (tmp_path / "seen").read_text()) == (0, "fresh\n")


def test_a_failure_stops_only_the_steps_that_need_it(run):
    status, report = run(wheel="run = 'false; touch {out}/a'", audit="run = 'ls {wheel}'", lint="run = 'true'")
    assert status == 1
    assert [verdict for verdict, _ in report.values()] == ["failure", "skipped", "passed"]
    assert "artifacts of wheel" in report["audit"][1]


def test_what_this_machine_cannot_do_is_not_run_and_never_passed(run, tmp_path, capsys):
    status, report = run(
        gpu="run = 'touch ran'\nqueue = 'gpu'",
        image="run = 'touch ran'\nneeds_container = true",
        publish="run = 'touch ran'\napproval = 'Sure?'",
    )
    assert (status, (tmp_path / "ran").exists()) == (0, False)
    assert report == {
        "gpu": ("skipped", "needs a GPU"),
        "image": ("skipped", "needs Docker or podman"),
        "publish": ("skipped", "runs only on Buildkite"),
    }
    printed = capsys.readouterr().out
    assert (printed.count("not run"), printed.count("passed")) == (3, 0)


@pytest.mark.parametrize(
    ("container", "words", "note"),
    [(True, "build --container\n", ""), (False, "build\n", "on the host, as there is no Docker or podman")],
)
def test_without_docker_the_wheel_is_built_on_the_host(run, tmp_path, container, words, note):
    step = "run = 'echo > words build'\noptions = { container = '--container', buildkite = '--require-weights' }"
    _, report = run(["container"] if container else [], wheel=step)
    assert ((tmp_path / "words").read_text(), report["wheel"]) == (words, ("passed", note))


def test_a_models_step_gets_its_model_and_its_stand_in_is_labelled(run, monkeypatch):
    monkeypatch.setenv("TEST_DIST_MODEL", "someone/else")
    _, report = run(dist="""run = 'echo "stand-in for $TEST_DIST_MODEL" >> "$ENGINE_JOB_NOTES"'\nmodels = 'small'""")
    assert report == {"dist-a-b": ("passed", "stand-in for a/B")}


def test_a_steps_daemon_is_gone_before_the_next_step(run, tmp_path):
    status, _ = run(first="run = 'setsid sleep 600 & echo $! > pid'", second="run = 'test ! -e /proc/$(cat pid)'")
    assert status == 0
    assert not psutil.pid_exists(int((tmp_path / "pid").read_text()))


def test_two_runs_do_not_share_one_checkouts_artifacts(run, tmp_path):
    (tmp_path / "dist/ci").mkdir(parents=True)
    with FileLock(tmp_path / "dist/ci/.lock"), pytest.raises(UsageError, match="another run"):
        run(lint="run = 'true'")
