"""Regenerate versions.json and locks/ from the pins in pyproject.toml, or check them."""

import argparse
import logging

from build_tools.pins.derived import require_no_drift

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="name what has drifted; needs no network, writes nothing")
    mode.add_argument("--bump", metavar="NAME==VERSION", help="change one pin first; on failure nothing is changed")


def run(args: argparse.Namespace) -> int:
    if args.check:
        require_no_drift()
        log.info("versions.json and locks/ match pyproject.toml.")
        return 0

    from build_tools.fetch.store import Store
    from build_tools.pins.update import regenerate

    changed = regenerate(Store(), args.bump)
    for name in changed:
        print(name)
    log.info("%d files changed.", len(changed))
    return 0
