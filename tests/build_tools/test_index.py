"""The static index, behind a real web server and read by the real pip and uv."""

import functools
import hashlib
import json
import os
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from mutations import mutated_settings, outcomes
from release_index import write_wheel

from build_tools.__main__ import main
from build_tools.shipping.index import update

OLD, NEW = "0.0.0.dev20260101000000+gffff", "0.0.0.dev20260102000000+g0000"


@pytest.fixture
def wheel(tmp_path):
    def write(version, text=None, **options):
        return write_wheel(tmp_path, "my-lib", version, {"my_lib.py": text or repr(version)}, **options)

    return write


@pytest.fixture
def folder(tmp_path):
    return tmp_path / "index"


def index(*words):
    return main(["index", *map(str, words)])


def listed(folder):
    names = [file["filename"] for file in json.loads((folder / "simple/my-lib/index.json").read_text())["files"]]
    assert (folder / "simple/my-lib/index.html").read_text().count("<a ") == len(names)
    assert {path.name for path in folder.glob("simple/my-lib/*.whl")} == set(names)
    return names


def snapshot(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("tool", "page"),
    [("uv", "html"), ("uv", "json"), *(pytest.param("pip", page, marks=pytest.mark.slow) for page in ("html", "json"))],
)
def test_installers_take_the_newest_or_any_commit_by_its_version(wheel, folder, tmp_path, tool, page):
    assert index(folder, wheel(NEW), wheel(NEW, "'Arm'", tag="py3-none-linux_other")) == index(folder, wheel(OLD)) == 0
    asked = []

    class Handler(SimpleHTTPRequestHandler):
        extensions_map = {".json": "application/vnd.pypi.simple.v1+json"}  # noqa: RUF012

        def do_GET(self):
            asked.append(self.path)
            self.path += f"index.{page}" if self.path.endswith("/") else ""
            super().do_GET()

    with ThreadingHTTPServer(("127.0.0.1", 0), functools.partial(Handler, directory=folder)) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        url = f"--index-url=http://127.0.0.1:{server.server_port}/simple/"
        program = ["uv", "pip", "install", "--no-cache", "--no-config", f"--python={sys.executable}"]
        program = program if tool == "uv" else ["pip", "install", "--no-cache-dir", "--disable-pip-version-check"]
        for wanted, version in (("My_Lib", NEW), (f"my-lib=={OLD}", OLD)):
            command = [sys.executable, "-m", *program, "--pre", url, "--target", tmp_path / version, wanted]
            subprocess.run(command, env={"PIP_CONFIG_FILE": os.devnull, "HOME": str(tmp_path)}, check=True)
            assert (tmp_path / version / "my_lib.py").read_text() == repr(version)
        server.shutdown()
    assert any(path.endswith(".whl.metadata") for path in asked)


def test_both_pages_give_the_hashes_of_the_wheel_and_of_its_metadata(wheel, folder):
    index(folder, added := wheel("1"))
    project = folder / "simple/my-lib"
    whole, metadata = (
        hashlib.sha256(path.read_bytes()).hexdigest() for path in (added, project / f"{added.name}.metadata")
    )
    (file,) = json.loads((project / "index.json").read_text())["files"]
    assert (file["hashes"], file["core-metadata"]) == ({"sha256": whole}, {"sha256": metadata})
    link = f'href="{added.name}#sha256={whole}" data-core-metadata="sha256={metadata}"'
    assert link in (project / "index.html").read_text()


def test_a_wheel_that_changes_while_it_is_added_is_left_out(wheel, folder, monkeypatch, capsys):
    first, copy = wheel("1"), update.copy
    index(folder, first)
    monkeypatch.setattr(update, "copy", lambda _, target: copy(wheel("2", "rebuilt"), target))
    assert index(folder, wheel("2")) == 1
    assert "changed while it was being added" in capsys.readouterr().err
    assert listed(folder) == [first.name]


def test_the_same_bytes_change_nothing_and_other_bytes_add_nothing(wheel, folder, capsys):
    first = wheel("1")
    index(folder, first)
    before = snapshot(folder)
    assert index(folder, first) == 0
    assert index(folder, wheel("2"), wheel("1", "other")) == 1
    assert index(folder, wheel("1.0", "other")) == 1
    assert "taken by other bytes" in capsys.readouterr().err
    assert snapshot(folder) == before


def test_builds_that_add_at_once_lose_nothing(wheel, folder):
    wheels = [wheel(str(number)) for number in range(12)]
    with ThreadPoolExecutor(len(wheels)) as pool:
        assert set(pool.map(lambda each: index(folder, each), wheels)) == {0}
    assert listed(folder) == [each.name for each in wheels]


def test_pruning_keeps_the_young_and_each_platforms_newest_and_frees_no_name(wheel, folder):
    wheels = [wheel("1"), wheel("1", tag="py3-none-linux_aarch64"), wheel("2"), wheel("3")]
    index(folder, wheels[0], wheels[1])
    page = folder / "simple/my-lib/index.json"
    page.write_text(page.read_text().replace('"upload-time": "2', '"upload-time": "1'))
    assert index(folder, *wheels[2:], "--max-age", "30") == 0
    assert listed(folder) == [each.name for each in wheels[1:]]
    assert not list(folder.rglob(f"{wheels[0].name}*"))
    assert index(folder, wheel("1", "other")) == 1


def test_a_run_that_died_before_its_pages_is_completed_by_the_next(wheel, folder):
    index(folder, wheel("1"))
    (folder / "simple/my-lib/index.json").unlink()
    (left := folder / "simple/my-lib/my_lib-2-py3-none-any.whl.metadata").write_text("of other bytes")
    assert (index(folder, wheel("1", "other")), index(folder, wheel("2")), len(listed(folder))) == (1, 0, 2)
    assert "Version: 2" in left.read_text()


def test_a_damaged_page_is_read_or_named_before_anything_is_added(wheel, folder, capsys):
    index(folder, wheel("1"), wheel("2"), "--max-age", "0")
    page, new = folder / "simple/my-lib/index.json", wheel("3")
    document = json.loads(page.read_text())

    def attempt(chance):
        (page.parent / new.name).unlink(missing_ok=True)
        page.write_text(json.dumps(mutated_settings(document, chance)))
        status = index(folder, new)
        return status == 0, (page.parent / new.name).exists(), str(page) in capsys.readouterr().err

    assert outcomes(range(150), attempt, ()) == {(True, True, False), (False, False, True)}


def test_what_no_installer_would_take_is_refused(wheel, folder, tmp_path):
    (tmp_path / "cut-1-py3-none-any.whl").write_text("cut off")
    renamed = wheel("1").rename(tmp_path / "my_lib-2-py3-none-any.whl")
    for bad in (renamed, wheel("3").rename(tmp_path / "a.whl"), *tmp_path.glob("cut*"), tmp_path / "absent.whl"):
        assert index(folder, wheel("4"), bad) == 2
    assert (index(folder), folder.exists()) == (2, False)
