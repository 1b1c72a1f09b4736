"""Install the xformers and flash-attn extras from their lock, beside the pinned torch, and load them.

This needs no GPU, but downloads torch's CUDA build, which the extras link against.
"""

import argparse

from build_tools.automation.installed import check_extras
from build_tools.commands._checkout import checkout
from build_tools.commands._options import add_wheel_option, chosen_wheel


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_wheel_option(parser)


def run(args: argparse.Namespace) -> int:
    return check_extras(checkout(), chosen_wheel(args.wheel))
