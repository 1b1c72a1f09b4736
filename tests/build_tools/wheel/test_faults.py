"""Each fault ends in the right wheel or a clear error, never in a half-written wheel, and the next run succeeds."""

import json
import os
import random
import re
import shutil
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from checkout import LOCKS
from loopback_mirror import Mirror
from prerequisites import in_namespace
from process_checks import all_gone
from tiny_project import CPU_ONLY, finish, short_of_memory

from build_tools.support.cache import Cache
from build_tools.support.errors import ToolError
from build_tools.support.files import stamp
from build_tools.support.manifest import NAME as MANIFEST


def assert_right_or_absent(folder, right):
    assert all(wheel.read_bytes() == right for wheel in folder.glob("*.whl"))


def wait_until(condition, process):
    while not condition():
        assert process.poll() is None, process.stderr.read()
        time.sleep(0.005)


@pytest.mark.slow
def test_a_kill_at_any_moment(project, clean_build, tmp_path):
    started = time.monotonic()
    right = clean_build(project)
    duration, draw, killed = time.monotonic() - started, random.Random(40), 0
    for _ in range(40):
        shutil.rmtree(tmp_path / "outputs", ignore_errors=True)
        shutil.rmtree(project.root / "dist", ignore_errors=True)
        build = project.start("build_wheel", *CPU_ONLY)
        wait_until((tmp_path / "outputs").exists, build)
        time.sleep(draw.uniform(0, duration))
        os.killpg(build.pid, signal.SIGKILL)
        build.communicate()
        killed += build.returncode == -signal.SIGKILL
        assert_right_or_absent(project.root / "dist", right)
        assert project.build().read_bytes() == right
    assert killed


def test_killing_the_driver_alone_stops_its_compilers(project, tmp_path):
    os.mkfifo(tmp_path / "never")
    project.write("csrc/cpu/waits.cpp", f'asm(".include \\"{tmp_path}/never\\"");\n')
    build = project.start("build_wheel", *CPU_ONLY)

    compilers = []

    def note_compilers():
        with suppress(psutil.Error):
            compilers.extend(
                child for child in psutil.Process(build.pid).children(True) if "waits" in str(child.cmdline())
            )
        return compilers

    wait_until(note_compilers, build)
    build.kill()
    build.communicate(timeout=60)  # They hold its pipes.
    _, alive = psutil.wait_procs(compilers, timeout=10)
    assert all_gone(alive)


def test_a_build_that_runs_out_of_memory_goes_on_with_fewer_jobs(project, clean_build, tmp_path):
    short_of_memory(project.root / "csrc/kill.sh", f"rm {tmp_path}/once 2>/dev/null")
    project.edit("pyproject.toml", 'flags = ["-Wall"]', 'flags = ["-wrapper", "sh,csrc/kill.sh"]')
    (tmp_path / "once").touch()
    assert "killed even with one job" in project.run("build_wheel", *CPU_ONLY, MAX_JOBS=1, status=1).stderr
    (tmp_path / "once").touch()
    result = project.run("build_wheel", *CPU_ONLY, MAX_JOBS=5)
    assert re.findall(r", (\d) at a time", result.stderr) == ["5", "2"]
    assert Path(result.stdout.strip()).read_bytes() == clean_build(project)


def test_two_builds_share_one_cache_and_one_output_folder(project, clean_build, tmp_path):
    other = project.copy(tmp_path / "other")
    builds = [each.start("build_wheel", *CPU_ONLY, "--out", tmp_path / "out") for each in (project, other)]
    results = [finish(build) for build in builds]
    assert sum("Compiling" in result.stderr for result in results) == 1
    assert {Path(result.stdout.strip()).read_bytes() for result in results} == {clean_build(project)}


@pytest.mark.parametrize("kind", ["libraries", "members", "ccache", "receipts", "audits"])
def test_a_corrupted_cache_entry(project, kind):
    right = project.build().read_bytes()
    cache = Cache.from_environment()
    for file in cache.folder(kind).rglob("[!.]*"):
        if file.is_file() and (content := bytearray(file.read_bytes())):
            status = file.stat()
            content[len(content) // 2] ^= 0xFF
            file.write_bytes(content)
            os.utime(file, ns=(status.st_atime_ns, status.st_mtime_ns))
    for manifest in cache.folder(kind).glob(f"*/{MANIFEST}"):  # A failing disk leaves the change time alone too.
        listed = json.loads(manifest.read_bytes()).items()
        manifest.write_text(json.dumps({name: [stamp(manifest.parent / name), sha256] for name, (_, sha256) in listed}))
    shutil.rmtree(project.root / "dist")
    if kind == "ccache":
        shutil.rmtree(cache.folder("libraries"))
    assert project.build().read_bytes() == right


@pytest.mark.parametrize(
    ("place", "kilobytes"),
    [
        ("out", 4),
        *(pytest.param("outputs", size, marks=pytest.mark.slow) for size in (16, *range(4, 140, 8))),
    ],
)
def test_a_full_disk(project, clean_build, tmp_path, place, kilobytes):
    small, kept = tmp_path / place, tmp_path / "kept"
    small.mkdir()
    # What the failed build left on the small disk is copied out, for the next build to start from.
    script = f'mount -t tmpfs -o size={kilobytes}k none "$0" && "$@"; status=$?; cp -a "$0" "$KEPT"; exit $status'
    prefix = [*in_namespace("--mount"), "sh", "-c", script, small]
    build = project.start("build_wheel", *CPU_ONLY, "--out", tmp_path / "out", prefix=prefix, KEPT=kept)
    _, stderr = build.communicate()
    assert "Traceback" not in stderr
    if kilobytes <= 16 or build.returncode:
        assert build.returncode == 1
        assert "No space left on device" in stderr
    small.rmdir()
    kept.rename(small)
    right = clean_build(project)
    assert_right_or_absent(tmp_path / "out", right)
    assert project.build(out=tmp_path / "out").read_bytes() == right


def test_pins_saved_with_crlf_and_a_bom_build(project):
    for path in [project.root / "pyproject.toml", project.root / "versions.json", *(project.root / "locks").iterdir()]:
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n"))
    assert project.build().is_file()


def test_an_unreachable_compiler_names_the_system_toolchain(project, tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_BUILD_CACHE", str(tmp_path / "empty"))
    with Mirror() as mirror:
        monkeypatch.setenv("CONDA_CHANNEL_ALIAS", mirror.url)
        with pytest.raises(ToolError, match=r"(?s)answered HTTP 404.*ENGINE_TOOLCHAIN=system"):
            project.build()


def test_offline_lists_everything_that_is_missing(project, tmp_path, monkeypatch):
    monkeypatch.setenv("ENGINE_BUILD_CACHE", str(tmp_path / "empty"))
    with pytest.raises(ToolError, match="cache -- fill") as error:
        project.build("full", "9.0", offline=True)
    locked = LOCKS.inputs()
    for file in [locked.nccl, *locked.conda("nvcc-12"), *locked.conda("gcc"), *locked.conda("ccache")]:
        assert file.filename in str(error.value)
    assert "headers of torch" in str(error.value)


@pytest.mark.slow
def test_a_filled_cache_installs_nox_and_builds_in_an_empty_network_namespace(project, tmp_path):
    cut_off = in_namespace("--net")
    options = ("--nccl", "full", "--cuda-archs", "9.0")
    (carried := tmp_path / "carried").mkdir()
    start = carried.stat().st_mtime
    filled = Path(project.run("cache", "fill", *options).stdout.strip())
    for kind in ("downloads", "wheelhouses"):
        for listing in filled.glob(f"{kind}/*/{MANIFEST}"):
            if listing.stat().st_mtime >= start:  # What was just used, as the cache may also hold several torches.
                shutil.copytree(listing.parent, carried / kind / listing.parent.name)
    variables = os.environ | {"ENGINE_BUILD_CACHE": str(carried), "ENGINE_COMPILE_CACHE": "", "HOME": str(tmp_path)}
    variables["PATH"] = f"{sys.base_prefix}/bin:{os.defpath}"
    command = [*cut_off, ".ci/nox", "-s", "build_wheel", "--", "--offline", *options]
    wheel = subprocess.check_output(command, cwd=project.root, env=variables, text=True).strip()
    assert Path(wheel).read_bytes() == project.build("full", "9.0", out=tmp_path / "online").read_bytes()
