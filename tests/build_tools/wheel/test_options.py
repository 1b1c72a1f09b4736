import pytest
from checkout import PROJECT

from build_tools.descriptions.target import parse_architectures as parse
from build_tools.making.wheel.options import BuildOptions
from build_tools.support.errors import UsageError


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Puts programs that print a fixed answer on an otherwise empty PATH."""
    (tmp_path / "bin").mkdir()
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))

    def add(name, answer):
        (tmp_path / "bin" / name).write_text(f"#!/bin/sh\nprintf '{answer}'\n")
        (tmp_path / "bin" / name).chmod(0o755)

    return add


def test_the_shipped_wheel_has_every_architecture_and_the_full_nccl():
    assert BuildOptions.resolve(PROJECT) == BuildOptions("pinned", "full", parse("8.0 9.0 10.0 12.0"))


def test_the_command_line_wins_over_variables(monkeypatch):
    monkeypatch.setenv("ENGINE_NCCL", "pruned")
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "8.6")
    assert BuildOptions.resolve(PROJECT) == BuildOptions("pinned", "pruned", parse("8.6"))
    assert BuildOptions.resolve(PROJECT, "none", "none") == BuildOptions("pinned", "none", ())


@pytest.mark.parametrize(
    ("programs", "architectures"),
    [(["nvcc"], ()), (["nvidia-smi"], ()), (["nvcc", "nvidia-smi"], parse("8.9 10.0"))],
)
def test_plain_pip_builds_cuda_kernels_only_with_both_a_gpu_and_nvcc(machine, programs, architectures, caplog):
    for name in programs:
        machine(name, r"10.0\n7.5\n8.9\n8.9\n")
    assert BuildOptions.for_pip(PROJECT) == BuildOptions("system", "none", architectures)
    assert ("has no bin/nvcc" in caplog.text) == ("nvcc" not in programs)


@pytest.mark.parametrize(
    "options",
    [
        BuildOptions("system", "full", parse("9.0")),
        BuildOptions("pinned", "none", ()),
        BuildOptions("pinned", "pruned", parse("10.0a"), "aarch64", "13", debug=True),
    ],
)
def test_variables_turn_each_part_on_and_off_under_pip(monkeypatch, options):
    for name, value in options.variables().items():
        monkeypatch.setenv(name, value)
    assert BuildOptions.for_pip(PROJECT) == options


def test_the_pinned_toolchain_under_pip_builds_the_shipped_wheel(monkeypatch):
    monkeypatch.setenv("ENGINE_TOOLCHAIN", "pinned")
    assert BuildOptions.for_pip(PROJECT) == BuildOptions.resolve(PROJECT)


@pytest.mark.parametrize(
    "variable", ["ENGINE_TOOLCHAIN", "ENGINE_NCCL", "ENGINE_OFFLINE", "ENGINE_ARCH", "ENGINE_CUDA"]
)
def test_a_mistyped_variable_is_named(monkeypatch, variable):
    monkeypatch.setenv(variable, "ful")
    with pytest.raises(UsageError, match=f"{variable} is 'ful'. Set it to"):
        BuildOptions.resolve(PROJECT)


def test_contradictory_options_are_refused():
    with pytest.raises(UsageError, match="has none"):
        BuildOptions("pinned", "pruned", ())
    with pytest.raises(UsageError, match="must be reproducible"):
        BuildOptions("system", "none", (), release=True)
    with pytest.raises(UsageError, match="no debug build"):
        BuildOptions("pinned", "none", (), debug=True, release=True)
    with pytest.raises(UsageError, match="uses no CUDA"):
        BuildOptions("pinned", "none", (), cuda="13")
    with pytest.raises(UsageError, match="another processor"):
        BuildOptions("system", "none", (), "riscv64")
