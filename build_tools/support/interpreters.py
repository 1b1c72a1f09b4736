"""Finds a Python of a given version on this machine."""

import os
import shutil
import sys
from contextlib import suppress
from pathlib import Path

from build_tools.support.errors import ToolError, UsageError
from build_tools.support.process import run

_PRINT_VERSION = "import sys; print(*sys.version_info[:2], sep='.')"


def find_python(version: str) -> Path:
    """An interpreter of X.Y: this one, the one on PATH, or one of pyenv's."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    name = f"python{version}"
    for candidate in (sys.executable, shutil.which(name), *sorted(pyenv.glob(f"versions/*/bin/{name}"), reverse=True)):
        # pyenv puts a shim for every version on PATH, and those that are not active only print an error.
        with suppress(ToolError):
            if candidate and run([candidate, "-I", "-c", _PRINT_VERSION]).strip() == version:
                return Path(candidate)
    raise UsageError(f"Python {version} is not on PATH or in pyenv. Install it, as with `uv python install {version}`.")
