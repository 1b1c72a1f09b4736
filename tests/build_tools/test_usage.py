import os
import shutil
import subprocess
import sys

import pytest
from checkout import ROOT
from plain_project import plain_project
from release_index import write_wheel

from build_tools.__main__ import main


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("build", "choose from"),
        ("pins --chek", "pins [-h] [--check | --bump"),
        ("build_wheel --out other-1-py3-none-any.whl/dist --cuda-archs ?", "other-1-py3-none-any.whl is not a folder"),
        ("build_wheel --timings . --cuda-archs ?", "is a folder"),
        ("bisect torch --good 1 --bad 2 --reports other-1-py3-none-any.whl -- true", "is not a folder"),
        ("dist_tests --wheel missing.whl", "missing or damaged"),
        ("dist_tests --wheel .", "missing or damaged"),
        ("dist_tests --wheel other-1-py3-none-any.whl", "not named as a wheel of pinion-engine"),
        ("dist_tests --current-env --image test", "not allowed with"),
        ("build_extension . --torch 2.13.0 --torch=2.14.1", "--torch: takes one value, and was given 2.13.0 and 2.14"),
        ("cache prune --days 1 --days 2", "--days: takes one value"),
        ("verify a.whl --identity https://a --identity https://b", "--identity: takes one value"),
        ("tests -k one -- -k other", "-k is given twice"),
        ("ci --all --step lint", "not allowed with"),
        ("ci --all --base main", "not allowed with"),
        ("cache prune --days nan", "not a number of days"),
        ("index here --max-age=-1", "not a number of days"),
        ("compat --python 3.x", "not a Python version"),
        ("compat --torch latest", "oldest or newest"),
        ("bisect torch==2 --good 1 --bad 2 -- true", "not a package name"),
        ("bisect torch --good one --bad 2 -- true", "not a version"),
        ("bisect torch --good 1 --bad 2", "COMMAND"),
        ("bisect torch --commits --good 1 --bad 2 -- true", "takes no NAME"),
        ("bisect torch --good 1 --bad 2 --nccl none -- true", "Leave out --nccl"),
        ("reproduce a.whl --debug --arch aarch64", "Leave out --debug and --arch"),
        ("verify a.whl", "--key or --identity"),
        ("verify a.whl --key a.pem --identity https://a", "not allowed with"),
    ],
)
def test_a_bad_option_is_refused_before_any_work(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    write_wheel(tmp_path, "other", "1", {})
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main(words.split()))
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "variables", "message"),
    [
        ("build_wheel", {"MAX_JOBS": "many"}, "MAX_JOBS is 'many'"),
        ("build_wheel", {"TORCH_CUDA_ARCH_LIST": "Hoper"}, "TORCH_CUDA_ARCH_LIST"),
        ("build_wheel", {"ENGINE_COMPILE_CACHE": "LICENSE/cache"}, "Set ENGINE_COMPILE_CACHE to a folder"),
        ("cache", {"ENGINE_BUILD_CACHE": "LICENSE"}, "Set ENGINE_BUILD_CACHE to a folder"),
        ("tests tests/absent.py::test_it", {}, "there is no tests/absent.py"),
    ],
)
def test_a_bad_variable_or_file_is_refused_before_anything_is_fetched(words, variables, message, tmp_path):
    variables = os.environ | {"ENGINE_BUILD_CACHE": str(tmp_path / "cache"), "ENGINE_OFFLINE": "1"} | variables
    command = [sys.executable, "-m", "build_tools", *words.split()]
    result = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert result.returncode == 2
    assert message in result.stderr
    assert not (tmp_path / "cache").exists()


def test_an_option_may_be_repeated_with_the_same_value(tmp_path):
    wheel = write_wheel(tmp_path, "other", "1", {})
    assert main(["index", str(tmp_path / "index"), str(wheel), "--max-age=3", "--max-age=3.0"]) == 0


def test_the_installed_tool_names_its_own_commands_and_never_nox(tmp_path):
    shutil.copytree(ROOT / "build_tools", tmp_path / "site/build_tools", ignore=shutil.ignore_patterns("_packaging"))
    project = plain_project(tmp_path / "project")
    shutil.rmtree(project.root / "locks")
    for words, status, cure in [
        ("develop --prebuilt absent.whl", 2, "Build a wheel with `pinion-build build_wheel`"),  # which argparse prints
        ("pins --check", 1, "Run `pinion-build pins`"),
    ]:
        assert cure in project.run(*words.split(), status=status, PYTHONPATH=tmp_path / "site").stderr
