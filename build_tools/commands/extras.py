"""Install the xformers and flash-attn extras from their lock, beside the pinned torch, and load them.

This needs no GPU, but downloads torch's CUDA build, which the extras link against.
"""

import argparse

from build_tools.ci.installed import check_extras
from build_tools.wheel_choice import WHEEL_HELP, chosen_wheel, wheel_file


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--wheel", type=wheel_file, metavar="FILE", help=WHEEL_HELP)


def run(args: argparse.Namespace) -> int:
    return check_extras(chosen_wheel(args.wheel))
