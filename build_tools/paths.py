"""Places that the user names for output. They are checked at once, not after the work that fills them."""

import argparse
import os
from pathlib import Path


def obstacle(folder: Path) -> Path | None:
    """The file that stands where this folder, or one above it, would have to be."""
    nearest = _nearest(folder)
    return None if nearest.is_dir() else nearest


def output_folder(text: str) -> Path:
    """The argparse type of a folder that is made if it is missing."""
    folder = expanded(text)
    if file := obstacle(folder):
        raise argparse.ArgumentTypeError(f"{file} is not a folder. Name a folder, which need not exist yet")
    if not os.access(_nearest(folder), os.W_OK | os.X_OK):
        raise argparse.ArgumentTypeError(f"{_nearest(folder)} cannot be written to. Name another place")
    return folder


def output_file(text: str) -> Path:
    """The argparse type of a file that is written, in a folder that is made if it is missing."""
    file = expanded(text)
    output_folder(str(file.parent))
    if file.is_dir():
        raise argparse.ArgumentTypeError(f"{file} is a folder. Name a file")
    return file


def expanded(text: str | Path) -> Path:
    """As a shell would read it, which leaves `~` alone in `--out=~/x`. pathlib raises for an unknown user."""
    return Path(os.path.expanduser(text)).absolute()  # noqa: PTH111


def _nearest(path: Path) -> Path:
    return next(each for each in (path, *path.parents) if os.path.lexists(each))
