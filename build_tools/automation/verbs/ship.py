"""Hand the wheels of a green build of main to the site's upload command.

The pipeline runs this. The command is the shell text in CI_INDEX_UPLOAD, and gets the wheels as "$@".
"""

import os
import subprocess
from pathlib import Path

from build_tools.arguments.checkout import wheel_file
from build_tools.arguments.parser import argument
from build_tools.support import buildkite
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.isolation import pass_on

UPLOAD_VARIABLE = "CI_INDEX_UPLOAD"


def run(wheels: list[Path] = argument("WHEEL", read=wheel_file)) -> None:
    if not buildkite.is_default_branch():
        raise UsageError(
            f"only a Buildkite build of {buildkite.default_branch()} is shipped, and never a pull request's. "
            "`nox -s index` adds a wheel by hand."
        )
    # Main's head may be a tagged commit, whose build has the release's name and other options.
    if named := [wheel.name for wheel in wheels if "+" not in wheel.name]:
        log.warning("Warning: nothing is shipped, as %s has the name of a release, which `publish` uploads.", named[0])
    elif not (command := os.environ.get(UPLOAD_VARIABLE, "").strip()):
        notice = f"This build is on no index, as {UPLOAD_VARIABLE} is not set. docs/releasing.md says how to set it."
        log.warning("Warning: %s", notice)
        pass_on([notice], failed=False)
    # The command may hold a password, so no message shows it.
    elif status := subprocess.run(["bash", "-e", "-o", "pipefail", "-c", command, "upload", *wheels]).returncode:
        raise ToolError(f"{UPLOAD_VARIABLE} ended with status {status}. Its output above says why; then retry the job.")
