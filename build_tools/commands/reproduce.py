"""Build again under changed conditions, and compare the bytes.

Without FILE, builds this checkout's wheel and sdist twice. With FILE, rebuilds that wheel from the record inside it.
The second build shares only downloads with the first. On a difference, names the member and the ELF section.
"""

import argparse
from pathlib import Path

from build_tools.audit.report import printable
from build_tools.commands._checkout import ROOT, checkout
from build_tools.commands._options import add_content_options, build_options, given_content_options
from build_tools.making.extension.recipe import recipe_of
from build_tools.shipping.reproduce.verify import build_twice, rebuild_extension_wheel, rebuild_wheel
from build_tools.support.errors import ToolError, UsageError

_DIFFERENCES_SHOWN = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("wheel", nargs="?", type=Path, metavar="FILE", help="a wheel to rebuild")
    parser.add_argument("--source", metavar="SPEC", help="for a wheel of build_extension: where its source is now")
    add_content_options(parser)


def run(args: argparse.Namespace) -> int:
    """Print the hashes that both builds have, or the differences."""
    evidence = ROOT / "reports" / "reproduce"
    recipe = args.wheel and recipe_of(args.wheel)
    if args.source and not recipe:
        raise UsageError("only a wheel of build_extension takes its source from elsewhere. Leave out --source.")
    if args.wheel is None:
        verdict = build_twice(checkout(), build_options(args), evidence)
    elif given := given_content_options(args):
        raise UsageError(f"A wheel is rebuilt with the options in its record. Leave out {' and '.join(given)}.")
    elif recipe:
        verdict = rebuild_extension_wheel(args.wheel, recipe, args.source, evidence)
    else:
        verdict = rebuild_wheel(checkout(), args.wheel, evidence)
    if verdict.differences:
        print(*map(printable, verdict.differences[:_DIFFERENCES_SHOWN]), sep="\n")
        raise ToolError(f"The two builds differ in {len(verdict.differences)} places. Both are kept in {evidence}.")
    for name, sha256 in verdict.hashes.items():
        print(f"reproduced {sha256}  {name}")
    return 0
