"""The audit that our own wheel must pass before a build hands it over."""

import logging
from collections.abc import Sequence
from pathlib import Path

from build_tools.audit.check import check_wheel
from build_tools.audit.report import megabytes
from build_tools.errors import ToolError

logger = logging.getLogger(__name__)


def gate(wheel: Path, *, memo_dir: Path, private_paths: Sequence[Path], portable: bool = True) -> None:
    """Raise ToolError on any finding.

    The machine's own compiler may link what it likes, so a wheel that is not `portable` fails only on errors.
    """
    report = check_wheel(wheel, private_paths=private_paths, memo_dir=memo_dir)
    # NVIDIA's libraries and the static runtimes name their makers' folders. Naming ours is an error.
    findings = [each for each in report.findings if (each.severity, each.check) != ("warning", "build-path")]
    if failures := [each for each in findings if portable or each.severity == "error"]:
        details = "".join(f"\n  {each}" for each in failures)
        raise ToolError(f"{wheel.name} failed its audit:{details}\nFix what is named, and build again.")
    for finding in findings:
        logger.warning("%s", finding)
    logger.info("Audit passed: %s of %s, %s.", megabytes(report.size), megabytes(report.size_limit), report.real_tag)
