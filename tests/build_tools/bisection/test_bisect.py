"""The bisect verb on a local index. Only the lock and the engine's wheel are replaced, by tiny real ones."""

import json
import os
import subprocess
import sys

import filelock
import pytest
from checkout import ROOT
from release_index import ReleaseIndex, write_wheel

from build_tools.__main__ import main
from build_tools.automation import bisecting
from build_tools.fetch import environments
from build_tools.fetch.settings import pip_settings
from build_tools.support.files import sha256_file

# Records each release that it sees. `exits` maps a release to an exit status, or to "interrupt".
CHECK = """
import json, os, sys, time
import dep, engine, nvidia.nccl

assert engine.ORIGIN == "wheel"
print(dep.VERSION, file=open("seen", "a"), flush=True)
action = json.load(open("exits")).get(dep.VERSION, 0)
if action == "interrupt":
    os.kill(int(sys.argv[1]), 15)
    time.sleep(300)
sys.exit(action)
"""
HANG_ON_TWO = "if grep -q 2 $VIRTUAL_ENV/lib/*/site-packages/dep.py; then sleep 300; fi"


class Project:
    def __init__(self, folder, monkeypatch, capsys):
        self.folder, self.capsys = folder, capsys
        self.journal = folder / "dep" / "trials.json"
        self.index = ReleaseIndex(folder / "index", monkeypatch)
        self.wheel = write_wheel(folder, "pinion-engine", "1", {"engine/__init__.py": "ORIGIN = 'wheel'"})
        files = {"nvidia/nccl/__init__.py": "", "nvidia/nccl/lib/libnccl.so.2": "torch's"}
        locked = self.index.publish("nvidia-nccl-cu12", "9", files)
        (folder / "lock.txt").write_text(f"nvidia-nccl-cu12==9 --hash=sha256:{sha256_file(locked)}\n")
        monkeypatch.setattr(bisecting, "choose_lock", lambda *_: os.path.relpath(folder / "lock", ROOT / "locks"))
        # Asking pip again before each install would take most of these tests' time.
        settings = pip_settings()
        monkeypatch.setattr(environments, "pip_settings", lambda _: settings)
        monkeypatch.chdir(folder)
        (folder / "engine").mkdir()
        (folder / "engine" / "__init__.py").write_text("ORIGIN = 'checkout'")

    def publish(self, *versions):
        for version in versions:
            self.index.publish("dep", version)

    def run(self, words, *command):
        status = main(["bisect", *words.split(), f"--wheel={self.wheel}", f"--reports={self.folder}", "--", *command])
        return status, *self.capsys.readouterr()

    def check(self, words, exits):
        (self.folder / "exits").write_text(json.dumps(exits))
        return self.run(f"dep {words}", "python", "-c", CHECK, str(os.getpid()))

    @property
    def seen(self):
        return (self.folder / "seen").read_text().split()


@pytest.fixture
def project(tmp_path, monkeypatch, capsys):
    return Project(tmp_path, monkeypatch, capsys)


def verdicts(table):
    rows = [line.split() for line in table.splitlines()]
    return {row[1]: " ".join(row[2 : row.index("s") - 1]) for row in rows if row[0].isdigit()}


def test_a_bad_nightly_is_found_past_releases_that_are_skipped(project):
    project.publish("1.0", "1.1.dev20260101", "1.1.dev20260102", "1.1", "2.0")
    project.index.publish("dep", "1.1rc1", requires=["no-such-package"])
    status, out, _ = project.check("--good 1.0 --bad 2.0", {"1.1.dev20260102": 1, "1.1": 125, "2.0": 3})
    assert (status, out.splitlines()[-1]) == (0, "dep==1.1.dev20260102")
    assert verdicts(out) == {
        "1.0": "good",
        "1.1.dev20260101": "good",
        "1.1.dev20260102": "bad",
        "1.1rc1": "will not install",
        "2.0": "bad",
    }
    assert "no-such-package" in (project.folder / "dep" / "1.1rc1.log").read_text()
    assert not (project.folder / "dep" / "environment").exists()


def test_a_skip_at_the_boundary_is_not_passed_off_as_an_answer(project):
    project.publish("1", "2", "3")
    status, out, err = project.check("--good 1 --bad 3", {"2": 125, "3": 1})
    assert status == 1
    assert verdicts(out)["2"] == "skipped"
    assert "dep==" not in out
    assert "one of 2, 3" in err


def test_both_ends_are_confirmed_and_a_corrected_command_is_tried_anew(project):
    project.publish("1", "2")
    assert "program is not found" in project.run("dep --good 1 --bad 2", "pyhton")[2]
    assert "--good 1 was not confirmed: bad" in project.check("--good 1 --bad 2", {"1": 1})[2]
    status, _, err = project.check("--good 1 --bad 2", {})
    assert status == 1
    assert "--bad 2 was not confirmed: good" in err


def test_a_hang_is_bad(project):
    project.publish("1", "2")
    _, out, _ = project.run("dep --good 1 --bad 2 --timeout 1", "sh", "-c", HANG_ON_TWO)
    assert "timed out" in out
    assert out.endswith("dep==2\n")


def test_an_interrupted_run_resumes_without_repeating_a_trial(project):
    project.publish("1", "2", "3")
    with pytest.raises(SystemExit, match="143"):
        project.check("--good 1 --bad 3", {"2": "interrupt", "3": 1})
    assert not (project.folder / "dep" / "environment").exists()
    interrupted = project.journal.read_text()
    project.capsys.readouterr()

    _, out, _ = project.check("--good 1 --bad 3", {"3": 1})
    assert project.seen == ["1", "3", "2", "2"]
    assert verdicts(out) == {"1": "good", "2": "good", "3": "bad"}
    assert not project.journal.exists()

    project.journal.write_text(interrupted)
    assert "--good 1 was not confirmed" in project.run("dep --good 1 --bad 3", "false")[2]


@pytest.mark.parametrize(
    ("text", "message"),
    [("{", "--restart"), ('{"format_version": 1}', "--restart"), ('{"format_version": 2}', "format version 2")],
)
def test_a_damaged_or_newer_journal_is_refused_until_restart(project, text, message):
    project.publish("1", "2")
    project.journal.parent.mkdir()
    project.journal.write_text(text)
    assert message in project.run("dep --good 1 --bad 2", "false")[2]
    assert project.journal.read_text() == text
    assert "not confirmed" in project.run("dep --good 1 --bad 2 --restart", "false")[2]


def test_two_runs_do_not_share_a_folder(project):
    project.publish("1", "2")
    with filelock.FileLock(project.folder / "dep" / "lock"):
        assert "another bisection" in project.run("dep --good 1 --bad 2", "true")[2]


@pytest.mark.slow
def test_nccl_is_named_by_its_variable_and_leaves_torchs_copy_alone(project):
    for version in ("1", "2"):
        project.index.publish("nvidia-nccl-cu12", version, {"nvidia/nccl/lib/libnccl.so.2": version})
    check = """grep -q torch "$VIRTUAL_ENV"/lib/*/site-packages/nvidia/nccl/lib/libnccl.so.2 || exit 125
        [ "$1" = -- ] && grep -q 1 "$ENGINE_NCCL_SO_PATH" """
    _, out, _ = project.run("NVIDIA_nccl.cu12 --good 1 --bad 2", "sh", "-c", check, "sh", "--")
    assert out.endswith("nvidia-nccl-cu12==2\n")


@pytest.mark.slow
def test_the_first_real_nccl_with_nccl_mem_alloc(tmp_path):
    wheel = write_wheel(tmp_path, "pinion-engine", "1", {"engine/__init__.py": ""})
    check = "import ctypes, os; assert not hasattr(ctypes.CDLL(os.environ['ENGINE_NCCL_SO_PATH']), 'ncclMemAlloc')"
    options = ["--good=2.18.3", "--bad=2.20.5", f"--wheel={wheel}", f"--reports={tmp_path}"]
    command = [sys.executable, "-m", "build_tools", "bisect", "nvidia-nccl-cu12", *options, "--", "python", "-c", check]
    out = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout
    assert out.endswith("nvidia-nccl-cu12==2.19.3\n")
