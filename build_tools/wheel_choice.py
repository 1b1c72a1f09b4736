"""The `--wheel` option of the verbs that test a built wheel."""

import argparse
import os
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


def chosen_wheel(given: Path | None, folder: Path = ROOT / "dist") -> Path:
    """The given wheel, or an up-to-date build of this checkout in `folder`."""
    if given:
        return given
    # Imported late: `dist_tests --current-env` runs on machines that lack the build's libraries.
    from build_tools.audit.archive import open_wheel
    from build_tools.audit.declared import build_record, content_options
    from build_tools.wheel.build import build_wheel
    from build_tools.wheel.inputs import gather_inputs
    from build_tools.wheel.options import BuildOptions

    options = BuildOptions.resolve()
    # Options leave no mark in a wheel's name, so a default build would replace one that was built with others.
    version = gather_inputs(options).source.version
    for wheel in filter(zipfile.is_zipfile, folder.glob(f"pinion_engine-{version}-*.whl")):
        with open_wheel(wheel) as archive:
            record = build_record(archive)
        if record:
            nccl, architectures = content_options(record)
            options = BuildOptions.resolve(
                os.environ.get("ENGINE_NCCL", "").strip().lower() or nccl,
                os.environ.get("TORCH_CUDA_ARCH_LIST") or architectures,
            )
    return build_wheel(options, folder)
