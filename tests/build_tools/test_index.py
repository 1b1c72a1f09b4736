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
from build_tools.shipping.index import staging, upload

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
        url = f"--find-links=http://127.0.0.1:{server.server_port}/simple/my-lib/"
        url = url if page == "html" else f"--index-url=http://127.0.0.1:{server.server_port}/simple/"
        program = ["uv", "pip", "install", "--no-cache", "--no-config", f"--python={sys.executable}"]
        program = program if tool == "uv" else ["pip", "install", "--no-cache-dir", "--disable-pip-version-check"]
        variables = {"PIP_CONFIG_FILE": os.devnull, "HOME": str(tmp_path)}
        if page == "html":  # as the docs teach it, which holds even against an index in the user's settings
            (public := tmp_path / "public/my-lib").mkdir(parents=True)
            (public / "index.html").write_text(f'<a href="{write_wheel(public, "my-lib", "99", {}).name}">a</a>')
            variables |= dict.fromkeys(("PIP_EXTRA_INDEX_URL", "UV_INDEX"), public.parent.as_uri())
            program.append("--no-index")
        for wanted, version in (("My_Lib", NEW), (f"my-lib=={OLD}", OLD)):
            command = [sys.executable, "-m", *program, "--pre", url, "--target", tmp_path / version, wanted]
            subprocess.run(command, env=variables, check=True)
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
    first, copy = wheel("1"), upload.copy
    index(folder, first)
    monkeypatch.setattr(upload, "copy", lambda _, target: copy(wheel("2", "rebuilt"), target))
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


def test_the_wheels_of_a_removed_page_are_listed_anew(wheel, folder):
    index(folder, wheel("1"))
    (folder / "simple/my-lib/index.json").unlink()
    (left := folder / "simple/my-lib/my_lib-2-py3-none-any.whl.metadata").write_text("of other bytes")
    assert (index(folder, wheel("1", "other")), index(folder, wheel("2")), len(listed(folder))) == (1, 0, 2)
    assert "Version: 2" in left.read_text()


def test_pruning_keeps_the_newest_for_each_torch_and_cuda(wheel, folder):
    labels = ("torch2.13.0.cu12", "torch2.13.0.cu13", "torch2.14.1.cu13", "torch2.14.1.cpu", "cu128torch2.9", "cu126")
    kept = [wheel(f"1+gabc.{label}") for label in labels[:3]] + [wheel(f"2+g123.{label}") for label in labels[3:]]
    index(folder, *kept, *(wheel(f"0.9+gdef.{label}") for label in labels))
    assert index(folder, "--max-age", "0") == 0
    assert {path.name for path in folder.rglob("*.whl")} == {each.name for each in kept}


@pytest.mark.parametrize("moved", range(-1, 7))
def test_after_a_kill_the_next_run_publishes_all_of_the_wheels_or_none(wheel, folder, tmp_path, moved):
    index(folder, first := wheel("1"))
    given = [wheel("2"), write_wheel(tmp_path, "other", "1", {})]
    if not (child := os.fork()):
        calls, real = iter(range(moved)), staging.move
        staging.move = lambda *paths: os._exit(0) if next(calls, None) is None else real(*paths)
        if moved < 0:
            upload.atomic_write = lambda _: os._exit(0)
        os._exit(index(folder, *given) + 1)
    assert os.waitpid(child, 0)[1] == 0
    assert index(folder) == 0
    assert listed(folder) == [first.name, *[given[0].name] * (moved >= 0)]
    assert (folder / "simple/other/index.html").exists() == (moved >= 0)


def test_a_name_that_is_no_text_is_refused_and_breaks_no_later_run(wheel, folder, tmp_path, capsys):
    index(folder, first := wheel("1"))
    odd = wheel("2").rename(tmp_path / os.fsdecode(b"my_lib-2-1\xff-py3-none-any.whl"))
    assert index(folder, odd) == 2
    (folder / "simple" / os.fsdecode(b"\xff")).mkdir()
    (folder / "simple/my-lib/index.json").unlink()
    left = odd.rename(folder / "simple/my-lib" / odd.name)
    assert index(folder, last := wheel("3")) == 0
    left.unlink()
    assert listed(folder) == [first.name, last.name]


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
