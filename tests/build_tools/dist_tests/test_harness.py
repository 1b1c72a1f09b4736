"""dist_tests from end to end, on the real wheel and on copies with a fault planted in them."""

import os
import re
import subprocess
import sys
import uuid
import xml.etree.ElementTree as ET
import zipfile

import psutil
import pytest
from checkout import LOCKS, PINS, PROJECT, ROOT

from build_tools.automation.verbs.image import build
from build_tools.descriptions.derived import python_tag
from build_tools.fetch.environments import choose_lock
from build_tools.making.wheel.build import current_wheel
from build_tools.support.containers.runtime import connect
from build_tools.support.files import sha256_file
from build_tools.support.machine import processor

pytestmark = pytest.mark.slow

OPT = "facebook/opt-125m"
GEMMA = "google/gemma-2-2b"


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    options = ["--nccl=none", "--cuda-archs=none", f"--out={tmp_path_factory.mktemp('wheel')}"]
    command = [sys.executable, "-m", "build_tools", "build_wheel", *options]
    return ROOT / subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


@pytest.fixture
def plant(wheel, tmp_path):
    def plant(member, right, wrong):
        with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(tmp_path / wheel.name, "w") as target:
            text = source.read(member).decode()
            assert right in text, f"{member} has changed: plant this fault anew"
            for info in source.infolist():
                target.writestr(info, text.replace(right, wrong) if info.filename == member else source.read(info))
        return tmp_path / wheel.name

    return plant


@pytest.fixture
def dist_tests(tmp_path):
    """Runs the verb on the CPU with no hub, and returns the process and the JUnit test cases."""

    def run(models, *options):
        env = os.environ | {"TEST_DIST_MODEL": models, "CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1"}
        env |= {"HF_HUB_CACHE": str(tmp_path / "hub"), "ENGINE_JOB_NOTES": str(tmp_path / "notes")}
        # Neither of these may reach the tests.
        env |= {"PYTHONPATH": str(ROOT), "PYTEST_ADDOPTS": "--collect-only"}
        command = [sys.executable, "-m", "build_tools", "dist_tests", f"--reports={tmp_path}"]
        process = subprocess.run([*command, *options], cwd=ROOT, env=env, stdout=subprocess.PIPE, text=True)
        return process, list(ET.parse(tmp_path / "junit.xml").iter("testcase"))

    return run


def test_a_wheel_built_with_other_options_is_tested_as_it_is(wheel, monkeypatch):
    for name in ("ENGINE_NCCL", "TORCH_CUDA_ARCH_LIST"):
        monkeypatch.delenv(name, raising=False)
    built = sha256_file(wheel)
    assert current_wheel(PROJECT, wheel.parent, processor()) == wheel
    assert sha256_file(wheel) == built


def test_a_stand_in_passes_and_is_labelled_everywhere(dist_tests, wheel, tmp_path):
    process, (case,) = dist_tests(GEMMA, "--wheel", wheel)
    assert process.returncode == 0
    for report in (process.stdout, case.findtext("system-out"), (tmp_path / "notes").read_text()):
        assert "stand-in weights, seeded and random (HF_HUB_OFFLINE is set)" in report
    assert "largest difference " in process.stdout
    assert "largest difference " in case.findtext("system-out")


def test_weights_that_are_required_or_unlisted_cannot_be_stood_in_for(dist_tests, wheel):
    process, cases = dist_tests(f"{OPT},org/unlisted", "--wheel", wheel, "--require-weights")
    assert process.returncode == 1
    required, unlisted = (case.find("failure").get("message") for case in cases)
    assert "--require-weights rules out" in required
    assert "lists no stand-in" in unlisted


def test_a_required_gpu_is_not_replaced_by_the_cpu(dist_tests, wheel):
    process, (case,) = dist_tests(GEMMA, "--wheel", wheel, "--require-gpu")
    assert process.returncode == 1
    assert "a GPU is expected" in case.find("failure").get("message")


def test_a_planted_sharding_bug_fails(dist_tests, plant):
    # Every rank adds the bias, so the sum over two ranks holds it twice.
    buggy = plant("engine/layers/linear.py", "bias and group.rank == 0", "bias")
    process, (case,) = dist_tests(OPT, "--wheel", buggy)
    assert process.returncode == 1
    failed = [line for line in case.findtext("failure").splitlines() if line.startswith("FAILED ") and "::" in line]
    assert [line.split("::")[1].split()[0] for line in failed] == [
        "test_two_ranks_match_one",
        "test_ranks_match_transformers[2]",
    ]


def test_a_hung_model_shows_every_ranks_stack_and_the_next_one_runs(dist_tests, plant):
    method = "def all_reduce(self, tensor: Tensor) -> Tensor:\n"
    stall = '        import os, time; print(f"stalled rank {os.getpid()}\\n", end=""); time.sleep(600)\n'
    hanging = plant("engine/distributed/group.py", method, method + stall)
    process, (hung, following) = dist_tests(f"{GEMMA},org/unlisted", "--wheel", hanging, "--timeout=60")
    assert process.returncode == 1
    assert hung.find("failure").get("type") == "timed out"
    log = hung.findtext("failure")
    ranks = [int(pid) for pid in re.findall(r"stalled rank (\d+)", log)]
    assert len(ranks) == log.count(" in all_reduce\n") == 2
    assert not any(map(psutil.pid_exists, ranks))
    assert "lists no stand-in" in following.find("failure").get("message")


@pytest.mark.timeout(1500)
@pytest.mark.usefixtures("container_base")
def test_each_model_runs_in_a_container_that_is_then_removed(dist_tests, wheel):
    tag = f"pinion-test-{uuid.uuid4().hex}"
    with connect() as runtime:
        lock = choose_lock(LOCKS, "test", python_tag(PINS["python"]))
        build(runtime, wheel, target="test", lock=lock, tag=tag, base=None)
        try:
            process, (failed, passed) = dist_tests(f"org/unlisted,{GEMMA}", "--image", tag)
            assert not runtime.client.containers.list(all=True, filters={"ancestor": tag})
        finally:
            runtime.client.images.remove(tag, noprune=True)
    assert process.returncode == 1
    assert "lists no stand-in" in failed.find("failure").get("message")
    assert passed.find("failure") is None
    assert f"in a container of {tag}" in passed.findtext("system-out")
    assert "stand-in weights" in passed.findtext("system-out")
