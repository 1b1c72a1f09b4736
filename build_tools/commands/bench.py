"""Measure the build, and the installed wheel on the CPU and the GPU. The figures also go to reports/bench/.

With --against, compares the engine's speed on the CPU with that of another commit, and fails if it has become slower.
"""

import argparse

from build_tools.automation.against import bench_against
from build_tools.automation.benchmarks import PARTS, run_benchmarks
from build_tools.commands._checkout import ROOT, checkout
from build_tools.commands._options import add_content_options, build_options, given_content_options
from build_tools.making.wheel.options import BuildOptions
from build_tools.support.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parts = ", ".join(PARTS)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {parts} (default: all that this machine can run)")
    parser.add_argument("--against", metavar="REV", help="the commit to compare with; both are built without CUDA")
    add_content_options(parser, cross=False)


def run(args: argparse.Namespace) -> None:
    reports = ROOT / "reports" / "bench"
    if set(args.parts) == {"extension"} and (given := given_content_options(args)):
        raise UsageError(f"the extension benchmark builds no wheel of Pinion. Leave out {given[0]}.")
    if args.against is None:
        run_benchmarks(checkout(), build_options(args), args.parts, reports)
    elif others := [part for part in args.parts if part != "cpu"]:
        raise UsageError(f"--against compares the engine on the CPU only. Leave out {others[0]}.")
    else:
        bench_against(
            checkout(), build_options(args, defaults=BuildOptions("pinned", "none", ())), args.against, reports
        )
