import io
import struct
import zipfile

import pytest
from mutations import mutated_bytes, outcomes
from sample_wheels import make_wheel

from build_tools.__main__ import main
from build_tools.audit import archive, fatbin
from build_tools.audit.check import check_wheel
from build_tools.audit.elf import DamagedLibraryError, Elf
from build_tools.shipping.reproduce.compare import compare
from build_tools.support.errors import UsageError


def patch_directory(wheel, offset, layout, value):
    """Overwrite a field of the first entry in the zip directory."""
    content = bytearray(wheel.read_bytes())
    struct.pack_into(layout, content, content.index(b"PK\1\2") + offset, value)
    wheel.write_bytes(content)


@pytest.mark.parametrize("name", ["../up.py", "/etc/x", "C:/x", "a/../../x", "a\\b", "a//b", "./a", "a\x1b[2J\npassed"])
def test_unsafe_name_fails_and_is_printed_as_text(tmp_path, capsys, name):
    assert main(["check_wheel", str(make_wheel(tmp_path / "in", {name: b""}))]) == 1
    text = capsys.readouterr().out
    assert "error [archive]" in text
    assert "\x1b" not in text
    assert "\npassed" not in text
    assert [path.name for path in tmp_path.iterdir()] == ["in"]


def test_links_and_repeated_names_fail(tmp_path):
    wheel = make_wheel(tmp_path, {"a.py": b""})
    patch_directory(wheel, 38, "<I", 0o120777 << 16)
    with zipfile.ZipFile(wheel, "a") as file, pytest.warns(UserWarning, match="Duplicate"):
        file.writestr("a.py", b"")
    link, repeat = (finding.message for finding in check_wheel(wheel).findings)
    assert "symbolic link" in link
    assert "2 times" in repeat


@pytest.mark.parametrize(
    ("offset", "layout", "value", "message"),
    [
        (24, "<I", 4_000_000_000, "times its size"),
        (20, "<I", 1_000_000, "overlap"),
        (10, "<H", zipfile.ZIP_BZIP2, "other than deflate"),
        (8, "<H", 1, "encrypted"),
    ],
)
def test_bombs_are_refused_before_anything_is_inflated(tmp_path, offset, layout, value, message):
    wheel = make_wheel(tmp_path, {"a": b"a"})
    patch_directory(wheel, offset, layout, value)
    with pytest.raises(UsageError, match=message):
        check_wheel(wheel)


def test_member_that_understates_its_size_is_cut_off_and_fails(tmp_path):
    wheel = make_wheel(tmp_path, {"a": bytes(10_000_000)})
    patch_directory(wheel, 24, "<I", 10)
    assert "a: it cannot be unpacked" in check_wheel(wheel).findings[0].message


@pytest.mark.parametrize("limit", ["MAX_MEMBERS", "MAX_UNPACKED_BYTES", "MAX_INDEX_BYTES"])
def test_each_limit_is_enforced_and_named(tmp_path, monkeypatch, limit):
    monkeypatch.setattr(archive, limit, 50)
    with pytest.raises(UsageError, match="the limit is 50"):
        check_wheel(make_wheel(tmp_path, {f"file{index}": b"x" for index in range(60)}))


def test_what_is_no_wheel_exits_2_with_the_cure(tmp_path, capsys):
    wheel = make_wheel(tmp_path, {})
    (tmp_path / "renamed.zip").write_bytes(wheel.read_bytes())
    wheel.write_bytes(wheel.read_bytes()[:-30])
    for path, cure in [(wheel, "again"), (tmp_path / "renamed.zip", "original name"), (tmp_path, "path of a .whl")]:
        assert main(["check_wheel", str(path)]) == 2
        assert cure in capsys.readouterr().err


@pytest.mark.parametrize("length", [4, 40, 64, 4000, -1])
def test_truncated_library_fails(tmp_path, library, length):
    (finding,) = check_wheel(make_wheel(tmp_path, {"lib.so": library[:length]})).findings
    assert (finding.severity, finding.check) == ("error", "damage")
    assert "truncated" in finding.message


def test_mutated_libraries_end_in_a_report(tmp_path, library):
    tables = [range(4, 64), range(len(library) - 2000, len(library))]
    kinds = {"SHT_DYNAMIC", "SHT_DYNSYM", "SHT_GNU_verneed", "SHT_STRTAB"}
    tables += [range(s.offset, s.offset + s.size) for s in Elf(io.BytesIO(library)).sections if s.kind in kinds]
    sound, damaged = make_wheel(tmp_path / "sound", {"lib.so": library}), []

    def attempt(chance):
        wheel = make_wheel(tmp_path, {"lib.so": mutated_bytes(library, chance, tables)})
        compare(sound, wheel)  # which reads the tables that the audit of a wheel by itself does not
        report = check_wheel(wheel)
        damaged.extend(finding for finding in report.findings if finding.check == "damage")
        return report.to_text().splitlines()[-1].partition(":")[0]

    assert outcomes(range(300), attempt, ()) == {"passed", "FAILED"}
    assert 30 < len(damaged) < 300


def test_mutated_gpu_code_is_read_or_called_damaged(cuda_library):
    content, read = cuda_library.read_bytes(), []
    parts = [part for each in fatbin.fatbins(Elf(io.BytesIO(content))) for part in (each, *each.images)]
    headers = [range(part.offset, part.offset + 48) for part in parts]

    def attempt(chance):
        read.append(fatbin.embedded(Elf(io.BytesIO(mutated_bytes(content, chance, headers)))))
        return "read"

    assert outcomes(range(100), attempt, DamagedLibraryError) == {"read", "refused"}
    assert len(read) < 90


def test_mutated_archives_end_in_a_verdict(tmp_path):
    wheel = make_wheel(tmp_path, {"a.py": b"print(1)\n" * 20, "note.json": b"{}"})
    content, sound = wheel.read_bytes(), make_wheel(tmp_path / "sound", {})

    def attempt(chance):
        wheel.write_bytes(mutated_bytes(content, chance, [range(len(content))]))
        compare(sound, wheel)
        return check_wheel(wheel).passed

    assert outcomes(range(1000), attempt, UsageError) == {True, False, "refused"}
