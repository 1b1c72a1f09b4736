"""The kernel developer's loop: an editable install, an editor's view, and a crash traced to its line."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
from checkout import ROOT, pinned_program
from sample_wheels import compile_library, pinned_compiler
from tiny_project import CPU_ONLY, EXPORT, member, record

from build_tools.making.wheel.prebuilt import unpack_prebuilt
from build_tools.support.errors import ToolError

CRASH = f"""{EXPORT} int crash(int* nowhere) {{
  return *nowhere + 1;
}}
"""
REPORTER = """#include <execinfo.h>
#include <signal.h>
[[gnu::constructor]] static void report() {
  sysv_signal(SIGSEGV, [](int) { void* stack[8]; backtrace_symbols_fd(stack, backtrace(stack, 8), 2); });
}"""


def real_sources(project):
    shutil.rmtree(project.root / "csrc")
    shutil.copytree(ROOT / "csrc", project.root / "csrc")


@pytest.mark.slow
def test_develop_installs_the_checkout_and_then_compiles_an_edited_file_alone(project, tmp_path):
    python = project.run("develop", *CPU_ONLY).stdout.strip()
    entries = json.loads((project.root / "compile_commands.json").read_text())
    assert [entry["file"] for entry in entries] == ["csrc/cpu/answer.cpp", "csrc/cpu/where.cpp"]
    library = project.root / "engine/lib/libpinion_cpu.so"
    before = library.read_bytes()

    project.edit("csrc/cpu/where.cpp", "__FILE__", '"edited"')
    project.edit("engine/cli.py", "tiny", "edited")
    assert "Compiled: csrc/cpu/where.cpp\n" in project.run("develop", *CPU_ONLY).stderr
    assert (b"edited" in before, b"edited" in library.read_bytes()) == (False, True)
    assert subprocess.check_output([Path(python).with_name("engine")], cwd=tmp_path) == b"edited\n"
    assert project.git("status", "--porcelain").split()[1::2] == ["csrc/cpu/where.cpp", "engine/cli.py"]


def test_prebuilt_needs_no_compiler_and_names_what_differs(project, tmp_path, monkeypatch):
    wheel = project.build(out=tmp_path / "out")
    project.write("engine/more.py", "")
    project.commit()
    monkeypatch.setenv("ENGINE_BUILD_CACHE", str(tmp_path / "empty"))
    unpack_prebuilt(project.load(), wheel)
    assert not (tmp_path / "empty").exists()
    assert (project.root / "engine/lib/libpinion_cpu.so").read_bytes() == member(wheel, "libpinion_cpu.so")
    installed = json.loads((project.root / "engine/lib/build_record.json").read_text())
    assert installed["commit"] == project.git("rev-parse", "HEAD")

    project.edit("csrc/answer.h", "42", "43")
    project.write("csrc/cpu/new.h", "")
    project.edit("pyproject.toml", "-Wall", "-Wextra")
    with pytest.raises(ToolError, match=r"answer.h: changed\n  csrc/cpu/new.h: only here\n  the compilers' commands: "):
        unpack_prebuilt(project.load(), wheel)


def test_a_damaged_prebuilt_wheel_is_named_with_the_cure(project, tmp_path):
    wheel = project.build(out=tmp_path / "out")
    with zipfile.ZipFile(wheel) as archive:
        library = archive.getinfo("engine/lib/libpinion_cpu.so")
    with wheel.open("r+b") as file:
        file.seek(library.header_offset + library.compress_size // 2)
        file.write(b"damage")
    with pytest.raises(ToolError, match=r"libpinion_cpu\.so in .*\.whl: it cannot be unpacked .* Get the wheel again"):
        unpack_prebuilt(project.load(), wheel)
    assert not list(project.root.glob("engine/lib/*"))


@pytest.mark.slow
def test_develop_takes_cuda_kernels_and_nccl_from_a_prebuilt_wheel(project, tmp_path):
    wheel = project.build("pruned", "9.0", out=tmp_path / "out")
    result = project.run("develop", "--prebuilt", wheel, ENGINE_COMPILE_CACHE=tmp_path / "nothing compiled")
    assert not (tmp_path / "nothing compiled/libraries").exists()
    assert subprocess.check_output([Path(result.stdout.strip()).with_name("engine")], cwd=tmp_path) == b"tiny\n"
    for name in ("libpinion_cuda.so", record(wheel)["nccl"]["file"]):
        assert (project.root / "engine/lib" / name).read_bytes() == member(wheel, name)


def test_the_address_of_a_planted_crash_becomes_a_file_and_a_line(project, tmp_path):
    project.write("csrc/cpu/crash.cpp", CRASH)
    wheel, symbols = map(Path, project.run("build_wheel", *CPU_ONLY, "--symbols").stdout.splitlines())
    library = tmp_path / "libpinion_cpu.so"
    library.write_bytes(member(wheel, library.name))
    assert b".debug_line" not in library.read_bytes()
    needs = [
        compile_library(tmp_path, REPORTER),
        compile_library(tmp_path, "", "-Wl,-soname,libtorch_cpu.so", name="t"),
    ]
    script = "import ctypes, sys; [ctypes.CDLL(path) for path in sys.argv[1:]][-1].crash(None)"
    crash = subprocess.run([sys.executable, "-c", script, *needs, library], capture_output=True, text=True)
    assert crash.returncode == -signal.SIGSEGV

    address = re.search(r"libpinion_cpu\.so\((\w*\+\w+)\)", crash.stderr)[1].lstrip("+")
    zipfile.ZipFile(symbols).extractall(tmp_path / "symbols")
    addr2line = str(pinned_compiler()).replace("-g++", "-addr2line")
    place = subprocess.check_output([addr2line, "-e", tmp_path / "symbols/libpinion_cpu.so.debug", address], text=True)
    assert place == "./csrc/cpu/crash.cpp:2\n"


@pytest.mark.parametrize("architectures", ["none", pytest.param("9.0", marks=pytest.mark.slow)])
def test_a_debug_wheel_has_symbols_and_says_so(project, architectures):
    plain = project.build(architectures=architectures, out=project.root / "build")
    debug = project.build(architectures=architectures, debug=True)
    assert (record(plain)["debug"], record(debug)["debug"]) == (False, True)
    assert [b".debug_info" in member(wheel, "_cpu.so") for wheel in (plain, debug)] == [False, True]
    if architectures != "none":
        assert [b".nv_debug_line_sass" in member(wheel, "_cuda.so") for wheel in (plain, debug)] == [False, True]


@pytest.mark.slow
@pytest.mark.timeout(1800)
def test_clangd_reads_the_real_kernels_without_an_error(project):
    clangd = pinned_program("clangd")
    real_sources(project)
    project.write("csrc/cpu/wrong.cpp", "#ifdef __clang__\nint wrong = missing;\n#endif\n")
    project.run("develop", "--nccl", "none", "--cuda-archs", "9.0")

    def errors(name):
        command = [clangd, f"--check={name}", "--check-locations=false", "--log=error"]
        return subprocess.run(command, cwd=project.root, capture_output=True, text=True).stderr

    assert "undeclared identifier 'missing'" in errors("csrc/cpu/wrong.cpp")
    for entry in json.loads((project.root / "compile_commands.json").read_text()):
        assert "wrong" in entry["file"] or not errors(entry["file"]), entry["file"]


@pytest.mark.slow
@pytest.mark.timeout(3600)
def test_the_cpu_kernels_pass_under_addresssanitizer_and_ubsan(project):
    real_sources(project)
    for name in ("engine", "tests"):
        shutil.rmtree(project.root / name, ignore_errors=True)
        shutil.copytree(ROOT / name, project.root / name, ignore=shutil.ignore_patterns("lib", "__pycache__"))
    sanitize = '"-fsanitize=address,undefined", "-fno-sanitize-recover=all"'
    project.edit("pyproject.toml", 'flags = ["-Wall"]', f'flags = ["-O1", {sanitize}]\nlink-flags = [{sanitize}]')
    project.write("csrc/cpu/planted.cpp", f"{EXPORT} int past(int* a, int i) {{ return a[i] + i; }}\n")
    python = project.run("develop", *CPU_ONLY).stdout.strip()
    runtimes = pinned_compiler().parents[1] / "lib"
    variables = os.environ | {
        "LD_PRELOAD": f"{runtimes}/libasan.so {runtimes}/libubsan.so {runtimes}/libstdc++.so.6",
        # Python frees little at its end, and the sanitizer's own stack frames are not aligned for AVX-512.
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    }

    def run(*arguments):
        return subprocess.run([python, *arguments], cwd=project.root, env=variables, capture_output=True, text=True)

    past = "import ctypes as c, torch; a = torch.full([64], 2**31 - 1, dtype=torch.int32); "
    past += "c.CDLL('engine/lib/libpinion_cpu.so').past(c.c_void_p(a.data_ptr()), {})"
    assert "heap-buffer-overflow" in run("-c", past.format(64)).stderr
    assert "signed integer overflow" in run("-c", past.format(1)).stderr
    result = run("-m", "pytest", "tests/engine/native", "-m", "not gpu and not slow", "--capture=sys", "-x", "-q")
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:6000]
