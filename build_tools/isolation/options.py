"""The options that verbs which run isolated jobs have in common."""

import argparse
import contextlib

from build_tools.files import ROOT
from build_tools.paths import output_folder

DEFAULT_TIMEOUT = 1800.0

_LONGEST_TIMEOUT = 7 * 24 * 3600


def add_reports_option(parser: argparse.ArgumentParser, verb: str) -> None:
    description = f"the folder for logs and results (default: reports/{verb})"
    default = ROOT / "reports" / verb
    parser.add_argument("--reports", type=output_folder, default=default, metavar="DIR", help=description)


def add_timeout_option(parser: argparse.ArgumentParser, subject: str) -> None:
    description = f"for {subject} (default: %(default)g)"
    parser.add_argument("--timeout", type=parse_timeout, default=DEFAULT_TIMEOUT, metavar="SECONDS", help=description)


def parse_timeout(text: str) -> float:
    """The argparse type of a `--timeout` option."""
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _LONGEST_TIMEOUT:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0 and up to {_LONGEST_TIMEOUT}")
