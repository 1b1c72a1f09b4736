"""The doctor, and the engine's own refusals, on installations that do not fit."""

import json
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import engine
from engine import LLM
from engine.cli import main
from engine.errors import InstallationError
from engine.executor.launch import resolve_device
from engine.installation import build_record
from engine.installation.build_record import BuildRecord, GpuCode
from engine.installation.machine import Gpu, NvidiaDriver, cuda_problems


@pytest.fixture
def record(tmp_path, monkeypatch):
    """Installs a build record with some fields changed."""
    original = build_record.read().raw

    def install(**changes):
        monkeypatch.setattr(build_record, "LIBRARY_DIR", tmp_path)
        (tmp_path / "build_record.json").write_text(json.dumps(original | {"nccl": None} | changes))

    return install


def doctor(capsys):
    status = main(["doctor", "--json"])
    report = json.loads(capsys.readouterr().out)
    assert status == bool(report["problems"])
    return report


def test_a_sound_installation_passes_and_explains_each_choice(capsys):
    report = doctor(capsys)
    assert report["problems"] == []
    assert report["build"] == build_record.read().raw
    assert [candidate["source"] for candidate in report["nccl"]] == ["variable", "bundled", "torch"]
    assert [backend["name"] for backend in report["attention_backends"]] == ["native", "flash-attn", "xformers"]
    assert report["attention_backends"][0]["usable"]
    assert main(["doctor"]) == 0
    assert report["torch"]["version"] in capsys.readouterr().out


@pytest.mark.parametrize("debug", [False, True])
def test_a_debug_build_is_named(record, capsys, debug):
    record(debug=debug)
    main(["doctor"])
    assert ("debug build" in capsys.readouterr().out) == debug


def test_a_torch_that_is_too_old_gets_the_same_words_from_doctor_and_engine(record, capsys, checkpoint):
    record(torch_minimum="99.1")
    (problem,) = doctor(capsys)["problems"]
    assert "too old" in problem
    assert "pip install 'torch>=99.1'" in problem
    with pytest.raises(InstallationError) as caught:
        LLM(checkpoint("llama")[0])
    assert str(caught.value) == problem


def test_a_wheel_for_another_processor_gets_the_same_words_from_doctor_and_engine(record, capsys):
    record(processor=platform.machine())
    assert doctor(capsys)["problems"] == []
    record(processor="riscv64")
    (problem,) = doctor(capsys)["problems"]
    assert f"built for riscv64, and this machine is {platform.machine()}" in problem
    with pytest.raises(InstallationError) as caught:
        resolve_device("cpu")
    assert str(caught.value) == problem


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"format_version": 2}, "newer release"),
        ({"cuda": 1}, "damaged"),
        ({"cuda": {"version": "12.9.86", "architectures": ["9.0x"], "ptx": "9.0"}}, "damaged"),
        ({"cuda": {"version": "twelve", "architectures": ["9.0"], "ptx": "9.0"}}, "damaged"),
    ],
)
def test_an_unreadable_record_is_a_problem(record, capsys, change, message):
    record(**change)
    assert message in doctor(capsys)["problems"][0]


def test_a_truncated_kernel_library_is_a_problem_and_no_bus_error(tmp_path):
    copy = shutil.copytree(Path(engine.__file__).parent, tmp_path / "engine", ignore=shutil.ignore_patterns("libnccl*"))
    os.truncate(copy / "lib" / "libpinion_cpu.so", 20_000)
    run = subprocess.run([sys.executable, "-m", "engine", "doctor"], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 1
    assert any("PROBLEM" in line and "truncated" in line and "Reinstall" in line for line in run.stdout.splitlines())


WHEEL = BuildRecord({}, "2.10", "13.0.88", GpuCode(("8.0", "10.0"), "10.0"), None)


@pytest.mark.parametrize(
    ("driver", "gpu", "torch_cuda", "messages"),
    [
        ((13, 0), (8, 9), "13.0", []),
        ((13, 0), (12, 0), "12.8", []),
        ((13, 0), (8, 0), "13.2", []),
        ((13, 0), (9, 0), "13.0", ["no code for the Card (9.0)"]),
        ((13, 0), (7, 5), "13.0", ["8.0 or later"]),
        ((12, 8), (8, 0), "12.8", ["CUDA mismatch: this wheel was built for CUDA 13.0.88"]),
        ((12, 8), (12, 0), "12.8", ["CUDA mismatch: this wheel was built for CUDA 13.0.88"]),
        ((12, 8), (8, 0), "13.0", ["CUDA mismatch: torch", "CUDA mismatch: this wheel"]),
        ((13, 0), (8, 0), None, ["torch was built without CUDA"]),
    ],
)
def test_the_wheel_is_held_against_driver_gpu_and_torch(driver, gpu, torch_cuda, messages):
    problems = cuda_problems(WHEEL, NvidiaDriver(driver, (Gpu("Card", gpu),) * 2), torch_cuda)
    assert all(message in problem for message, problem in zip(messages, problems, strict=True))


@pytest.mark.parametrize(
    ("driver", "gpu", "torch_cuda", "message"),
    [
        ((12, 0), (8, 0), "12.8", None),
        ((12, 2), (8, 9), "12.6", None),
        ((13, 0), (9, 0), "13.0", None),
        ((13, 0), (9, 0), "12.8", None),
        ((12, 9), (10, 0), "12.8", None),
        ((13, 0), (10, 0), "13.0", None),
        ((12, 8), (10, 0), "12.8", "only PTX for the Card (10.0), and a driver for CUDA 12.8"),
        ((12, 2), (8, 0), "13.0", "CUDA mismatch: torch"),
        ((11, 8), (8, 0), "12.8", "Upgrade it to 525"),
    ],
)
def test_a_cuda_12_wheel_takes_any_driver_from_525_but_its_ptx_does_not(
    record, monkeypatch, capsys, driver, gpu, torch_cuda, message
):
    record(cuda={"version": "12.9.86", "architectures": ["8.0", "9.0"], "ptx": "9.0"})
    monkeypatch.setattr("engine.installation.machine.find_driver", lambda: NvidiaDriver(driver, (Gpu("Card", gpu),)))
    monkeypatch.setattr("torch.version.cuda", torch_cuda)
    if message is None:
        assert resolve_device("auto") == "cuda"
        return
    report = doctor(capsys)
    (problem,) = report["problems"]
    assert message in problem
    assert report["gpus"][0]["has_code"] == ("PTX" not in message)
    with pytest.raises(InstallationError) as caught:
        resolve_device("auto")
    assert str(caught.value) == problem


@pytest.mark.parametrize(
    ("architecture", "gpus"),
    [
        ("8.0", "8.0 8.6 8.9"),
        ("8.6", "8.6 8.9"),
        ("8.7", "8.7"),
        ("9.0a", "9.0"),
        ("10.0", "10.0 10.3"),
        ("10.0a", "10.0"),
        ("10.0f", "10.0 10.3"),
        ("10.1f", "10.1"),
        ("12.0f", "12.0 12.1"),
        ("12.1f", "12.1"),
    ],
)
def test_machine_code_runs_where_its_name_says(architecture, gpus):
    every = [(8, 0), (8, 6), (8, 7), (8, 9), (9, 0), (10, 0), (10, 1), (10, 3), (11, 0), (12, 0), (12, 1)]
    assert " ".join(f"{a}.{b}" for a, b in every if GpuCode((architecture,)).runs_on((a, b))) == gpus


@pytest.mark.parametrize(
    ("driver", "variable", "route"),
    [
        ((12, 0), "", "plain"),
        ((12, 2), "", "plain"),
        ((12, 3), "", "dependent"),
        ((13, 0), "", "dependent"),
        ((13, 0), "plain", "plain"),
        ((12, 3), "dependent", "dependent"),
        ((12, 2), "dependent", None),
        ((13, 0), "1", None),
    ],
)
def test_the_driver_and_the_variable_choose_the_launch_route(monkeypatch, capsys, driver, variable, route):
    # The GPU is too old, so that no kernel library is opened on a driver that is not there.
    monkeypatch.setattr("engine.installation.machine.find_driver", lambda: NvidiaDriver(driver, (Gpu("Card", (7, 5)),)))
    monkeypatch.setenv("ENGINE_CUDA_LAUNCH", variable)
    report = doctor(capsys)
    assert report["cuda_launch"] == route
    assert (f"ENGINE_CUDA_LAUNCH={variable!r}" in report["problems"][-1]) == (route is None)
    main(["doctor"])
    assert (f"{route} route" in capsys.readouterr().out) == (route is not None)


def test_a_driver_that_does_not_start_is_not_taken_for_a_machine_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(
        "engine.installation.machine.find_driver", lambda: NvidiaDriver((13, 0), (), "CUDA_ERROR_SYSTEM_NOT_READY")
    )
    assert "does not start (CUDA_ERROR_SYSTEM_NOT_READY)" in doctor(capsys)["problems"][0]


@pytest.mark.parametrize(
    ("driver", "cause"), [(None, "libcuda.so.1"), (NvidiaDriver((13, 0), ()), "NVIDIA_VISIBLE_DEVICES")]
)
def test_a_cuda_torch_that_finds_no_gpu_says_so_unless_the_cpu_was_asked_for(
    monkeypatch, capsys, caplog, driver, cause
):
    monkeypatch.setattr("engine.installation.machine.find_driver", lambda: driver)
    monkeypatch.setattr("torch.version.cuda", None)
    assert (resolve_device("auto"), caplog.text) == ("cpu", "")
    monkeypatch.setattr("torch.version.cuda", "13.0")
    assert (resolve_device("cpu"), caplog.text) == ("cpu", "")
    assert resolve_device("auto") == "cpu"
    (warning,) = doctor(capsys)["warnings"]
    assert warning.startswith("NO GPU FOUND")
    assert cause in warning
    assert warning in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("cuda", "message"),
    [
        ({"version": "13.0.88", "architectures": ["99.0"], "ptx": "99.0"}, "holds no code for the"),
        ({"version": "99.0.1", "architectures": ["8.0"], "ptx": "8.0"}, "CUDA mismatch"),
    ],
)
def test_a_wheel_for_another_gpu_gets_the_same_words_from_doctor_and_engine(record, capsys, checkpoint, cuda, message):
    record(cuda=cuda)
    (problem,) = doctor(capsys)["problems"]
    assert message in problem
    with pytest.raises(InstallationError) as caught:
        LLM(checkpoint("llama")[0])
    assert str(caught.value) == problem
