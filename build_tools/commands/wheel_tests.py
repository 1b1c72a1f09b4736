"""Run the slow tests, or the GPU tests, against the installed wheel."""

import argparse

from build_tools.ci.installed import run_tests
from build_tools.errors import UsageError
from build_tools.machine import gpu_architectures
from build_tools.wheel_choice import WHEEL_HELP, chosen_wheel, wheel_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("marker", choices=("slow", "gpu"), help="which tests; those on a GPU get both extras too")
    parser.add_argument("--wheel", type=wheel_file, metavar="FILE", help=WHEEL_HELP)


def run(args: argparse.Namespace) -> int:
    if args.marker == "gpu" and not gpu_architectures():
        raise UsageError("this machine has no NVIDIA GPU, or no driver for it. `nox -s tests` runs without one.")
    return run_tests(chosen_wheel(args.wheel), args.marker)
