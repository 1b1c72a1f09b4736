"""The routes of plain pip, with its own build isolation and this machine's compiler."""

import json
import subprocess
import sys

import pytest
from checkout import LOCKS

from build_tools.fetch.environments import create_environment
from build_tools.making.wheel.sdist import build_sdist

_PROBE = "import engine, pathlib; print((pathlib.Path(engine.__file__).parent / 'lib/build_record.json').read_text())"


@pytest.mark.slow
@pytest.mark.parametrize("route", ["folder", "editable", "git", "sdist"])
def test_pip_installs(project, tmp_path, route):
    project.git("tag", "v1.2.3")
    target = {
        "folder": [project.root],
        "editable": ["--editable", project.root],
        "git": [f"git+{project.root.as_uri()}"],
        "sdist": [build_sdist(project.load(), tmp_path)],
    }[route]
    environment = create_environment(LOCKS, tmp_path / "environment")
    pip = [sys.executable, "-m", "pip", "--python", environment.python, "install", "--no-deps", "--no-cache-dir"]
    subprocess.run([*pip, *target], check=True)

    record = json.loads(subprocess.check_output([environment.python, "-c", _PROBE], cwd=tmp_path))
    assert (record["version"], record["toolchain"]["kind"], record["nccl"]) == ("1.2.3", "system", None)
    assert subprocess.check_output([environment.path / "bin/engine"]) == b"tiny\n"
    assert (project.root / "engine/lib/libpinion_cpu.so").exists() == (route == "editable")
    assert subprocess.run([environment.python, "-c", "import build_tools"], cwd=tmp_path).returncode


def test_importing_setup_py_loads_neither_torch_nor_the_build(project):
    script = "import setup, sys; assert not {'torch', 'requests', 'build_tools'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], cwd=project.root, check=True)


def test_a_missing_build_requirement_is_named_with_the_list_of_them(project):
    script = "import sys; sys.modules['zlib_ng'] = None; from build_tools import backend; backend.build_wheel('dist')"
    result = subprocess.run([sys.executable, "-c", script], cwd=project.root, capture_output=True, text=True)
    assert "zlib_ng" in result.stderr
    assert "locks/build.txt" in result.stderr
    assert "Traceback" not in result.stderr


def test_an_option_of_setuptools_that_would_change_the_wheel_is_refused(project):
    command = [sys.executable, "setup.py", "bdist_wheel", "--plat-name=any"]
    result = subprocess.run(command, cwd=project.root, capture_output=True, text=True)
    assert "unrecognized arguments: --plat-name" in result.stderr
