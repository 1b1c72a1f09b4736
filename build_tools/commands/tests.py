"""Run the test suite against this checkout, compiling only the kernels that this machine can run."""

import argparse

from build_tools.automation.checks import run_tests
from build_tools.commands._checkout import checkout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--slow", action="store_true", help="add the container, reproduction, soak and harness tests")
    parser.add_argument("-k", metavar="EXPRESSION", help="only the tests whose names match, as in pytest")
    parser.add_argument("pytest_args", nargs="*", metavar="PATH", help="test files; after `--`, any option of pytest")


def run(args: argparse.Namespace) -> int:
    if args.k and any(word.startswith("-k") for word in args.pytest_args):
        args.refuse("-k is given twice, and pytest would drop the first. Join them with `and`")
    return run_tests(checkout(), args.pytest_args, ["--slow"] * args.slow + (["-k", args.k] if args.k else []))
