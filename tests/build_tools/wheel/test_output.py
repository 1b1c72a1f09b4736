"""What a build prints."""

import os
import pty
import re
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
from tiny_project import CPU_ONLY


@pytest.fixture
def project(project):
    for number in range(5):
        project.write(f"csrc/cpu/part{number}.cpp", f"int part{number}() {{ return {number}; }}\n")
    project.commit()
    return project


def test_phases_and_warnings_are_shown_and_the_files_go_to_the_log(project):
    project.write("csrc/cpu/careless.cpp", "int careless() { int unused; return 0; }\n")
    result = project.run("build_wheel", *CPU_ONLY)
    assert Path(result.stdout.strip()).is_file()
    for shown in ("Compiling 8 files", "warning: unused variable", "Auditing", "sha256: "):
        assert shown in result.stderr
    assert "part3.cpp" not in result.stderr
    assert "\x1b" not in result.stderr
    logged = Path(re.search(r"(?m)^Log: (.+)$", result.stderr)[1]).read_text()
    assert "] csrc/cpu/part3.cpp" in logged
    assert "warning: unused variable" in logged


def test_verbose_shows_the_files_and_the_command_that_failed(project):
    project.write("csrc/cpu/broken.cpp", "int broken() { return missing; }\n")
    plain, verbose = (project.run("build_wheel", *CPU_ONLY, *more, status=1).stderr for more in ([], ["--verbose"]))
    for said in (plain, verbose):
        assert said.count("was not declared in this scope") == 1
    for detail in ("] csrc/cpu/broken.cpp", "-Wall"):
        assert detail in verbose
        assert detail not in plain


@pytest.mark.slow
def test_a_terminal_gets_a_progress_bar(project):
    ours, theirs = pty.openpty()
    command = [sys.executable, "-m", "build_tools", "build_wheel", *CPU_ONLY]
    variables, shown = {**os.environ, "TERM": "xterm", "COLUMNS": "100"}, b""
    with subprocess.Popen(command, cwd=project.root, env=variables, stdout=subprocess.PIPE, stderr=theirs) as build:
        os.close(theirs)
        with suppress(OSError):  # which is how a terminal ends
            while chunk := os.read(ours, 4096):
                shown += chunk
        os.close(ours)
        assert build.stdout.read().endswith(b".whl\n")
    assert re.search(r"Compiling .*━.*\d+/\d+", shown.decode())
