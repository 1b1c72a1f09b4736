"""Audit any wheel without running its code.

Reports the real manylinux tag, libraries needed but not shipped, the CUDA version and GPU architectures, use of
torch's unstable ABI, RPATH and build-path leaks, RECORD integrity and size. Errors exit 1; warnings do not.
"""

import argparse
import math
from pathlib import Path

from build_tools.audit.check import check_wheel
from build_tools.audit.report import MEGABYTE


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """Declare the options."""
    parser.add_argument("wheel", type=Path, metavar="FILE")
    parser.add_argument("--json", action="store_true", help="print the whole report as JSON")
    parser.add_argument(
        "--max-size",
        type=_size,
        metavar="MB",
        help="the size limit (default: 300 for our wheel with full NCCL, otherwise 100)",
    )


def run(args: argparse.Namespace) -> int:
    """Print the report."""
    report = check_wheel(args.wheel, size_limit=args.max_size)
    print(report.to_json() if args.json else report.to_text())
    return 0 if report.passed else 1


def _size(text: str) -> int:
    try:
        if 0 < float(text) * MEGABYTE < math.inf:
            return round(float(text) * MEGABYTE)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a positive number of megabytes, such as 100")
