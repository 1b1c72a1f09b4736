import json
import os
import shutil
import subprocess
import venv

import pytest
import torch
from tiny_project import finish


@pytest.mark.slow
@pytest.mark.skipif(bool(torch.version.cuda), reason="it builds for torch's CPU build")
@pytest.mark.parametrize("kind", ["folder", "name"])
def test_with_no_index_it_builds_for_the_environments_torch(extension, kind, tmp_path, monkeypatch):
    shutil.make_archive(tmp_path / "links/pinion_tests_tiny-1.0", "gztar", extension.root.parent, "tiny")
    monkeypatch.setenv("PIP_FIND_LINKS", f"{tmp_path / 'links'} {os.environ.get('PIP_FIND_LINKS', '')}")
    spec, again = {
        "folder": ("./tiny", f"'{extension.root}'"),
        "name": ("pinion-tests-tiny", "pinion-tests-tiny==1.0"),
    }[kind]
    venv.create(tmp_path / "env", symlinks=True)
    site, python = next(tmp_path.glob("env/lib/*/site-packages")), tmp_path / "env/bin/python"
    (site / "torch.pth").write_text(torch.__path__[0].removesuffix("torch"))
    said = finish(extension.verb("install", spec, "--into", python, "--env", "TENS=7"))
    assert said.stdout == f"tiny-op==1.0+torch{torch.__version__.partition('+')[0]}.cpu\n"
    code = "import ctypes, glob, tiny_op; print(ctypes.CDLL(glob.glob(tiny_op.__path__[0] + '/*.so')[0]).answer())"
    assert subprocess.run([python, "-c", code], capture_output=True, text=True).stdout == "72\n"
    finish(extension.verb("check_env", python))

    next(site.glob("tiny_op/*.so")).unlink()
    report = json.loads(finish(extension.verb("check_env", python, "--json"), 1).stdout)
    (broken,) = (each for each in report["extensions"] if not each["passed"])
    assert broken["command"].endswith(f"install {again} --env=TENS=7 --into {python}")
