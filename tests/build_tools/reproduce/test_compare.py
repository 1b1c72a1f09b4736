import json
import zipfile

import pytest
from release_index import write_wheel
from sample_wheels import DIST_INFO, RECORD_MEMBER, build_record, compile_library, make_wheel

from build_tools.__main__ import main
from build_tools.shipping.reproduce.compare import compare


def differences(first, second):
    return list(map(str, compare(first, second)))


def repacked(wheel, target, edit=lambda entry: None, order=list, level=1):
    with zipfile.ZipFile(wheel) as source, zipfile.ZipFile(target, "w") as copy:
        for entry in order(source.infolist()):
            content = source.read(entry)
            edit(entry)
            copy.writestr(entry, content, compresslevel=level)
    return target


@pytest.fixture
def wheel(tmp_path):
    return make_wheel(tmp_path, {"a.py": b"".join(b"x = %d\n" % (n * n) for n in range(3000))})


def test_same_bytes_have_no_differences(wheel, tmp_path):
    assert differences(wheel, repacked(wheel, tmp_path / "copy.whl")) == []


def test_library_is_compared_by_section(tmp_path):
    wheels = []
    for time in ("10:00:00", "10:00:07"):
        library = compile_library(tmp_path, f'const char* built = "{time}";').read_bytes()
        wheels.append(make_wheel(tmp_path / time, {"lib.so": library}))
    cause, *consequences = (line for line in differences(*wheels) if "zip entry" not in line)
    assert cause.startswith("lib.so: section .rodata differs from byte 7")
    assert '"10:00:00." against "10:00:07."' in cause
    assert consequences[-1].startswith(f"{DIST_INFO}/RECORD: differs")


def test_added_and_removed_members_are_named(wheel, tmp_path):
    lines = differences(wheel, make_wheel(tmp_path / "other", {"b.py": b""}))
    assert lines[:2] == ["a.py: only in the first", "b.py: only in the second"]


def test_a_member_with_no_name_is_a_difference_like_any_other(wheel, tmp_path):
    nameless = tmp_path / "nameless.whl"
    nameless.write_bytes(wheel.read_bytes().replace(b"a.py", b"\0.py"))
    assert differences(wheel, nameless) == ["a.py: only in the first", ": only in the second"]


@pytest.mark.parametrize(
    ("change", "expected"),
    [
        ({"edit": lambda entry: setattr(entry, "date_time", (2001, 1, 1, 0, 0, 0))}, "another time"),
        ({"edit": lambda entry: setattr(entry, "external_attr", 0o755 << 16)}, "another mode"),
        ({"level": 9}, "a.py: the same content, compressed differently"),
        ({"order": reversed}, "their order"),
    ],
)
def test_difference_in_the_packing_is_told_from_one_in_the_content(wheel, tmp_path, change, expected):
    assert expected in differences(wheel, repacked(wheel, tmp_path / "copy.whl", **change))[0]


def test_changed_content_comes_before_any_difference_of_compression(tmp_path):
    same = {f"a{number}.py": b"".join(b"x = %d\n" % (n * n) for n in range(3000)) for number in range(3)}
    first, second = (make_wheel(tmp_path / text, same | {"z.py": text.encode()}) for text in ("old", "new"))
    lines = differences(first, repacked(second, tmp_path / "copy.whl", level=9))
    assert lines[0].startswith("z.py: differs")
    assert "a0.py: the same content, compressed differently" in lines


def test_two_releases_differ_in_their_records_pins_and_dependencies_first(tmp_path, capsys):
    def release(version, torch):
        record = json.dumps(build_record(version=version, pins={"torch": torch}))
        return str(write_wheel(tmp_path, "x", version, {RECORD_MEMBER: record}, requires=[f"torch>={torch}", "numpy"]))

    first, second = release("1", "2.10"), release("2", "2.13")
    assert main(["diff_wheels", first, second, "--json"]) == 1
    found = json.loads(capsys.readouterr().out)["differences"]
    assert [(each["kind"], each["subject"], each["text"]) for each in found[:4]] == [
        ("record", "version", "1 -> 2"),
        ("pin", "torch", "2.10 -> 2.13"),
        ("dependency", "torch", ">=2.10 -> >=2.13"),
        ("metadata", "Version", "1 -> 2"),
    ]
    assert not [each for each in found if "only in" in each["text"]]
    assert main(["diff_wheels", first, first]) == 0
    assert main(["diff_wheels", first, str(tmp_path / "absent.whl")]) == 2


def test_symbols_are_compared_across_the_names_of_two_pythons(tmp_path):
    wheels = []
    for python, function in (("311", "gone"), ("312", "added")):
        library = compile_library(tmp_path, f'extern "C" void kept() {{}} extern "C" void {function}() {{}}')
        wheels.append(make_wheel(tmp_path / python, {f"_C.cpython-{python}-linux.so": library.read_bytes()}))
    assert "_C.cpython-311-linux.so: defines gone only in the first; added only in the second" in differences(*wheels)
