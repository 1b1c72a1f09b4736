"""The options that several verbs have in common. A verb that builds nothing need not have the build's libraries."""

import argparse
import contextlib
import os
import shutil
import zipfile
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING

from packaging.version import InvalidVersion, Version

from build_tools.commands._checkout import ROOT, checkout
from build_tools.descriptions.target import CUDA_MAJORS, NCCL_MODES, PROCESSORS
from build_tools.support import machine
from build_tools.support.errors import UsageError
from build_tools.support.files import expanded, nearest_existing

if TYPE_CHECKING:
    from build_tools.making.wheel.options import BuildOptions

WHEEL_HELP = "the wheel to test (default: the one in dist/, built first if it is missing or stale)"

_CONTENT = ("nccl", "cuda_archs", "cuda", "arch", "debug")
_LONGEST_TIMEOUT = 7 * 24 * 3600
_LONGEST_DAYS = 36_500  # No file is older, and far more would overflow a date.


def add_content_options(parser: argparse.ArgumentParser, *, cross: bool = True) -> None:
    """What goes into a build. Without `cross`, it is for this machine's processor."""
    parser.add_argument(
        "--nccl", choices=NCCL_MODES, help="the NCCL to bundle (default: ENGINE_NCCL, or the project's choice, or none)"
    )
    parser.add_argument(
        "--cuda-archs",
        metavar="LIST",
        help='GPU architectures such as "8.0 9.0", or none (default: TORCH_CUDA_ARCH_LIST, or those in pyproject.toml)',
    )
    parser.add_argument(
        "--cuda", choices=CUDA_MAJORS, help="the toolkit (default: ENGINE_CUDA, or 12 if it knows the architectures)"
    )
    parser.add_argument("--debug", action="store_true", help="keep all symbols, and add CUDA's line information")
    if cross:
        parser.add_argument(
            "--arch", choices=PROCESSORS, help="the processor (default: ENGINE_ARCH, or this machine's)"
        )
    else:
        parser.set_defaults(arch=None)


def given_content_options(args: argparse.Namespace) -> list[str]:
    return [f"--{name.replace('_', '-')}" for name in _CONTENT if getattr(args, name) not in (None, False)]


def build_options(
    args: argparse.Namespace, *, offline: bool = False, release: bool = False, defaults: "BuildOptions | None" = None
) -> "BuildOptions":
    from build_tools.making.wheel.options import BuildOptions

    return BuildOptions.resolve(
        *(checkout(), args.nccl, args.cuda_archs),
        processor=args.arch,
        cuda=args.cuda,
        debug=args.debug,
        offline=offline,
        release=release,
        defaults=defaults,
    )


def add_wheel_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--wheel", type=wheel_file, metavar="FILE", help=WHEEL_HELP)


def chosen_wheel(given: Path | None, processor: str = machine.processor()) -> Path:
    """The given wheel, or an up-to-date build of this checkout."""
    from build_tools.making.wheel.choice import current_wheel

    if given and not given.stem.endswith(("any", processor)):
        raise UsageError(f"{given.name} is not for {processor}. Name the wheel that was built with --arch {processor}.")
    return given or current_wheel(checkout(), ROOT / "dist", processor)


def add_reports_option(parser: argparse.ArgumentParser, verb: str) -> None:
    description = f"the folder for logs and results (default: reports/{verb})"
    default = ROOT / "reports" / verb
    parser.add_argument("--reports", type=output_folder, default=default, metavar="DIR", help=description)


def add_timeout_option(parser: argparse.ArgumentParser, subject: str, default: float) -> None:
    description = f"for {subject} (default: %(default)g)"
    parser.add_argument("--timeout", type=_timeout, default=default, metavar="SECONDS", help=description)


def wheel_file(text: str) -> Path:
    if not zipfile.is_zipfile(path := expanded(text)):
        raise argparse.ArgumentTypeError(f"{text} is missing or damaged. Build a wheel with `nox -s build_wheel`")
    if not path.name.startswith(f"{checkout().file_name}-") or path.name.count("-") < 4:
        raise argparse.ArgumentTypeError(f"{text} is not named as a wheel of {checkout().name}. Keep the built name")
    return path


def interpreter(text: str) -> str:
    """The path of a program, of one on PATH, or of a virtual environment's Python. A link stays one."""
    path = expanded(text)
    for candidate in (str(path) if "/" in text else text, str(path / "bin" / "python")):
        if found := shutil.which(candidate):
            return str(expanded(found))
    raise argparse.ArgumentTypeError(f"{text} is neither a program nor a virtual environment. Try .venv/bin/python")


def output_folder(text: str) -> Path:
    """A folder that is made if it is missing. It is checked at once, not after the work that fills it."""
    folder = expanded(text)
    if not (nearest := nearest_existing(folder)).is_dir():
        raise argparse.ArgumentTypeError(f"{nearest} is not a folder. Name a folder, which need not exist yet")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise argparse.ArgumentTypeError(f"{nearest} cannot be written to. Name another place")
    return folder


def output_file(text: str) -> Path:
    file = expanded(text)
    output_folder(str(file.parent))
    if file.is_dir():
        raise argparse.ArgumentTypeError(f"{file} is a folder. Name a file")
    return file


def version(text: str) -> Version:
    try:
        return Version(text)
    except InvalidVersion:
        raise argparse.ArgumentTypeError(f"{text!r} is not a version. Write one release, such as 2.11.0") from None


def days(text: str) -> timedelta:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return timedelta(days=min(float(text), _LONGEST_DAYS))
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of days, 0 or more")


def _timeout(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= _LONGEST_TIMEOUT:
            return float(text)
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds above 0 and up to {_LONGEST_TIMEOUT}")
