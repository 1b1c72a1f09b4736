"""Audit any wheel without running its code, and say whether it will load in an environment.

Reports the real manylinux tag, libraries needed but not shipped, the CUDA version and GPU architectures, use of
torch's unstable ABI, RPATH and build-path leaks, RECORD integrity and size. Errors exit 1; warnings do not.
"""

import math
import sys
from json import dumps
from pathlib import Path

from build_tools.arguments.parser import argument, flag, option
from build_tools.arguments.values import interpreter, reader
from build_tools.audit.check import check_wheel
from build_tools.audit.report import MEGABYTE, Report, printable
from build_tools.making.host import describe_host
from build_tools.support.errors import UsageError

_size = reader(
    lambda text: round(size) if 0 < (size := float(text) * MEGABYTE) < math.inf else None,
    "a positive number of megabytes, such as 100",
)


def run(
    wheels: list[Path] = argument("FILE"),
    against: str | None = option(
        "PYTHON", "also check it against the packages, libraries and GPUs of this Python or environment", interpreter
    ),
    json: bool = flag("print the whole report as JSON; a list, for several"),
    max_size: int | None = option("MB", "the size limit (default: its project's size-limit, or 100)", _size),
) -> int:
    """Print each report. A file that is no wheel does not stop the others."""
    host = describe_host(against) if against else None
    reports: list[Report] = []
    failed, status = [], 0
    for wheel in wheels:
        try:
            report = check_wheel(wheel, size_limit=max_size, against=host)
        except UsageError as error:
            print(f"error: {error}", file=sys.stderr)
            failed.append(wheel.name)
            status = error.exit_status
            continue
        if not json:
            print("\n" * bool(reports) + report.to_text(), flush=True)
        reports.append(report)
        if not report.passed:
            failed.append(wheel.name)
            status = max(status, 1)
    if len(wheels) == 1:
        if json and reports:
            print(dumps(reports[0].document(), indent=2))
    elif json:
        print(dumps([report.document() for report in reports], indent=2))
    else:
        print(f"\n{len(wheels) - len(failed)} of {len(wheels)} wheels passed")
        print(*(printable(f"FAILED: {name}") + "\n" for name in failed), sep="", end="")
    return status
