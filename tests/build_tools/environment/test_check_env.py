import json
import shlex

import pytest
from checkout import ROOT
from small_torch import extension_library, library, steady_wheel

from build_tools.support.files import sha256_file

COMMIT = "1" * 40


def arguments(entry):
    words = shlex.split(entry["command"])
    return words[words.index("install") + 1 : -2]


def test_the_verdicts_are_the_real_loaders_and_no_package_runs(place):
    trap = {"good/__init__.py": f"open({str(place.folder / 'ran')!r}, 'w')"}
    place.put(place.wheel("good", "1", "torch", files=trap))
    place.put(place.wheel("undeclared", "1", library=extension_library("newer")))
    place.put(place.wheel("lacking", "1", "torch", library=extension_library("old", "libabsent.so.1")))
    found = place.check(status=1)
    assert not (place.folder / "ran").exists()
    assert {name: each["passed"] for name, each in found.items()} == {
        name: place.run(f"import torch, ctypes; ctypes.CDLL('{place.site}/{name}/_C.so')").returncode == 0
        for name in ("good", "undeclared", "lacking")
    }
    assert "lacks 1 of the symbols needed: _ZN3c105newerEv" in found["undeclared"]["problems"][0]
    assert "libabsent.so.1 is needed" in place.verb("check_env", place.python.parents[1], status=1).out


def test_a_wheel_for_another_torch_or_python_is_broken_though_its_symbols_are_there(place):
    place.put(place.wheel("ours", "1+torch2.12.0.cpu", "torch==2.12.0"))
    place.put(place.wheel("theirs", "1+pt213cu126", "torch"))
    place.put(place.wheel("newer", "1", "torch>=2.14"))
    place.put(place.wheel("old-python", "1", "torch", files={"m.cpython-38-x86_64-linux-gnu.so": extension_library()}))
    place.put(place.wheel("cut", "1", "torch", library=extension_library()[:200]))
    found = {name: each["problems"][0] for name, each in place.check(status=1).items()}
    assert "built for torch 2.12.0 (cpu), and this is 2.13.0+cpu" in found["ours"]
    assert "built for torch 2.13.0 (cu12)" in found["theirs"]
    assert "requires torch>=2.14" in found["newer"]
    assert "another Python" in found["old-python"]
    assert "truncated" in found["cut"]


def test_a_healthy_environment_raises_no_alarm(place):
    absent = library("x.so", "", "libabsent.so.1")
    place.put(place.wheel("stable", "1+torch2.10.0.cpu", "torch>=2.10", "torch<2; python_version < '3'"))
    place.put(
        place.wheel(
            "choosy",
            "1",
            "torch",
            files={"b_cuda12.so": absent, "b_cuda13.so": absent, "b_cpu.so": library("x.so", "")},
        )
    )
    place.put(place.wheel("unrelated", "1", "torch; extra == 'more'", library=absent))
    place.put(place.wheel("driven", "1", "torch", library=extension_library("old", "libnvidia-made-up.so.1")))
    place.put(steady_wheel(place.folder, "runtime", "1", {"runtime/libfar.so.1": library("libfar.so.1", "")}))
    place.put(place.wheel("preloading", "1", "torch", library=extension_library("old", "libfar.so.1")))
    found = place.check(status=0)
    assert list(found) == ["choosy", "driven", "preloading", "stable"]
    assert "Something must load it first" in found["preloading"]["notes"][0]
    assert "no GPU driver" in found["driven"]["notes"][0]


def test_an_editable_package_is_checked_in_its_source_tree(place):
    (place.folder / "work/src/mine").mkdir(parents=True)
    (place.folder / "work/src/mine/_C.so").write_bytes(extension_library("newer"))
    (place.folder / "work/src/mine/__init__.py").touch()
    came = {"url": (place.folder / "work").as_uri(), "dir_info": {"editable": True}}
    place.put(steady_wheel(place.folder, "mine", "1", {}), direct_url_json=came)
    # As `setup.py develop` leaves one.
    (egg_info := place.folder / "older/older.egg-info").mkdir(parents=True)
    (egg_info / "PKG-INFO").write_text("Name: older\nVersion: 1\n")
    (egg_info / "top_level.txt").write_text("_C\n")
    (egg_info.parent / "setup.py").touch()
    (egg_info.parent / "_C.so").write_bytes(extension_library("newer"))
    (place.site / "easy-install.pth").write_text(str(egg_info.parent))
    found = place.check(status=1)
    assert f"build it again in {place.folder}/work" in found["mine"]["advice"]
    assert f"build it again in {place.folder}/older" in found["older"]["advice"]


def test_the_cure_names_the_real_source_and_never_a_strangers(place):
    (mine := place.folder / "my project").mkdir()
    git = {"url": "https://example.org/a.git", "vcs_info": {"vcs": "git", "commit_id": COMMIT}, "subdirectory": "op"}
    notes = {
        "folder": {"direct_url_json": {"url": mine.as_uri(), "dir_info": {}}},
        "git": {"direct_url_json": git},
        "named": {},
        "download": {"direct_url_json": {"url": "https://example.org/download-1-py3-none-any.whl"}},
        "conda": {"INSTALLER": "conda\n"},
    }
    for name, note in notes.items():
        place.put(place.wheel(name, "1+pt21cpu", "torch"), **note)
        (place.public.folder / name).mkdir()
        (place.public.folder / name / "index.html").write_text(f'<a href="{name}-1.tar.gz">sdist</a>')
    place.put(place.wheel("unknown", "1+pt21cpu", "torch"))
    found = place.check(status=1)
    assert {name: arguments(each) for name, each in found.items() if each["command"]} == {
        "folder": [str(mine)],
        "git": [f"git+https://example.org/a.git@{COMMIT}#subdirectory=op"],
        "named": ["named==1"],
    }
    assert all(found[name]["advice"] for name in ("download", "conda", "unknown"))


@pytest.mark.parametrize("is_public", [True, False])
def test_a_recorded_sdist_is_named_only_where_an_index_has_those_very_bytes(place, is_public):
    record = json.loads((ROOT / "tests/build_tools/stored/extension_record-47dd41e.json").read_text())
    wheel = place.wheel("mine", "1+torch2.12.0.cpu", "torch==2.12.0")
    record["origin"] = {"sdist": "mine-1.tar.gz", "digest": sha256_file(wheel)}
    record["choices"] |= {"variables": {"FORCE": "a b"}, "config_settings": {}}
    place.put(wheel, extension_record_json=record)
    (place.public.folder / "mine").mkdir()
    link = f'<a href="mine-1.tar.gz#sha256={sha256_file(wheel) if is_public else "0" * 64}">sdist</a>'
    (place.public.folder / "mine/index.html").write_text(link)
    found = place.check(status=1)["mine"]
    assert arguments(found) == ["mine==1", "--env=FORCE=a b"] if is_public else found["command"] is None
