"""Run the one wheel on the oldest and the newest supported Python and torch.

Each pair gets a fresh environment from pip, then `engine doctor` and the distributed tests of the models in
TEST_DIST_MODEL. --python or --torch runs a single pair instead.
"""

import argparse
import os
import re

from packaging.version import InvalidVersion, Version

from build_tools.automation.compat.matrix import NEWEST_PYTHON, choose_pairs, require_possible, run_pair
from build_tools.automation.dist_tests.models import MODEL_LIST, listed_models, select_models
from build_tools.commands._checkout import ROOT, checkout
from build_tools.commands._options import add_reports_option, add_wheel_option, chosen_wheel
from build_tools.support.isolation import Suite


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_wheel_option(parser)
    parser.add_argument("--python", type=_python, metavar="X.Y", help=f"default with --torch: {NEWEST_PYTHON}")
    parser.add_argument(
        "--torch", type=_torch, metavar="VERSION", help="or oldest, or newest; default with --python: the pinned one"
    )
    parser.add_argument("--require-weights", action="store_true", help="fail where a stand-in would be used")
    add_reports_option(parser, "compat")


def run(args: argparse.Namespace) -> int:
    models = select_models(os.environ.get("TEST_DIST_MODEL"), listed_models(ROOT / MODEL_LIST))
    pins = checkout().pins
    pairs = choose_pairs(pins, args.python, args.torch)
    # Now, not after a build and the first pair's gigabytes.
    for pair in pairs:
        require_possible(pair, pins)
    with Suite("compat", args.reports) as suite:
        wheel = chosen_wheel(args.wheel)
        for pair in pairs:
            run_pair(suite, checkout(), pair, wheel, models, args.require_weights)
    return suite.exit_status


def _python(text: str) -> str:
    if not re.fullmatch(r"3\.[0-9]{1,2}", text):
        raise argparse.ArgumentTypeError(f"{text!r} is not a Python version such as {NEWEST_PYTHON}")
    return text


def _torch(text: str) -> str:
    try:
        return text if text in ("oldest", "newest") else str(Version(text))
    except InvalidVersion:
        raise argparse.ArgumentTypeError(f"{text!r} is not a version, oldest or newest") from None
