"""Run the test suite against this checkout, compiling only the kernels that this machine can run."""

import argparse
import itertools
import subprocess

from build_tools.cache import Cache
from build_tools.environments import locked_environment, overlay
from build_tools.errors import UsageError
from build_tools.files import ROOT
from build_tools.process import run as run_quietly
from build_tools.wheel.generated import generate_in_place
from build_tools.wheel.inputs import gather_inputs
from build_tools.wheel.options import BuildOptions, local_architectures

_PYTEST_USAGE_ERROR, _PYTEST_NO_TESTS = 4, 5


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--slow", action="store_true", help="add the container, reproduction, soak and harness tests")
    parser.add_argument("-k", metavar="EXPRESSION", help="only the tests whose names match, as in pytest")
    parser.add_argument("pytest_args", nargs="*", metavar="PATH", help="test files; after `--`, any option of pytest")


def run(args: argparse.Namespace) -> int:
    # After an option, a word may be its value.
    for path in itertools.takewhile(lambda word: not word.startswith("-"), args.pytest_args):
        if not (ROOT / path.partition("::")[0]).exists():
            raise UsageError(f"there is no {path}. Give a path from the checkout's root, or choose by name with -k.")
    architectures = local_architectures()
    options = BuildOptions.resolve("none" if architectures == "none" else "full", architectures)
    inputs = gather_inputs(options)
    base = locked_environment("test")
    # Here first, where its progress shows. The install below then finds everything in the cache.
    generate_in_place(inputs)
    with Cache.from_environment().scratch() as scratch:
        environment = overlay(base, scratch / "environment")
        variables = environment.variables()
        install = ["pip", "install", "--no-index", "--no-deps", "--no-build-isolation", "--editable", str(ROOT)]
        run_quietly([environment.python, "-m", *install], env=variables | options.variables())

        command = [str(environment.python), "-m", "pytest", "--junitxml=reports/tests/junit.xml"]
        command += ["--slow"] * args.slow + (["-k", args.k] if args.k else []) + args.pytest_args
        if architectures == "none":  # Without CUDA kernels, tests must not find a GPU that is too old for them.
            variables["CUDA_VISIBLE_DEVICES"] = ""
        status = subprocess.run(command, cwd=ROOT, env=variables).returncode
    if status == _PYTEST_NO_TESTS:
        raise UsageError("no test was selected. Check -k and the paths; a test that is marked slow needs --slow.")
    return 2 if status == _PYTEST_USAGE_ERROR else int(status != 0)
