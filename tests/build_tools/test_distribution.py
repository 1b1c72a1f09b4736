"""pinion-build, installed by the real pip and uv, and used where there is no checkout."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from checkout import PINS
from plain_project import plain_project
from release_index import ReleaseIndex, write_wheel
from tiny_project import TinyProject

from build_tools import commands
from build_tools.descriptions.locks import Locks
from build_tools.fetch.environments import create_environment, run_uv
from build_tools.support.process import run

pytestmark = pytest.mark.slow

OWN_PINS = """
import importlib.util
from build_tools.descriptions.locks import Locks
from build_tools.descriptions.pins import read_pins
from build_tools.fetch.environments import run_uv
assert not any(map(importlib.util.find_spec, ["torch", "engine"]))
run_uv(Locks.own(), "pip", "install", "--dry-run", "packaging")
assert not {"torch", "nvidia-nccl-cu12"} & read_pins(Locks.own().root).versions.keys()
print(read_pins(Locks.own().root)["ccache"], Locks.own().inputs().has("conda", "gcc"))
"""


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    folder = tmp_path_factory.mktemp("distribution")
    clone = TinyProject.create(folder / "clone")
    environment = create_environment(Locks.own(), folder / "environment")
    environment.install(f"git+{clone.root.as_uri()}#subdirectory=build_tools")
    run([sys.executable, "-m", "pip", "wheel", "--no-deps", f"--wheel-dir={folder}/pip", clone.root / "build_tools"])
    run_uv(Locks.own(), "build", f"--python={sys.executable}", f"--out-dir={folder}/uv", clone.root / "build_tools")
    assert not clone.git("status", "--porcelain", "--ignored")
    shutil.rmtree(clone.root)
    return environment


@pytest.fixture
def command(installed, tmp_path):
    program = installed.path / "bin/pinion-build"
    return lambda *words: subprocess.run(
        [program, *words], cwd=tmp_path, env=installed.variables(), capture_output=True, text=True
    )


def test_it_has_its_pins_and_neither_torch_nor_the_engine(installed, tmp_path):
    answer = run([installed.python, "-c", OWN_PINS], cwd=tmp_path, env=installed.variables())
    assert answer.split() == [PINS["ccache"], "True"]


def test_its_sdist_gives_the_same_files_as_the_clone(installed, command):
    wheels = [next(installed.path.parent.glob(f"{tool}/*.whl")) for tool in ("pip", "uv")]
    assert {each["kind"] for each in json.loads(command("diff_wheels", *wheels, "--json").stdout)["differences"]} <= {
        "packing"
    }
    assert command("check_wheel", wheels[0], "--against", installed.python).returncode == 0


def test_each_verb_that_it_offers_loads_and_the_others_say_what_they_need(command):
    for verb in commands.STANDALONE:
        assert command(verb, "--help").stdout.startswith(f"usage: pinion-build {verb}")
    assert "checkout of Pinion" in command("lint").stderr
    assert "has no pyproject.toml" in command("build_wheel").stderr


def test_it_bisects_the_active_environment_from_the_callers_folder(command, tmp_path, monkeypatch):
    index = ReleaseIndex(tmp_path / "index", monkeypatch)
    for version in "12":
        index.publish("dep", version)
    wheel = write_wheel(tmp_path, "app", "1", {"app.py": "import dep, rich; assert dep.VERSION == '1'"})
    done = command("bisect", "dep", "--good=1", "--bad=2", f"--wheel={wheel.name}", "--", "python", "-m", "app")
    assert done.stdout.endswith("dep==2\n"), done.stderr
    assert (tmp_path / "reports/bisect/dep/2.log").is_file()


def test_every_frontend_gives_the_wheel_of_build_wheel_in_a_plain_project(installed, command, tmp_path):
    project = plain_project(tmp_path, "src/")
    tool = next(installed.path.parent.glob("pip/*.whl"))
    project.edit("pyproject.toml", "requires = []", f'requires = ["pinion-build @ {tool.as_uri()}"]')
    assert command("pins").returncode == 0
    built = Path(command("build_wheel").stdout.strip())
    run([sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir=out/pip", "."], cwd=tmp_path)
    run_uv(Locks.own(), "build", f"--python={sys.executable}", "--out-dir=out/uv", cwd=tmp_path)
    run([sys.executable, "-Im", "build", "--installer=uv", "--outdir=out/build"], cwd=tmp_path)
    assert [wheel.read_bytes() for wheel in tmp_path.glob("out/*/*.whl")] == [built.read_bytes()] * 3
    for options in ([], ["--editable"]):
        python = create_environment(Locks.own(), tmp_path / "out/environment").python
        run([sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *options, "."], cwd=tmp_path)
        package = Path(run([python, "-Ic", "import my_ops; print(*my_ops.__path__)"]).strip())
        assert package.is_relative_to(tmp_path / ("src" if options else "out"))
        assert (package / "lib/libops.so").is_file()
