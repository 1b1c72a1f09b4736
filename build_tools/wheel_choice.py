"""The `--wheel` option of the verbs that test a built wheel."""

import argparse
import zipfile
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from build_tools.files import ROOT

WHEEL_HELP = "the wheel to test (default: the one in dist/, built first if it is missing or stale)"


def wheel_file(text: str) -> Path:
    """The argparse type of `--wheel`."""
    path = Path(text).absolute()
    if not zipfile.is_zipfile(path):
        raise argparse.ArgumentTypeError(f"{text} is missing or damaged. Build a wheel with `nox -s build_wheel`")
    try:
        name = parse_wheel_filename(path.name)[0]
    except InvalidWheelFilename:
        name = None
    if name != "pinion-engine":
        raise argparse.ArgumentTypeError(f"{text} is not named as a wheel of pinion-engine. Keep the built name")
    return path


def chosen_wheel(given: Path | None) -> Path:
    """The given wheel, or an up-to-date build of this checkout."""
    if given:
        return given
    # Imported late: `dist_tests --current-env` runs on machines that lack the build's libraries.
    from build_tools.wheel.build import build_wheel
    from build_tools.wheel.options import BuildOptions

    return build_wheel(BuildOptions.resolve(), ROOT / "dist")
