"""The routes of plain pip, with its own build isolation and this machine's compiler."""

import json
import subprocess
import sys

import pytest

from build_tools.environments import create_environment
from build_tools.wheel.sdist import build_sdist

_PROBE = "import engine, pathlib; print((pathlib.Path(engine.__file__).parent / 'lib/build_record.json').read_text())"


@pytest.mark.slow
@pytest.mark.parametrize("route", ["folder", "editable", "git", "sdist"])
def test_pip_installs(project, tmp_path, route):
    project.git("tag", "v1.2.3")
    target = {
        "folder": [project.root],
        "editable": ["--editable", project.root],
        "git": [f"git+{project.root.as_uri()}"],
        "sdist": [build_sdist(tmp_path, project.root)],
    }[route]
    environment = create_environment(tmp_path / "environment")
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
