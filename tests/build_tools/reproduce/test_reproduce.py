import hashlib
import json
import shutil

import pytest
from prerequisites import missing
from sample_wheels import RECORD_MEMBER, build_record, make_wheel
from tiny_project import BUILD_VARIABLES, CPU_ONLY, TinyProject

from build_tools.__main__ import main
from build_tools.support.cache import Cache


@pytest.fixture
def project(tmp_path, monkeypatch):
    for name in BUILD_VARIABLES:
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ENGINE_COMPILE_CACHE", str(tmp_path / "outputs"))
    return TinyProject.create(tmp_path / "project")


@pytest.mark.parametrize(
    ("record", "arguments", "message"),
    [
        (None, [], "no build record"),
        ({"reproducible": False}, [], "own compiler"),
        ({"commit": "--output=x"}, [], "must be a commit's hash"),
        ({"commit": "c" * 40, "dirty": True}, [], "files that no commit holds"),
        ({"commit": "c" * 40}, [], "git fetch"),
        ({}, ["--nccl", "none"], "Leave out --nccl"),
    ],
)
def test_wheel_that_cannot_be_rebuilt_is_refused_with_the_reason(tmp_path, capsys, record, arguments, message):
    members = {} if record is None else {RECORD_MEMBER: json.dumps(build_record(reproducible=True) | record).encode()}
    assert main(["reproduce", str(make_wheel(tmp_path, members)), *arguments]) != 0
    assert message in capsys.readouterr().err


@pytest.mark.slow
def test_wheel_with_cuda_code_and_nccl_is_rebuilt_from_its_record_after_the_checkout_moved_on(project):
    project.git("tag", "v1.0.0")
    wheel = project.build(nccl="pruned", architectures="9.0")
    project.edit("csrc/answer.h", "42", "43")
    project.commit()
    result = project.run("reproduce", wheel)
    assert result.stdout == f"reproduced {hashlib.sha256(wheel.read_bytes()).hexdigest()}  {wheel.name}\n"
    assert "csrc/cuda/fill.cu" in result.stderr.partition("Compiled:")[2]


@pytest.mark.slow
def test_uncommitted_work_gives_the_same_wheel_and_sdist_twice(project):
    project.build()  # From here on, all that is needed is in a cache that is named by a relative path.
    (project.root / "cache").symlink_to(Cache.from_environment().root)
    project.edit("csrc/answer.h", "42", "43")
    result = project.run("reproduce", *CPU_ONLY, ENGINE_BUILD_CACHE="cache", ENGINE_OFFLINE=1)
    wheel, sdist = result.stdout.splitlines()
    assert wheel.startswith("reproduced")
    assert sdist.endswith(".dirty.tar.gz")


@pytest.mark.slow
@pytest.mark.parametrize("macro", ["__TIME__", "__DATE__"])
def test_planted_time_is_traced_to_its_member_and_section(project, macro):
    if macro == "__DATE__" and not shutil.which("faketime"):
        missing("needs faketime")
    project.edit("csrc/cpu/where.cpp", "__FILE__", macro)
    result = project.run("reproduce", *CPU_ONLY, status=1)
    assert result.stdout.startswith("engine/lib/libpinion_cpu.so: section .rodata differs")
    assert len(list((project.root / "reports" / "reproduce").glob("*/*.whl"))) == 2
