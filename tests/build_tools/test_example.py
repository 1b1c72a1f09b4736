"""examples/axpy, taken through its guide with the installed tool, outside the checkout."""

import os
import re
import shutil
import subprocess
import sys
from types import SimpleNamespace

import pytest
from checkout import ROOT
from tiny_project import BUILD_VARIABLES, TinyProject, names

from build_tools.descriptions.locks import Locks
from build_tools.fetch.environments import create_environment

EXAMPLE, PLACEHOLDER = ROOT / "examples/axpy", "https://example.org/pinion"
GUIDE = (ROOT / "docs/guides/your-project.md").read_text()


@pytest.fixture(scope="module")
def axpy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("example")
    url = TinyProject.create(folder / "pinion").root.as_uri()
    tool = create_environment(Locks.own(), folder / "tool")
    tool.install(f"git+{url}#subdirectory=build_tools")
    project = TinyProject(shutil.copytree(EXAMPLE, folder / "axpy"))
    project.edit("pyproject.toml", PLACEHOLDER, url)
    variables = {name: value for name, value in tool.variables().items() if name not in BUILD_VARIABLES}
    variables |= {"TORCH_CUDA_ARCH_LIST": "9.0", "ENGINE_COMPILE_CACHE": str(folder / "outputs")}

    def shell(script, cwd=project.root):
        done = subprocess.run(["sh", "-ec", script], cwd=cwd, env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    shell("pinion-build pins")
    project.git("init", "--quiet", "--template=")
    project.commit()
    return SimpleNamespace(project=project, shell=shell, wheel=project.root / shell("pinion-build build_wheel").strip())


@pytest.mark.slow
def test_its_wheel_holds_only_its_own_files_and_passes_its_tests(axpy, tmp_path):
    assert f"prints dist/{axpy.wheel.name}".replace(os.uname().machine, "x86_64") in GUIDE
    assert {name for name in names(axpy.wheel) if ".dist-info/" not in name} == {
        *("axpy/__init__.py", "axpy/lib/libaxpy.so", "axpy/lib/build_record.json")
    }
    shutil.unpack_archive(axpy.wheel, tmp_path, "zip")
    tests = shutil.copy(axpy.project.root / "tests/test_axpy.py", tmp_path)
    assert " passed" in axpy.shell(f"{sys.executable} -m pytest {tests}", cwd=tmp_path)


@pytest.mark.slow
def test_pip_fetches_the_tool_and_gives_the_same_bytes(axpy, tmp_path):
    axpy.shell(f"{sys.executable} -m pip wheel --no-deps --wheel-dir {tmp_path} .")
    assert (tmp_path / axpy.wheel.name).read_bytes() == axpy.wheel.read_bytes()


@pytest.mark.slow
def test_the_guides_commands_sign_it_index_it_and_rebuild_it(axpy):
    scripts = re.findall(r"(?s)```sh\n(.*?)```", GUIDE.partition("## Ship it")[2])
    said = axpy.shell("".join(scripts))
    assert axpy.project.git("rev-parse", "HEAD") in said
    assert axpy.wheel.name in (axpy.project.root.parent / "site/simple/axpy/index.html").read_text()
    assert not axpy.project.git("status", "--porcelain")


def test_the_guide_shows_its_pyproject_toml():
    lines = (EXAMPLE / "pyproject.toml").read_text().replace(PLACEHOLDER, "URL").splitlines(keepends=True)
    assert "".join(line for line in lines if not line.startswith("#")) in GUIDE


def test_its_ci_script_leaves_the_environment_of_develop_alone():
    made = re.findall(r"venv --clear (\S+)", (EXAMPLE / ".ci/run").read_text())
    assert {folder.partition("/")[0] for folder in made} == {"build"}
    for pipeline in (".buildkite/pipeline.yml", ".github/workflows/wheel.yml"):
        assert f"{made[0]}/bin/pinion-build attest" in (EXAMPLE / pipeline).read_text()
