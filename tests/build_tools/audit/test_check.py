import hashlib
import json
import platform
import random

import pytest
from checkout import cache_at
from sample_wheels import DIST_INFO, RECORD_MEMBER, build_record, compile_library, make_wheel, record_row

from build_tools.__main__ import main
from build_tools.audit import manylinux, scan
from build_tools.audit.archive import Archive
from build_tools.audit.check import check_wheel
from build_tools.support.errors import UsageError

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the samples are tagged for x86-64")


def findings(report):
    return {(finding.severity, finding.check) for finding in report.findings}


def with_record(**changes):
    return {RECORD_MEMBER: json.dumps(build_record(**changes)).encode()}


def test_sound_wheel_has_no_findings(tmp_path, library, capsys):
    wheel = make_wheel(tmp_path, {"sample/lib.so": library}, "manylinux_2_17_x86_64")
    assert main(["check_wheel", str(wheel), "--json"]) == 0
    report = json.loads(capsys.readouterr().out)
    assert (report["passed"], report["findings"], report["real_tag"]) == (True, [], "manylinux_2_5_x86_64")
    assert report["search_paths"] == {"sample/lib.so": ["$ORIGIN"]}


def test_wheel_over_the_limit_fails_and_shows_its_largest_member(tmp_path, capsys):
    wheel = make_wheel(tmp_path, {"small": b"x", "large": random.Random(0).randbytes(200_000)})
    assert main(["check_wheel", str(wheel), "--max-size", "0.1"]) == 1
    text = capsys.readouterr().out
    assert "It has 0.2 MB, and the limit is 0.1 MB" in text
    assert text.index("large") < text.index("small")


def test_tag_older_than_the_symbols_used_is_an_error(tmp_path):
    source = "#include <sys/random.h>\nlong draw(char* out) { return getrandom(out, 1, 0); }"  # glibc 2.25
    members = {"lib.so": compile_library(tmp_path, source).read_bytes()}
    report = check_wheel(make_wheel(tmp_path, members, "manylinux2014_x86_64"))
    assert (report.real_tag, findings(report)) == ("manylinux_2_26_x86_64", {("error", "tag")})
    assert check_wheel(make_wheel(tmp_path, members, "manylinux_2_28_x86_64")).passed


@pytest.mark.parametrize(
    ("declared", "real", "true"),
    [
        ("manylinux_2_28_x86_64", "manylinux_2_5_x86_64", True),
        ("manylinux_2_28_aarch64", "manylinux_2_17_x86_64", False),
        ("manylinux_2_28_x86_64", "linux_x86_64", False),
        ("manylinux_2_28_x86_64", "musllinux_x86_64", False),
        ("musllinux_1_2_x86_64", "manylinux_2_17_x86_64", False),
        ("musllinux_1_2_x86_64", "musllinux_x86_64", True),
        ("linux_x86_64", "manylinux_2_39_x86_64", True),
    ],
)
def test_tags_are_compared_by_libc_and_processor(declared, real, true):
    assert manylinux.is_true(declared, real) is true


def test_library_that_is_needed_counts_as_missing_until_it_is_shipped(tmp_path):
    runtime = compile_library(tmp_path, "int f() { return 1; }", "-Wl,-soname,libcudart.so.12", name="libcudart.so.12")
    user = compile_library(tmp_path, "int f(); int g() { return f(); }", runtime).read_bytes()
    report = check_wheel(make_wheel(tmp_path, {"_C.so": user}))
    assert (report.missing_libraries, report.cuda_major) == ({"libcudart.so.12": ["_C.so"]}, {"_C.so": 12})
    assert not check_wheel(
        make_wheel(tmp_path, {"_C.so": user, "libs/renamed.so": runtime.read_bytes()})
    ).missing_libraries


def test_only_torchs_cpp_symbols_count_as_unstable(tmp_path):
    source = """namespace c10 { int a(); } extern "C" int aoti_torch_b(); namespace other { int c10(); }
    int f() { return c10::a() + aoti_torch_b() + other::c10(); }"""
    report = check_wheel(make_wheel(tmp_path, {"_C.so": compile_library(tmp_path, source).read_bytes()}))
    assert report.unstable_torch_symbols == {"_C.so": ["_ZN3c101aEv"]}


def test_leaks_warn_in_any_wheel_and_fail_ours(tmp_path):
    built = compile_library(tmp_path / "my tree", "const char* where = __FILE__;")
    wheel = make_wheel(tmp_path, {"lib.so": built.read_bytes()})
    assert check_wheel(wheel, private_paths=[tmp_path / "elsewhere"]).passed
    assert findings(check_wheel(wheel, private_paths=[tmp_path / "my tree"])) == {("error", "build-path")}

    built = compile_library(tmp_path, "const char* where = __FILE__;", "-Wl,-rpath,$ORIGIN/lib:/opt/gcc/lib")
    wheel = make_wheel(tmp_path, {"lib.so": built.read_bytes()})
    report = check_wheel(wheel)
    assert findings(report) == {("warning", "rpath"), ("warning", "build-path")}
    assert report.build_paths == {"lib.so": [str(tmp_path / "sample.cpp")]}


@pytest.mark.parametrize(
    ("place", "search_path", "is_reached"),
    [
        ("sample-1.0.data/scripts/user.so", "$ORIGIN/../../sample.libs", False),
        ("sample-1.0.data/scripts/user.so", "$ORIGIN/../lib/python3.12/site-packages/sample.libs", True),
        ("sample-1.0.data/platlib/sample/user.so", "$ORIGIN/../sample.libs", True),
        ("sample/user.so", "$ORIGIN/../sample.libs", True),
        ("sample/user.so", "$ORIGIN", False),
    ],
)
def test_a_shipped_library_must_be_reachable_once_installed(tmp_path, place, search_path, is_reached):
    needed = compile_library(tmp_path, "int answer() { return 42; }", "-Wl,-soname,libanswer.so", name="libanswer.so")
    user = compile_library(tmp_path, "int answer(); int f() { return answer(); }", needed, f"-Wl,-rpath,{search_path}")
    wheel = make_wheel(tmp_path, {"sample.libs/libanswer.so": needed.read_bytes(), place: user.read_bytes()})
    assert findings(check_wheel(wheel)) == (set() if is_reached else {("warning", "libraries")})


def test_path_that_straddles_two_chunks_is_found(tmp_path, library):
    content = library.ljust((1 << 20) - 9, b"\0") + b"/home/someone/kernel.cu\0"
    assert check_wheel(make_wheel(tmp_path, {"lib.so": content})).build_paths == {"lib.so": ["/home/someone/kernel.cu"]}


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda text: text.replace(record_row("a.py", b"one"), record_row("a.py", b"two")), "does not match"),
        (lambda text: text.replace(",3\n", ",4\n"), "does not match"),
        (lambda text: text.replace(record_row("a.py", b"one"), record_row("a.py", b"one", "md5")), "sha256 or better"),
        (lambda text: text.replace(record_row("a.py", b"one"), ""), "not listed"),
        (lambda text: text + record_row("gone.py", b""), "not in the wheel"),
        (lambda text: record_row("a.py", b"two") + text, "twice"),
        (lambda text: text + "two,columns\n", "not a table"),
    ],
)
def test_record_must_match_the_members(tmp_path, edit, message):
    (finding,) = check_wheel(make_wheel(tmp_path, {"a.py": b"one"}, edit_record=edit)).findings
    assert (finding.severity, finding.check) == ("error", "record")
    assert message in finding.message


def test_stronger_hashes_and_signatures_are_accepted(tmp_path):
    signature = f"{DIST_INFO}/RECORD.jws"

    def edit(text):
        text = text.replace(record_row(signature, b"{}"), "")
        return text.replace(record_row("a.py", b"one"), record_row("a.py", b"one", "sha512"))

    assert not check_wheel(make_wheel(tmp_path, {"a.py": b"one", signature: b"{}"}, edit_record=edit)).findings


@pytest.mark.parametrize(
    ("declared", "expected"),
    [
        ("8.0;8.6;9.0a+PTX", set()),
        ("8.0 8.6 9.0+PTX 10.0", {("error", "architectures")}),
        ("8.0+PTX 8.6 9.0+PTX", {("error", "architectures")}),
        ("8.0 9.0+PTX", {("warning", "architectures")}),
    ],
)
def test_embedded_architectures_are_held_against_declared_ones(tmp_path, cuda_library, declared, expected):
    note = json.dumps({"env": {"TORCH_CUDA_ARCH_LIST": declared}}).encode()
    report = check_wheel(make_wheel(tmp_path, {"_C.so": cuda_library.read_bytes(), "cpp_lib.json": note}))
    assert {finding for finding in findings(report) if finding[1] == "architectures"} == expected
    assert report.cuda_major["_C.so"] >= 11


def test_bundled_nccl_must_be_what_the_record_says_and_does_not_count_as_our_kernels(tmp_path, cuda_library):
    content = cuda_library.read_bytes()
    nccl = {"mode": "full", "file": "libnccl.so", "sha256": hashlib.sha256(content).hexdigest()}
    nccl["architectures"] = ["8.0", "8.6", "9.0"]

    def audit(**changes):
        report = check_wheel(make_wheel(tmp_path, {"engine/lib/libnccl.so": content} | with_record(**changes)))
        return {check for severity, check in findings(report) if severity == "error"}, report.size_limit

    assert audit(nccl=nccl) == (set(), 300_000_000)  # A record of the first two releases names no limit.
    assert audit(nccl=nccl, size_limit=7) == (set(), 7_000_000)
    assert audit(nccl=nccl | {"mode": "pruned", "architectures": ["9.0"]}) == ({"nccl"}, 100_000_000)
    assert audit(nccl=nccl | {"sha256": "0" * 64})[0] == {"nccl"}
    assert audit(nccl=nccl, cuda={"architectures": ["9.0"], "ptx": "9.0"})[0] == {"architectures"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"format_version": 2}, "has format version 2"),
        ({"cuda": [1]}, "is not valid"),
        ({"cuda": {"version": 12.9, "architectures": ["9.0"]}}, "cuda.version must be a text"),
        ({"toolchain": {"host": {}}}, "toolchain.host must be a text"),
    ],
)
def test_build_record_that_cannot_be_understood_is_refused(tmp_path, changes, message):
    with pytest.raises(UsageError, match=message):
        check_wheel(make_wheel(tmp_path, with_record(**changes)))


def test_large_member_is_inflated_once_unless_it_or_the_memo_changes(tmp_path, library, monkeypatch):
    inflated = []
    chunks = Archive.chunks
    monkeypatch.setattr(
        Archive, "chunks", lambda self, member: inflated.append(member.filename) or chunks(self, member)
    )
    content = library.ljust(scan.MEMO_FROM_BYTES, b"\0")
    wheel, cache = make_wheel(tmp_path, {"big.so": content}), cache_at(tmp_path / "cache")

    first = check_wheel(wheel, memo=cache.memo)
    assert check_wheel(wheel, memo=cache.memo) == first
    assert inflated.count("big.so") == 1

    (entry,) = cache.folder("audits").glob("*/result")
    entry.write_bytes(entry.read_bytes().replace(b"x86_64", b"x86_65"))
    assert check_wheel(wheel, memo=cache.memo) == first

    damaged = bytearray(wheel.read_bytes())
    damaged[200] ^= 1  # The zip directory and RECORD still describe the old content.
    wheel.write_bytes(damaged)
    assert not check_wheel(wheel, memo=cache.memo).passed


def test_a_false_tag_names_only_the_members_that_break_it(tmp_path, library):
    source = 'extern "C" long getrandom(void*, long, int); long draw(char* out) { return getrandom(out, 1, 0); }'
    members = {"fine.so": library, "new.so": compile_library(tmp_path, source).read_bytes()}
    (finding,) = check_wheel(make_wheel(tmp_path, members, "manylinux2014_x86_64")).findings
    assert finding.members == ("new.so",)
    assert "because of new.so." in finding.message


def test_repeated_warnings_take_one_line_and_stay_whole_in_json(tmp_path):
    leaky = compile_library(tmp_path, "", "-Wl,-rpath,/opt/lib").read_bytes()
    report = check_wheel(make_wheel(tmp_path, {f"{number}.so": leaky for number in range(9)}))
    (line,) = (line for line in report.to_text().splitlines() if line.startswith("warning"))
    assert "9 times" in line
    assert "0.so, 1.so, 2.so and 6 more" in line
    assert len(report.document()["findings"]) == 9
