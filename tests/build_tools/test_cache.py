import os
import py_compile
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from checkout import ROOT, cache_at

from build_tools.support.cache import Cache
from build_tools.support.files import fingerprint


@pytest.fixture
def cache(tmp_path):
    return cache_at(tmp_path / "cache")


def fill(folder):
    (folder / "bin").mkdir()
    (folder / "bin/tool").write_text("right")
    (folder / "bin/tool").chmod(0o755)
    (folder / "link").symlink_to("bin/tool")


def overwrite_in_secret(folder):
    status = (folder / "bin/tool").stat()
    while (folder / "bin/tool").stat().st_ctime_ns == status.st_ctime_ns:  # The kernel's clock moves in ticks.
        (folder / "bin/tool").write_text("wrong")
    os.utime(folder / "bin/tool", ns=(status.st_atime_ns, status.st_mtime_ns))


@pytest.mark.parametrize(
    "damage",
    [
        overwrite_in_secret,
        lambda folder: (folder / "link").unlink(),
        lambda folder: (folder / "bin/extra").touch(),
        lambda folder: next(folder.glob(".manifest*")).write_text("[1"),
    ],
)
def test_a_damaged_entry_is_made_again(cache, damage):
    folder = cache.entry("tools", "key", fill)
    damage(folder)
    assert cache.find("tools", "key") is None
    assert (cache.entry("tools", "key", fill) / "link").read_text() == "right"


def test_a_copied_cache_is_still_good(cache, tmp_path):
    cache.entry("tools", "key", fill)
    shutil.copytree(cache.root, tmp_path / "copy", symlinks=True, copy_function=shutil.copy)
    assert cache_at(tmp_path / "copy").find("tools", "key")


def test_a_failed_fill_leaves_nothing(cache):
    with pytest.raises(ZeroDivisionError):
        cache.entry("tools", "key", lambda folder: (fill(folder), 1 / 0))
    assert not (cache.folder("tools") / "key").exists()


def test_scratch_folders_of_dead_builds_go_and_those_of_live_ones_stay(cache):
    with cache.scratch() as live:
        (live / "file").touch()
        dead = Path(shutil.copytree(live, f"{live}-dead"))
        with cache.scratch():
            assert (live.exists(), dead.exists()) == (True, False)
    assert not live.exists()


def test_the_verb_shows_entries_and_prunes_the_unused(cache):
    def verb(*arguments):
        variables = os.environ | {"ENGINE_BUILD_CACHE": str(cache.root), "ENGINE_COMPILE_CACHE": ""}
        command = [sys.executable, "-m", "build_tools", "cache", *arguments]
        return subprocess.check_output(command, cwd=ROOT, env=variables, text=True)

    unused, recent = (cache.entry("tools", fingerprint(name), fill) for name in ("unused", "recent"))
    not_ours = cache.folder("tools") / "notes.txt"
    not_ours.touch()
    for path in cache.root.rglob("*"):
        os.utime(path, (1e9, 1e9), follow_symlinks=False)
    cache.find("tools", recent.name)
    assert unused.name in verb("prune", "--days", "7")
    cache.folder("logs").mkdir(parents=True, exist_ok=True)
    for number in range(3):
        (cache.folder("logs") / f"{number}.log").touch()
    assert recent.name in verb("show")
    assert [line.split()[-3:] for line in verb("show").splitlines() if " logs " in line] == [["3", "in", "all"]]
    assert (unused.exists(), recent.exists(), not_ours.exists()) == (False, True, True)


@pytest.mark.parametrize("written_by_install", [True, False])
def test_cut_bytecode_in_an_environment_heals(cache, written_by_install):
    def install(folder):
        (folder / "module.py").write_text("print('right')\n" * 9)
        if written_by_install:
            py_compile.compile(folder / "module.py")

    folder = cache.entry("environments", "key", install)
    bytecode = Path(py_compile.compile(folder / "module.py"))
    bytecode.write_bytes(bytecode.read_bytes()[:40])
    assert subprocess.run([sys.executable, "-c", "import module"], cwd=folder, capture_output=True).returncode
    assert cache.find("environments", "key") == folder
    assert subprocess.check_output([sys.executable, "-c", "import module"], cwd=folder).startswith(b"right")


def test_a_scratch_folder_of_the_users_own_is_left_alone(tmp_path):
    (mine := tmp_path / "scratch/results").mkdir(parents=True)
    Cache(tmp_path, tmp_path).prune(0)
    assert mine.is_dir()
