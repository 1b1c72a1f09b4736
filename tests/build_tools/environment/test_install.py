import functools
import shlex
import shutil
import subprocess
import sys
import threading
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from release_index import write_wheel
from small_torch import extension_library

from build_tools.making.host import describe_host
from build_tools.shipping.environment.transaction import Transaction
from build_tools.support.files import sha256_file

FOR_2_13 = "1+torch2.13.0.cpu", "torch==2.13.0"


def test_it_takes_the_wheel_for_this_torch_and_check_env_gives_the_line_for_the_next(place):
    script = {"mine-1+torch2.13.0.cpu.dist-info/entry_points.txt": "[console_scripts]\nmine = mine:answer\n"}
    place.serve(
        place.wheel("mine", *FOR_2_13, files=script | {"mine/only_before.py": ""}),
        place.wheel("mine", "2+torch2.13.0.cpu", "torch==2.13.0", tag="cp38-cp38-linux_x86_64"),
        place.wheel("mine", "2+torch2.13.0.cu13", "torch==2.13.0"),
        place.wheel("mine", "1+torch2.14.1.cpu", "torch==2.14.1"),
    )
    handler = functools.partial(SimpleHTTPRequestHandler, directory=place.private)
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        assert place.install("Mine", index=f"http://127.0.0.1:{server.server_port}/") == ["mine==1+torch2.13.0.cpu"]
        assert subprocess.run([place.python.with_name("mine")]).returncode == 42

        place.use_torch("2.14.1+cpu")
        words = shlex.split(place.check(status=1)["mine"]["command"])
        assert place.verb(*words[words.index("install") :]).out == "mine==1+torch2.14.1.cpu\n"
        server.shutdown()
    place.check(status=0)
    assert [path.name for path in place.site.glob("mine-*")] == ["mine-1+torch2.14.1.cpu.dist-info"]
    assert not (place.site / "mine/only_before.py").exists()
    assert not place.python.with_name("mine").exists()


@pytest.mark.parametrize("place", ["uv", pytest.param("conda", marks=pytest.mark.slow)], indirect=True)
def test_other_kinds_of_environment_get_the_wheel_its_script_and_its_dependency(place):
    script = {"mine-1+torch2.13.0.cpu.dist-info/entry_points.txt": "[console_scripts]\nmine = mine:answer\n"}
    place.public.publish("helper", "1")
    place.serve(place.wheel("mine", *FOR_2_13, "helper", files=script))
    assert place.install("mine") == ["helper==1", f"mine=={FOR_2_13[0]}"]
    assert subprocess.run([place.python.with_name("mine")]).returncode == 42
    assert list(place.check(status=0)) == ["mine"]


def test_a_stable_wheel_serves_a_torch_that_has_no_channel(place):
    place.serve(*(place.wheel("mine", f"1+torch2.10.0.{build}", "torch>=2.10") for build in ("cpu", "cu13")))
    assert place.install("mine", index=place.private / "simple") == ["mine==1+torch2.10.0.cpu"]


def test_dependencies_come_too_and_what_is_installed_stays(place):
    place.put(write_wheel(place.folder, "on-no-index", "1", {"on_no_index.py": ""}))
    place.put(write_wheel(place.folder, "kept", "1", {"kept.py": ""}))
    for name, version in [("kept", "2"), ("sibling", "9"), ("torch", "9"), ("extra", "1")]:
        place.public.publish(name, version)
    place.public.publish("helper", "1", requires=["torch", "kept", "on-no-index"])
    place.public.publish("helper", "2", requires=["torch>=9"])
    needs = "helper", "sibling", "extra; extra == 'more'", "absent; extra == 'other'"
    place.serve(place.wheel("mine", *FOR_2_13, *needs), place.wheel("sibling", *FOR_2_13))
    assert place.install("mine[more]") == ["extra==1", "helper==1", f"mine=={FOR_2_13[0]}", f"sibling=={FOR_2_13[0]}"]
    assert place.run("import mine, helper, torch; print(mine.answer(), torch.__version__)").stdout == "42 2.13.0+cpu\n"


@pytest.mark.parametrize("needs", ["torch>=9", "pinned==2"])
def test_neither_torch_nor_what_it_pins_is_changed_for_a_dependency(place, needs):
    place.put(write_wheel(place.folder, "pinned", "1", {"pinned.py": ""}))
    place.public.publish("torch", "9")
    place.public.publish("pinned", "2")
    place.public.publish("helper", "1", requires=[needs])
    place.serve(place.wheel("mine", *FOR_2_13, "helper"))
    assert "cannot be met beside torch 2.13.0+cpu" in place.install("mine", status=1)


def test_a_dependency_must_load_and_one_further_down_is_only_warned_of(place):
    place.serve(
        place.wheel("add-on", *FOR_2_13, library=extension_library("newer")),
        place.wheel("near", *FOR_2_13, "add-on"),
        place.wheel("helper", *FOR_2_13, "add-on"),
        place.wheel("far", *FOR_2_13, "helper"),
    )
    assert "add-on 1+torch2.13.0.cpu would not work" in place.install("near", status=1)
    assert "add-on, which only" in place.verb("install", "far", "--into", place.python, "--index", place.private).err


def test_a_refusal_changes_nothing(place):
    place.public.publish("private", "1")
    place.put(place.wheel("unloadable", "0.1", "torch"))
    place.serve(
        place.wheel("good", *FOR_2_13),
        place.wheel("unloadable", *FOR_2_13, library=extension_library("newer")),
        place.wheel("meddling", *FOR_2_13, files={"torch/version.py": ""}),
        altered := place.wheel("altered", *FOR_2_13, files={"unique.txt": str(place.folder)}),
    )
    (place.private / "simple/altered" / altered.name).write_bytes(b"other bytes")
    for spec, status, message in [
        ("private", 1, "has no wheel of private for torch2.13.0.cpu"),
        ("unloadable", 1, "lacks 1 of the symbols"),
        ("meddling", 1, "would change torch's own folder"),
        ("altered", 1, "does not match its pin"),
        ("torch==2.14", 2, "never changes torch"),
        ("./folder", 2, "name a package as NAME"),
        ("--env=A=1", 2, "--env is for a build"),
    ]:
        assert message in place.install("good", spec, status=status)
    page = place.private / "simple/altered/index.json"
    page.write_text(page.read_text().replace(sha256_file(altered), "../outside"))
    assert "hashes.sha256 must be a sha256" in place.install("altered", status=2)
    assert "Name the root of an index" in place.install("good", index=place.folder, status=2)
    shutil.rmtree(place.site / "torch")
    assert "has no torch" in place.install("good", status=2)


@pytest.mark.parametrize("how", ["raise KeyboardInterrupt", "os._exit(9)"])
def test_a_change_that_is_cut_short_is_undone(place, how):
    place.put(place.wheel("mine", "1"))
    before, transaction = place.files(), Transaction(describe_host(str(place.python)))
    script = f"""
import os, sys, pathlib
from build_tools.making.host import describe_host
from build_tools.shipping.environment.transaction import Transaction
def rename(source, target):
    if source.name == "z.py" and "new" in source.parts: {how}
    os.rename(source, target)
pathlib.Path.rename = rename
transaction = Transaction(host := describe_host(sys.argv[1]))
with transaction.opened():
    for name in ("fresh/a.py", "mine/__init__.py", "z.py"):
        (file := transaction.stage / "lib/python3/site-packages" / name).parent.mkdir(parents=True, exist_ok=True)
        file.write_text("new")
    transaction.commit(list(host.site_packages.glob("mine*/*")))
"""
    assert subprocess.run([sys.executable, "-c", script, place.python], capture_output=True).returncode
    if "exit" in how:
        assert place.files() != before
        with transaction.opened():
            pass
    assert place.files() == before


def test_a_wheel_file_is_installed_and_pip_removes_all_of_it(place):
    before = place.files()
    place.verb("install", place.wheel("mine", *FOR_2_13), "--into", place.python)
    assert place.run("import mine; print(mine.answer())").stdout == "42\n"
    subprocess.run([sys.executable, "-m", "pip", "--python", place.python, "uninstall", "-qy", "mine"], check=True)
    assert place.files() == before
