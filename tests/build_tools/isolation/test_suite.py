import argparse
import itertools
import sys
import xml.etree.ElementTree as ET

import pytest
from checkout import ROOT

from build_tools.arguments.values import seconds
from build_tools.support.errors import UsageError
from build_tools.support.isolation import Job, Status, Suite, gpu

GIB = 1 << 30


def test_the_job_after_a_hang_runs_and_every_outcome_is_reported(tmp_path, capsys):
    with Suite("demo", tmp_path) as suite:
        suite.run(Job("hangs", ["sleep", "300"], 0.1))
        suite.run(Job("org/model", ["true"], 60, notes=("stand-in [bold]<&>",)))
        suite.run(Job("org model", ["sh", "-c", r"printf '\033[31mred\000\377'; exit 3"], 60))
        suite.skip("gpu", "no GPU")
    assert suite.exit_status == 1

    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()[2:]]
    starts = ("hangs timed out", "org/model passed", "org model failed (exit 3)", "gpu not run no GPU")
    assert all(row.startswith(start) for row, start in zip(rows, starts, strict=True))
    assert rows[1].endswith("stand-in [bold]<&>")
    assert len(list(tmp_path.glob("*.log"))) == 3

    report = ET.parse(tmp_path / "junit.xml").find("testsuite")
    assert [report.get(key) for key in ("tests", "failures", "skipped")] == ["4", "2", "1"]
    hangs, passes, fails, skipped = report
    assert hangs.find("failure").get("type") == "timed out"
    assert passes.find("failure") is None
    assert passes.find("properties/property").get("value") == "stand-in [bold]<&>"
    assert fails.find("failure").text == "red\ufffd\ufffd"
    assert "no GPU" in skipped.find("skipped").get("message")


def test_a_job_that_is_not_run_is_not_a_failure(tmp_path):
    with Suite("demo", tmp_path) as suite:
        suite.skip("gpu", "no GPU")
    assert suite.exit_status == 0


def test_an_earlier_report_does_not_outlive_a_run_that_broke_off(tmp_path):
    (tmp_path / "junit.xml").write_text("all passed")
    with pytest.raises(RuntimeError), Suite("demo", tmp_path):
        raise RuntimeError
    assert not (tmp_path / "junit.xml").exists()


def test_a_report_folder_that_cannot_be_made_is_refused(tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UsageError, match="cannot write reports"), Suite("demo", tmp_path / "file"):
        pass


def test_the_next_job_waits_for_gpu_memory(tmp_path, monkeypatch):
    readings = [GIB, 9 * GIB, 5 * GIB, GIB + 4096]

    def used_memory():
        assert not (tmp_path / "started").exists()
        return {"GPU-0": readings.pop(0)}

    monkeypatch.setattr(gpu, "used_memory", used_memory)
    with Suite("demo", tmp_path) as suite:
        suite.run(Job("first", ["true"], 60, uses_gpu=True))
        suite.run(Job("second", ["touch", tmp_path / "started"], 60, uses_gpu=True))
    assert not readings
    assert suite.exit_status == 0


def test_the_first_job_does_not_wait_for_another_programs_gpu_memory(tmp_path, monkeypatch):
    growing = itertools.count(GIB, GIB)
    monkeypatch.setattr(gpu, "used_memory", lambda: {"GPU-0": next(growing)})
    with Suite("demo", tmp_path, gpu_timeout=0.1) as suite:
        assert suite.run(Job("first", ["true"], 60, uses_gpu=True)).status is Status.PASSED


def test_a_job_does_not_start_while_gpu_memory_stays_held(tmp_path, monkeypatch):
    monkeypatch.setattr(gpu, "used_memory", lambda: {"GPU-0": 3 * GIB if (tmp_path / "leak").exists() else GIB})
    with Suite("demo", tmp_path, gpu_timeout=0.1) as suite:
        suite.run(Job("leaks", ["touch", tmp_path / "leak"], 60, uses_gpu=True))
        blocked = suite.run(Job("blocked", ["touch", tmp_path / "started"], 60, uses_gpu=True))
        assert suite.run(Job("needs no GPU", ["true"], 60)).status is Status.PASSED
    assert blocked.status is Status.FAILED
    assert "2048 MiB" in blocked.notes[0]
    assert not (tmp_path / "started").exists()


@pytest.mark.gpu
def test_memory_of_a_killed_daemon_is_seen_and_comes_back(tmp_path):
    holder = "import time, torch; x = torch.ones(1 << 30, device='cuda'); open('held', 'w'); time.sleep(300)"
    reader = "from build_tools.support.isolation import gpu, pass_on\n"
    reader += "pass_on([sum(gpu.used_memory().values())], failed=False)"
    script = '(cd "$1"; setsid "$0" -c "$2") & until [ -e "$1/held" ]; do sleep 0.1; done; "$0" -c "$3"'
    with Suite("demo", tmp_path) as suite:
        command = ["sh", "-c", script, sys.executable, tmp_path, holder, reader]
        during = suite.run(Job("holds", command, 300, cwd=ROOT, uses_gpu=True))
        after = suite.run(Job("next", [sys.executable, "-c", reader], 300, cwd=ROOT, uses_gpu=True))
    assert int(during.notes[0]) - int(after.notes[0]) >= 4 * GIB


@pytest.mark.parametrize("text", ["0", "-1", "nan", "inf", "1e12", "ten", ""])
def test_a_senseless_timeout_is_refused(text):
    with pytest.raises(argparse.ArgumentTypeError, match="seconds"):
        seconds(text)
