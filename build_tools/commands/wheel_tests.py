"""Run the slow tests or the GPU tests against the installed wheel, or try the Arm wheel beside it under qemu."""

import argparse

from build_tools.automation.installed import run_tests
from build_tools.commands._checkout import checkout
from build_tools.commands._options import add_wheel_option, chosen_wheel, wheel_file
from build_tools.descriptions.target import ARM
from build_tools.support.errors import UsageError
from build_tools.support.machine import gpu_architectures


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "marker", choices=("slow", "gpu", "arm"), help="which tests; those on a GPU get both extras too"
    )
    add_wheel_option(parser)
    parser.add_argument("--arm-wheel", type=wheel_file, metavar="FILE", help="for arm (default: as for --wheel)")


def run(args: argparse.Namespace) -> int:
    if args.marker == "gpu" and not gpu_architectures():
        raise UsageError("this machine has no NVIDIA GPU, or no driver for it. `nox -s tests` runs without one.")
    if args.arm_wheel and args.marker != "arm":
        raise UsageError(f"the {args.marker} tests do not use --arm-wheel. Leave it out.")
    arm_wheel = chosen_wheel(args.arm_wheel, ARM) if args.marker == "arm" else None
    return run_tests(checkout(), chosen_wheel(args.wheel), args.marker, arm_wheel)
