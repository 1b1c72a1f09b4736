"""A real, small disk. One line names the folder and a cure that applies to it, and nothing half-written stays."""

import os
import subprocess
import sys

import pytest
from checkout import ROOT
from prerequisites import in_namespace
from release_index import write_wheel
from sample_wheels import make_wheel


@pytest.fixture
def on_small_disk(tmp_path):
    """Runs a script in which ./disk holds 1 MiB, `fill` fills it and `tool` is ours. Returns its output and errors."""
    (tmp_path / "disk").mkdir()

    def run(script):
        start = "mount -t tmpfs -o size=1m none disk; fill() { cat /dev/zero > disk/other 2> /dev/null; }\n"
        start += 'tool() { "$0" -m build_tools "$@"; }\n'
        command = [*in_namespace("--mount"), "sh", "-c", start + script, sys.executable]
        variables = os.environ | {"PYTHONPATH": str(ROOT)}
        result = subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)
        return result.stdout.splitlines(), result.stderr.replace(f"{tmp_path}/", "").splitlines()

    return run


def test_an_index_takes_all_or_nothing_and_pruning_frees_it(on_small_disk, tmp_path):
    for version in "1234":
        write_wheel(tmp_path, "p", version, {"p.py": "#" * (280_000 if version != "3" else 1)})
    shown, said = on_small_disk("""
        tool index disk/i p-1-* p-2-* > /dev/null 2>&1; fill; truncate -s -100000 disk/other
        tool index disk/i p-3-* p-4-*; fill
        tool index disk/i --max-age 0 > /dev/null; find disk/i -name '*p-*' | sort""")
    assert said == [
        "error: disk/i: No space left on device. Free some there, or use a folder on a larger disk.",
        "Pruned p-1-py3-none-any.whl",
    ]
    assert shown == [f"disk/i/simple/p/p-2-py3-none-any.whl{suffix}" for suffix in ("", ".metadata")]


def test_data_that_is_larger_than_the_temporary_folder_is_audited_and_compared(on_small_disk, tmp_path):
    for name in "ab":
        make_wheel(tmp_path / name, {"weights.bin": name.encode() * 2_000_000, "table.json": b" " * 2_000_000})
    shown, said = on_small_disk("export TMPDIR=$PWD/disk; tool check_wheel a/*; tool diff_wheels a/* b/*")
    assert said == []
    assert "passed: 0 errors, 0 warnings" in shown
    assert any(line.startswith("  weights.bin: differs from byte 0") for line in shown)


def test_the_temporary_folder_and_redirected_output_are_named(on_small_disk, tmp_path):
    for version in "12":
        write_wheel(tmp_path, "p", version, {"p.so": "\x7fELF" + version * 2_000_000})
    _, said = on_small_disk("TMPDIR=$PWD/disk tool diff_wheels p-*; fill; tool diff_wheels p-* > disk/report")
    assert said == [
        "error: disk: No space left on device. Free some there, or set TMPDIR to a folder on a larger disk.",
        "error: disk: No space left on device. Free some there, or use a folder on a larger disk.",
    ]


def test_a_program_that_fills_the_cache_is_reported_as_that_and_leaves_no_entry(on_small_disk, tmp_path):
    (tmp_path / "fill.py").write_text("""
import sys
from build_tools.support import cache, errors, files, process
try:
    with files.explained_os_errors():
        cache.Cache.from_environment().entry("tools", "a", lambda it: process.run(["cp", "/dev/zero", it / "big"]))
except errors.ToolError as error:
    sys.exit(str(error))
""")
    shown, (said,) = on_small_disk('ENGINE_BUILD_CACHE=disk/cache "$0" fill.py; find disk -type f -size +0')
    assert said.startswith("disk/cache: No space left on device. Free some with `nox -s cache -- prune")
    assert ("set ENGINE_BUILD_CACHE" in said, shown) == (True, [])
