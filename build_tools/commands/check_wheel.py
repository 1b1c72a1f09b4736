"""Audit any wheel without running its code, and say whether it will load in an environment.

Reports the real manylinux tag, libraries needed but not shipped, the CUDA version and GPU architectures, use of
torch's unstable ABI, RPATH and build-path leaks, RECORD integrity and size. Errors exit 1; warnings do not.
"""

import argparse
import json
import math
import sys

from build_tools.audit.check import check_wheel
from build_tools.audit.report import MEGABYTE, Report, printable
from build_tools.commands._options import interpreter
from build_tools.making.host import describe_host
from build_tools.support.errors import UsageError
from build_tools.support.files import expanded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("wheels", nargs="+", type=expanded, metavar="FILE")
    parser.add_argument(
        "--against",
        type=interpreter,
        metavar="PYTHON",
        help="also check it against the packages, libraries and GPUs of this interpreter or virtual environment",
    )
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON; a list, for several")
    parser.add_argument(
        "--max-size",
        type=_size,
        metavar="MB",
        help="the size limit (default: 300 if it bundles the full NCCL, otherwise 100)",
    )


def run(args: argparse.Namespace) -> int:
    """Print each report. A file that is no wheel does not stop the others."""
    host = describe_host(args.against) if args.against else None
    reports: list[Report] = []
    failed, status = [], 0
    for wheel in args.wheels:
        try:
            report = check_wheel(wheel, size_limit=args.max_size, against=host)
        except UsageError as error:
            print(f"error: {error}", file=sys.stderr)
            failed.append(wheel.name)
            status = error.exit_status
            continue
        if not args.json:
            print("\n" * bool(reports) + report.to_text(), flush=True)
        reports.append(report)
        if not report.passed:
            failed.append(wheel.name)
            status = max(status, 1)
    if len(args.wheels) == 1:
        if args.json and reports:
            print(reports[0].to_json())
    elif args.json:
        print(json.dumps([report.document() for report in reports], indent=2))
    else:
        print(f"\n{len(args.wheels) - len(failed)} of {len(args.wheels)} wheels passed")
        print(*(printable(f"FAILED: {name}") + "\n" for name in failed), sep="", end="")
    return status


def _size(text: str) -> int:
    try:
        if 0 < float(text) * MEGABYTE < math.inf:
            return round(float(text) * MEGABYTE)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of megabytes, such as 100")
