"""Build again under changed conditions, and compare the bytes.

Without FILE, builds this checkout's wheel and sdist twice. With FILE, rebuilds that wheel from the record inside it.
The second build shares only downloads with the first. On a difference, names the member and the ELF section.
"""

import argparse

from build_tools.commands._checkout import ROOT, checkout
from build_tools.commands._options import add_content_options, build_options, given_content_options
from build_tools.shipping.reproduce.verify import build_twice, rebuild_wheel
from build_tools.support.errors import UsageError
from build_tools.support.files import expanded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("wheel", nargs="?", type=expanded, metavar="FILE", help="a wheel to rebuild")
    parser.add_argument("--source", metavar="SPEC", help="for a wheel of build_extension: where its source is now")
    add_content_options(parser)


def run(args: argparse.Namespace) -> None:
    """Print the hashes that both builds have, or the differences."""
    evidence = ROOT / "reports" / "reproduce"
    if args.wheel is None:
        if args.source is not None:
            args.refuse("--source goes with a wheel of build_extension")
        hashes = build_twice(checkout(), build_options(args), evidence)
    elif given := given_content_options(args):
        raise UsageError(f"A wheel is rebuilt with the options in its record. Leave out {' and '.join(given)}.")
    else:
        hashes = rebuild_wheel(args.wheel, checkout, args.source, evidence)
    for name, sha256 in hashes.items():
        print(f"reproduced {sha256}  {name}")
