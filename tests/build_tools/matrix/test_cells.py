"""What build_matrix does with no network and no compiler."""

import shutil
from types import SimpleNamespace

import pytest
from checkout import ROOT, cache_at

from build_tools.__main__ import main
from build_tools.descriptions.locks import LockedFile
from build_tools.making.extension.outcomes import Option
from build_tools.making.matrix import space
from build_tools.making.matrix.cells import read_cells, shard

AXES = 'torch = ["2.13.0", "2.14.1"]\npython = ["3.11", "3.12"]\n'
ONE = AXES + '[[package]]\nsource = "one==1"\n'


def cells_of(folder, text):
    (folder / "wheels.toml").write_text(text)
    return read_cells(folder / "wheels.toml")


def test_a_package_narrows_the_axes_and_the_machine_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_CUDA_ARCH_LIST", "7.5")
    cells = cells_of(tmp_path, ONE + '[[package]]\nsource = "two"\ntorch = "2.14.1"\ncuda-archs = "9.0+PTX"')
    assert [(cell.source, cell.torch, cell.choices.python) for cell in cells[3:]] == [
        ("one==1", "2.14.1", "3.12"),
        ("two", "2.14.1", "3.11"),
        ("two", "2.14.1", "3.12"),
    ]
    assert "7.5" not in cells[0].choices.architectures
    assert (cells[-1].choices.architectures, cells[-1].choices.ptx) == (["9.0"], ["9.0"])


@pytest.mark.parametrize(
    ("option", "field", "value"),
    [
        (Option("env", '-DNAME="é" -DON=1', "CMAKE_ARGS"), "env", {"CMAKE_ARGS": '-DNAME="é" -DON=1'}),
        (Option("config-settings", "--cuda", "--build-option"), "config_settings", {"--build-option": "--cuda"}),
        (Option("requires", "numpy>=2"), "requires", ["numpy>=2"]),
        (Option("cuda-archs", "8.0 9.0"), "cuda_archs", "8.0 9.0"),
        (Option("ignore-torch-limit"), "ignore_torch_limit", True),
    ],
)
def test_a_cure_can_be_pasted_into_the_file(option, field, value, tmp_path):
    (tmp_path / "wheels.toml").write_text(ONE + option.toml(), encoding="utf-8")
    assert getattr(read_cells(tmp_path / "wheels.toml")[0].package, field) == value


def test_the_example_is_a_whole_file():
    assert len(read_cells(ROOT / "examples/matrix/wheels.toml")) == 8


@pytest.mark.parametrize(
    ("text", "messages"),
    [
        (AXES, ["lacks the key 'package'"]),
        (ONE + "patch = []", ["Did you mean 'patches'?"]),
        (ONE + "python = [3.10]", ["python"]),
        (ONE + 'python = ["3.13"]', ["can only narrow"]),
        (ONE + "torch = []", ["would build nothing"]),
        (ONE + 'cuda-archs = "Hoper"', ["not a GPU architecture"]),
        (ONE + 'env = { HF_TOKEN = "a" }', ["the variable HF_TOKEN cannot be used"]),
        (ONE + '[[package]]\nsource = "one==1"', ["is there twice"]),
        (ONE + 'patches = ["a.patch"]\n[[package]]\nsource = "./absent"', ["package 1: the patch", "2: there is no"]),
        (AXES + '[[package]]\nsource = "."', ["every run would change it"]),
        ('torch = "2.13.0"\n[[package]]\nsource = "one"', ["it has no python"]),
    ],
)
def test_a_bad_file_is_refused_before_anything_is_written(text, messages, tmp_path, monkeypatch, capsys):
    (tmp_path / "wheels.toml").write_text(text)
    monkeypatch.chdir(tmp_path)
    assert main(["build_matrix"]) == 2
    said = capsys.readouterr().err
    assert all(message in said for message in messages), said
    assert [path.name for path in tmp_path.iterdir()] == ["wheels.toml"]


@pytest.mark.parametrize("count", [1, 2, 3, 5, 6, 9])
def test_shards_hold_each_cell_once_and_keep_together_what_is_shared(count, tmp_path):
    def parts(names):
        cells = cells_of(tmp_path, AXES + "".join(f'[[package]]\nsource = "{name}"\n' for name in names))
        return [{(c.source, c.torch, c.choices.python) for c in shard(cells, i + 1, count)} for i in range(count)]

    found = parts("abc")
    assert found == parts("cab")
    assert sum(map(len, found)) == len(set().union(*found)) == 12
    assert sum(map(bool, found)) == min(count, 6)
    shared = 1 if count <= 3 else 2
    assert sum(len({cell[:shared] for cell in part}) for part in found) == 3 * shared


def test_only_torches_that_nothing_needs_are_pruned_and_only_when_space_is_short(tmp_path, monkeypatch):
    cache = cache_at(tmp_path)

    def cached(number):
        file = LockedFile("torch", f"2.{number}", f"torch-2.{number}-cp311-cp311-any.whl", str(number) * 64)
        cache.entry("downloads", file.sha256, lambda folder: (folder / file.filename).touch())

        def fill(folder):
            (folder / f"torch-{file.version}.dist-info").mkdir()
            (folder / f"torch-{file.version}.dist-info/WHEEL").write_text("Tag: cp311-cp311-any\n")

        cache.entry("environments", f"torch-{str(number) * 24}", fill)
        return SimpleNamespace(torch=[file], files=[file], cuda="13")

    def left(free):
        monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=free))
        with space.using(busy.torch, cache):
            space.make_room([needed], [done, busy], cache)
        return "".join(item.path.name[-1] for item in cache.items())

    done, busy, needed, _anothers = map(cached, (1, 2, 3, 4))
    assert left(free=100 << 30) == "12341234"
    assert left(free=1 << 30) == "234234"
