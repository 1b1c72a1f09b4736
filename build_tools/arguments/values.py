"""Reading the values of options. Each is checked at once, and not after the work that would meet it."""

import argparse
import os
import re
import shutil
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

from packaging.version import Version

from build_tools.arguments.parser import option
from build_tools.support.errors import UsageError
from build_tools.support.files import expanded, nearest_existing

T = TypeVar("T")

_LONGEST_TIMEOUT = 7 * 24 * 3600
_LONGEST_DAYS = 36_500  # No file is older, and far more would overflow a date.


class BadValueError(UsageError, argparse.ArgumentTypeError):
    """While the command line is parsed, it is shown with the option's name."""


def reader(parse: Callable[[str], T | None], expected: str) -> Callable[[str], T]:
    """`parse` refuses a text with None or a ValueError."""

    def read(text: str) -> T:
        with suppress(ValueError):
            if (value := parse(text)) is not None:
                return value
        raise BadValueError(f"{text!r} is not {expected}")

    return read


def matching(pattern: str, expected: str) -> Callable[[str], str]:
    return reader(lambda text: text if re.fullmatch(pattern, text, re.ASCII) else None, expected)


version = reader(Version, "a version. Write one release, such as 2.11.0")
existing_file = reader(lambda text: path if (path := expanded(text)).is_file() else None, "a file")
days = reader(
    lambda text: timedelta(days=min(float(text), _LONGEST_DAYS)) if float(text) >= 0 else None,
    "a number of days, 0 or more",
)
seconds = reader(
    lambda text: float(text) if 0 < float(text) <= _LONGEST_TIMEOUT else None,
    f"a number of seconds above 0 and up to {_LONGEST_TIMEOUT}",
)
_pipeline = reader(
    lambda text: text.rstrip("/") if text.startswith("https://") else None,
    "a pipeline's address, which starts with https://",
)

# Whose signature counts.
KEYS = option("PEM", "the file of a builder's public key; may be repeated", one_of="signer")
IDENTITY = option("ID", "the pipeline, as https://buildkite.com/ORGANIZATION/PIPELINE", _pipeline, one_of="signer")


def timeout_option(subject: str, default: float) -> Any:
    return option("SECONDS", f"for {subject} (default: %(default)g)", seconds, default=default)


def interpreter(text: str) -> str:
    """The path of a program, of one on PATH, or of a virtual environment's Python. A link stays one."""
    path = expanded(text)
    for candidate in (str(path) if "/" in text else text, str(path / "bin" / "python")):
        if found := shutil.which(candidate):
            return str(expanded(found))
    raise BadValueError(f"{text} is neither a program nor a virtual environment. Try .venv/bin/python")


def output_folder(text: str) -> Path:
    """A folder that is made if it is missing."""
    folder = expanded(text)
    if not (nearest := nearest_existing(folder)).is_dir():
        raise BadValueError(f"{nearest} is not a folder. Name a folder, which need not exist yet")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise BadValueError(f"{nearest} cannot be written to. Name another place")
    return folder


def output_file(text: str) -> Path:
    file = expanded(text)
    output_folder(str(file.parent))
    if file.is_dir():
        raise BadValueError(f"{file} is a folder. Name a file")
    return file
