import functools
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from engine.errors import ConfigError, EngineError, InstallationError
from engine.native import loader, ops

# Each path, and the flag by which Linux names what it needs.
BEST_FIRST = {
    "amx": "amx_int8",
    "avx512_bf16": "avx512_bf16",
    "avx512_vnni": "avx512_vnni",
    "avx512": "avx512bw",
    "avx2_vnni": "avx_vnni",
    "avx2": "avx2",
    "neon_dot": "asimddp",
    "neon": "asimd",
}


@pytest.fixture
def unloaded(monkeypatch):
    """A loader that has forgotten what it loaded."""
    before = ops.cpu_isa()
    for name in ("_load_cpu", "_load_cuda"):
        monkeypatch.setattr(loader, name, functools.cache(getattr(loader, name).__wrapped__))
    yield
    torch.ops.pinion.select_cpu_isa(before)


def test_a_fresh_process_takes_the_best_path_and_leaves_cuda_alone(monkeypatch):
    monkeypatch.delenv("ENGINE_CPU_ISA", raising=False)
    script = "import torch; from engine.native import ops; print(ops.cpu_isa(), torch.cuda.is_initialized())"
    ours, initialised = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    flags = set(Path("/proc/cpuinfo").read_text().split())
    assert ours == next((name for name, flag in BEST_FIRST.items() if flag in flags), "portable")
    assert initialised == "False"


@pytest.mark.usefixtures("unloaded")
def test_the_variable_forces_a_path(monkeypatch):
    monkeypatch.setenv("ENGINE_CPU_ISA", "portable")
    loader.load("cpu")
    loader.load("cpu")
    assert ops.cpu_isa() == "portable"


@pytest.mark.usefixtures("unloaded")
def test_an_unknown_path_is_refused_every_time_with_the_choices(monkeypatch):
    monkeypatch.setenv("ENGINE_CPU_ISA", "mmx")
    for _ in range(2):
        with pytest.raises(ConfigError, match=r"ENGINE_CPU_ISA='mmx'.*choose one of: .*portable"):
            loader.load("cpu")


@pytest.mark.usefixtures("unloaded")
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (None, "is missing"),
        (lambda data: data[:20_000], "is damaged: it is truncated"),
        (lambda data: data[:18] + b"\xff\xff" + data[20:], "will not load"),
    ],
    ids=["missing", "truncated", "another-machine"],
)
def test_a_damaged_library_is_an_error_with_a_cure(damage, message, tmp_path, monkeypatch):
    if damage:
        (tmp_path / "libpinion_cpu.so").write_bytes(damage((loader.LIBRARY_DIR / "libpinion_cpu.so").read_bytes()))
    monkeypatch.setattr(loader, "LIBRARY_DIR", tmp_path)
    with pytest.raises(InstallationError, match=rf"libpinion_cpu\.so {message}.*Reinstall"):
        loader.load("cpu")


@pytest.mark.usefixtures("unloaded")
def test_cuda_without_its_library_or_a_cuda_torch_points_to_the_cpu(tmp_path, monkeypatch):
    loader.load("cpu")
    monkeypatch.setattr(loader, "LIBRARY_DIR", tmp_path)
    cause = r"libpinion_cuda\.so is missing" if torch.version.cuda else "built without CUDA"
    with pytest.raises(InstallationError, match=f'{cause}.*device="cpu"'):
        loader.load("cuda")


def test_other_devices_are_refused():
    with pytest.raises(EngineError, match="no kernels for 'mps'"):
        loader.load("mps")
