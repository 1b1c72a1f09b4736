"""Check the pins, the style, the types and the direction of imports."""

import argparse
import logging
import subprocess

from build_tools.environments import locked_environment
from build_tools.errors import ToolError
from build_tools.files import ROOT

log = logging.getLogger(__name__)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--fix", action="store_true", help="let ruff mend and format what it can")


def run(args: argparse.Namespace) -> int:
    checks = [
        ["python", "-m", "build_tools", "pins", "--check"],
        ["ruff", "check", *(["--fix"] if args.fix else [])],
        ["ruff", "format", *([] if args.fix else ["--check"])],
        ["mypy"],
        ["lint-imports"],
    ]
    # mypy reads the types of torch and the rest, so the linters live in the test environment.
    variables = locked_environment("test").variables()
    failed = []
    for command in checks:
        log.info("$ %s", " ".join(command))
        if subprocess.run(command, cwd=ROOT, env=variables).returncode:
            failed.append(" ".join(command))
    if failed:
        raise ToolError(f"these checks failed: {'; '.join(failed)}. Their findings are above.")
    return 0
