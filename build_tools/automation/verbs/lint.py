"""Check the pins, the style, the types and the direction of imports."""

import subprocess

from build_tools.arguments.checkout import ROOT, checkout
from build_tools.arguments.parser import flag
from build_tools.fetch.environments import locked_environment
from build_tools.support.console import log
from build_tools.support.errors import ToolError


def run(fix: bool = flag("let ruff mend and format what it can")) -> None:
    checks = [
        ["python", "-m", "build_tools", "pins", "--check"],
        ["ruff", "check", *(["--fix"] if fix else [])],
        ["ruff", "format", *([] if fix else ["--check"])],
        ["mypy"],
        ["lint-imports"],
    ]
    # mypy reads the types of torch and the rest, so the linters live in the test environment.
    variables = locked_environment(checkout().locks, "test").variables()
    failed = []
    for command in checks:
        log.info("$ %s", " ".join(command))
        if subprocess.run(command, cwd=ROOT, env=variables).returncode:
            failed.append(" ".join(command))
    if failed:
        raise ToolError(f"these checks failed: {'; '.join(failed)}. Their findings are above.")
