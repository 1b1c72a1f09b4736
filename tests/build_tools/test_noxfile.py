import json
import subprocess
import sys

from build_tools.files import ROOT


def nox(*arguments):
    return subprocess.run([sys.executable, "-m", "nox", *arguments], cwd=ROOT, capture_output=True, text=True)


def test_a_bare_nox_lints_and_tests():
    assert [session["name"] for session in json.loads(nox("--list", "--json").stdout)] == ["lint", "tests"]


def test_a_session_passes_on_its_options_and_the_status_for_bad_usage():
    result = nox("-s", "build_wheel", "--", "--cuda-archs", "8.0 hopper")
    assert (result.returncode, result.stdout) == (2, "")
    assert "'hopper' is not a GPU architecture" in result.stderr
