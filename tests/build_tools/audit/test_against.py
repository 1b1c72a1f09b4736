"""check_wheel --against, on a real environment whose torch is a few small real libraries."""

import ctypes
import json
import platform
import venv
import zipfile
from dataclasses import replace

import pytest
from sample_wheels import DIST_INFO, compile_library, make_wheel, record_row

from build_tools.__main__ import main
from build_tools.audit.check import check_wheel
from build_tools.descriptions.target import Architecture
from build_tools.making.host import describe_host

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the samples are tagged for x86-64")


def shared(folder, name, source, *flags):
    return compile_library(folder, source, "-nostdlib", f"-Wl,-soname,{name}", *flags, name=name)


@pytest.fixture(scope="module")
def host(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    venv.create(folder, symlinks=True)
    torch = next(folder.glob("lib/*/site-packages")) / "torch"
    torch.mkdir()
    (torch / "__init__.py").write_text("raise SystemExit('torch was imported')")
    (torch / "version.py").write_text("__version__ = '2.13.0+cu130'\ncuda: Optional[str] = '13.0'\n")
    (torch.parent / "torch-2.13.0.dist-info").mkdir()
    (torch.parent / "torch-2.13.0.dist-info/METADATA").write_text("Name: torch\nVersion: 2.13.0+cu130\n")
    c10 = shared(torch / "lib", "libc10_cuda.so", "namespace c10 { int old() { return 1; } }")
    shared(torch / "lib", "libtorch_python.so", "", c10, "-Wl,-rpath,$ORIGIN")
    return describe_host(str(folder / "bin/python"))


def errors(report):
    return {each.check: each.message for each in report.findings if each.severity == "error"}


def extension(folder, host, symbol, *flags):
    source = f"namespace c10 {{ int {symbol}(); }} int f() {{ return c10::{symbol}(); }}"
    return shared(folder, "_C.so", source, host.site_packages / "torch/lib/libc10_cuda.so", *flags)


@pytest.mark.parametrize("symbol", ["old", "newer"])
def test_the_verdict_on_a_torch_symbol_is_the_real_loaders(tmp_path, host, symbol):
    library = extension(tmp_path, host, symbol)
    report = check_wheel(make_wheel(tmp_path, {"sample/_C.so": library.read_bytes()}), against=host)
    ctypes.CDLL(str(host.site_packages / "torch/lib/libtorch_python.so"))
    if symbol == "old":
        assert ctypes.CDLL(str(library))._Z1fv() == 1
        assert report.passed
    else:
        with pytest.raises(OSError, match="_ZN3c105newerEv"):
            ctypes.CDLL(str(library))
        assert "sample/_C.so: torch 2.13.0+cu130 lacks 1 of the symbols needed: _ZN3c105newerEv" in str(errors(report))


def test_a_library_must_be_found_and_new_enough(tmp_path, host):
    for version in ("1", "2"):
        (tmp_path / "map").write_text(f"DEP_{version} {{ global: *; }};")
        shared(tmp_path / version, "libdep.so.1", "int d() { return 1; }", f"-Wl,--version-script={tmp_path}/map")
    user = shared(tmp_path, "user.so", "int d(); int f() { return d(); }", tmp_path / "2/libdep.so.1").read_bytes()
    wheel = make_wheel(tmp_path, {"a.so": user, "b.so": user})
    assert errors(check_wheel(wheel, against=host))["libraries"].startswith("a.so, b.so: libdep.so.1 is needed")
    old, new = (check_wheel(wheel, against=replace(host, library_path=[tmp_path / each])) for each in "12")
    assert "lacks DEP_2" in errors(old)["libraries"]
    assert new.passed


def test_one_of_several_numbered_builds_is_enough(tmp_path, host):
    good, bad = (extension(tmp_path, host, symbol).read_bytes() for symbol in ("old", "newer"))

    def passes(members):
        return check_wheel(make_wheel(tmp_path, members), against=host).passed

    assert passes({"x_cuda12.so": bad, "x_cuda13.so": good})
    assert not passes({"x_cuda12.so": bad, "x_cuda13.so": bad})
    assert not passes({"x_cuda.so": bad, "x_cpu.so": good})


def test_another_cuda_than_torchs_fails_with_its_unstable_abi(tmp_path, host):
    runtime = shared(tmp_path, "libcudart.so.12", "")
    members = {"_C.so": extension(tmp_path, host, "old", runtime).read_bytes(), runtime.name: runtime.read_bytes()}
    expected = {"cuda": "_C.so: built for CUDA 12, and torch 2.13.0+cu130 is for CUDA 13."}
    assert errors(check_wheel(make_wheel(tmp_path, members), against=host)) == expected


@pytest.mark.parametrize(
    ("gpu", "driver", "failed"),
    [("8.9", 13, set()), ("12.0", 13, set()), ("7.5", 13, {"gpu"}), ("9.0", 11, {"driver"})],
)
def test_the_gpu_and_its_driver_must_run_the_code(tmp_path, host, cuda_library, gpu, driver, failed):
    machine = replace(host, gpus=[Architecture.parse(gpu)], driver_cuda=driver)
    assert (
        set(errors(check_wheel(make_wheel(tmp_path, {"k.so": cuda_library.read_bytes()}), against=machine))) == failed
    )


def test_the_driver_is_asked_for_its_cuda(tmp_path, host, monkeypatch):
    shared(tmp_path, "libcuda.so.1", 'extern "C" int cuDriverGetVersion(int* out) { *out = 12040; return 0; }')
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    assert describe_host(str(host.python)).driver_cuda == 12


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("Requires-Dist: Torch==2.13.*", None),
        ("Requires-Dist: absent; extra == 'more' or sys_platform == 'win32'", None),
        ("Requires-Dist: torch>=2.14", "requires torch>=2.14, and 2.13.0+cu130 is installed"),
        ("Requires-Dist: absent>1", "not installed: absent>1"),
        ("Requires-Dist: ???", "cannot be read"),
        ("Requires-Python: <3.9", "requires Python <3.9"),
    ],
)
def test_required_versions_must_be_installed(tmp_path, host, line, reason):
    members = {f"{DIST_INFO}/METADATA": f"Name: sample\n{line}\n", f"{DIST_INFO}/WHEEL": "Tag: py3-none-any\n"}
    with zipfile.ZipFile(wheel := tmp_path / "sample-1.0-py3-none-any.whl", "w") as archive:
        for name, text in members.items():
            archive.writestr(name, text)
        archive.writestr(f"{DIST_INFO}/RECORD", "".join(record_row(name, members[name].encode()) for name in members))
    found = errors(check_wheel(wheel, against=host))
    assert reason in found["requires"] if reason else not found


def test_several_wheels_are_all_reported_and_the_worst_status_wins(tmp_path, host, capsys):
    wheels = [str(make_wheel(tmp_path, {}, platform)) for platform in ("win_amd64", "any")]
    assert main(["check_wheel", *wheels, "--against", str(host.python.parents[1]), "--json"]) == 1
    assert [[each["check"] for each in report["findings"]] for report in json.loads(capsys.readouterr().out)] == [
        ["tag"],
        [],
    ]
    assert main(["check_wheel", str(tmp_path / "absent.whl"), *wheels]) == 2
    assert "2 of 3 wheels passed\nFAILED: absent.whl" in capsys.readouterr().out


def test_a_program_that_is_no_python_is_refused(tmp_path, capsys):
    assert main(["check_wheel", str(make_wheel(tmp_path, {})), "--against", "true"]) == 2
    assert "does not answer as a Python" in capsys.readouterr().err


def test_a_library_of_operators_with_an_undefined_symbol_will_not_load(tmp_path, host):
    source = "namespace c10 { int old(); } int never_written(); int f() { return c10::old() + never_written(); }"
    library = shared(tmp_path, "_C.so", source, host.site_packages / "torch/lib/libc10_cuda.so")
    wheel = make_wheel(tmp_path, {"sample/_C.so": library.read_bytes()})
    assert "never_written" in errors(check_wheel(wheel, against=host))["symbols"]
