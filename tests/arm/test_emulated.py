"""The installed Arm wheel under qemu, beside the engine that is installed here. None of this says anything of speed."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from checkout import LOCKS, PROJECT, ROOT

from build_tools.automation.emulation import emulated_python
from build_tools.descriptions.target import parse_architectures
from build_tools.fetch.environments import run_uv
from build_tools.making.wheel.build import build_wheel, start_build
from build_tools.making.wheel.options import BuildOptions
from build_tools.support.machine import processor

pytestmark = [
    pytest.mark.slow,
    pytest.mark.arm,
    pytest.mark.timeout(2400),
    pytest.mark.skipif(processor() != "x86_64", reason="on Arm, every other test is this one"),
]

GENERATE = """
import json, sys
from engine import LLM, SamplingParams
prompts = [{"prompt_token_ids": list(range(3, length))} for length in (4, 20, 41)]
llm = LLM(sys.argv[1], dtype="float32", device="cpu", skip_tokenizer_init=True)
outputs = llm.generate(prompts, SamplingParams(temperature=0, max_tokens=12, ignore_eos=True))
print(json.dumps([list(output.outputs[0].token_ids) for output in outputs]))
"""


@pytest.fixture(scope="module")
def arm_python(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    options = BuildOptions("pinned", "pruned", parse_architectures("9.0"), "aarch64")
    wheel = request.config.getoption("--arm-wheel") or build_wheel(start_build(PROJECT, options), folder)
    return emulated_python(PROJECT, Path(wheel), folder)


def output(python, *arguments, cwd):
    result = subprocess.run([python, *arguments], cwd=cwd, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[-4000:]
    return result.stdout


def test_the_doctor_finds_the_neon_kernels_and_the_bundled_nccl(arm_python, tmp_path):
    report = output(arm_python, "-m", "engine", "doctor", "--json", cwd=tmp_path)
    assert '"neon_dot"' in report
    assert LOCKS.inputs().on("aarch64").nccl.version in report


def test_the_kernels_match_float64(arm_python, tmp_path):
    # The cases that are left out are larger forms of the others, and take minutes when emulated.
    chosen = ["-m", "not gpu and not slow", "-k", "not portable and not many- and not long- and not would_catch"]
    tests = ROOT / "tests/engine/native"
    summary = output(arm_python, "-m", "pytest", "-q", tests, f"--ignore={tests}/test_loader.py", *chosen, cwd=tmp_path)
    assert " passed" in summary


def test_a_tiny_models_tokens_are_those_of_this_machine(arm_python, tmp_path):
    from tiny_models import FAMILIES, save_checkpoint

    model = tmp_path / "model"
    save_checkpoint(FAMILIES["llama"], model)
    here, emulated = (
        json.loads(output(python, "-c", GENERATE, model, cwd=tmp_path)) for python in (sys.executable, arm_python)
    )
    assert emulated == here
    assert len({token for tokens in here for token in tokens}) > 5


@pytest.mark.parametrize("lock", ["bootstrap", "tools", "test-cuda"])
def test_an_arm_machine_finds_a_wheel_for_all_of_a_lock(lock, tmp_path):
    install = ["pip", "install", "--dry-run", f"--target={tmp_path}", f"--python={sys.executable}", "--no-deps"]
    for_arm = ["--python-platform=aarch64-manylinux_2_35", "--only-binary=:all:", "--require-hashes"]
    assert run_uv(LOCKS, *install, *for_arm, "--requirement", LOCKS.path(lock)) == ""
