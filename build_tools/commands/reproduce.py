"""Build again under changed conditions, and compare the bytes.

Without FILE, builds this checkout's wheel and sdist twice. With FILE, rebuilds that wheel from the record inside it.
The second build shares only downloads with the first. On a difference, names the member and the ELF section.
"""

import argparse
from pathlib import Path

from build_tools.audit.report import printable
from build_tools.commands.build_wheel import add_content_arguments
from build_tools.errors import ToolError, UsageError
from build_tools.files import ROOT
from build_tools.reproduce.verify import build_twice, rebuild_wheel
from build_tools.wheel.options import BuildOptions

_DIFFERENCES_SHOWN = 30


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument("wheel", nargs="?", type=Path, metavar="FILE", help="a wheel to rebuild")
    add_content_arguments(parser)


def run(args: argparse.Namespace) -> int:
    """Print the hashes that both builds have, or the differences."""
    evidence = ROOT / "reports" / "reproduce"
    if args.wheel is None:
        verdict = build_twice(BuildOptions.resolve(args.nccl, args.cuda_archs), ROOT, evidence)
    elif args.nccl or args.cuda_archs is not None:
        raise UsageError("A wheel is rebuilt with the options in its record. Leave out --nccl and --cuda-archs.")
    else:
        verdict = rebuild_wheel(args.wheel, ROOT, evidence)
    if verdict.differences:
        print(*map(printable, verdict.differences[:_DIFFERENCES_SHOWN]), sep="\n")
        raise ToolError(f"The two builds differ in {len(verdict.differences)} places. Both are kept in {evidence}.")
    for name, sha256 in verdict.hashes.items():
        print(f"reproduced {sha256}  {name}")
    return 0
