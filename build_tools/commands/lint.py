"""Check the pins, the style, the types and the direction of imports."""

import argparse

from build_tools.automation.checks import lint
from build_tools.commands._checkout import checkout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fix", action="store_true", help="let ruff mend and format what it can")


def run(args: argparse.Namespace) -> None:
    lint(checkout(), args.fix)
