"""Install this project for editing, write compile_commands.json, and print the Python that has it.

Run it again after editing a kernel: only what changed is compiled. By default it builds for this machine's GPUs alone.
Without one it builds as little CUDA code as it can.
"""

import argparse
import os
import shutil
from pathlib import Path

from build_tools.commands._checkout import checkout
from build_tools.commands._options import add_content_options, build_options, given_content_options, wheel_file
from build_tools.making.wheel.develop import develop
from build_tools.making.wheel.options import BuildOptions
from build_tools.making.wheel.prebuilt import PREBUILT_VARIABLE, find_prebuilt
from build_tools.support.errors import UsageError
from build_tools.support.files import expanded


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_content_options(parser, cross=False)
    parser.add_argument(
        "--prebuilt",
        type=_wheel_or_index,
        default=os.environ.get(PREBUILT_VARIABLE) or None,
        metavar="WHEEL|INDEX",
        help=f"take the libraries from a wheel of the same native inputs, or from the newest such wheel in an index's "
        f"folder or at its URL (default: {PREBUILT_VARIABLE})",
    )
    parser.add_argument(
        "--python",
        type=_program,
        help="install into its environment (default: .nox/develop over a test lock, or else .venv)",
    )


def run(args: argparse.Namespace) -> None:
    if args.prebuilt and (given := given_content_options(args)):
        raise UsageError(f"--prebuilt takes the wheel's libraries as they are. Leave out {given[0]}.")
    wheel = args.prebuilt and find_prebuilt(checkout(), args.prebuilt)
    source = wheel or build_options(args, defaults=BuildOptions.for_this_machine(checkout()))
    print(develop(checkout(), source, args.python))


def _wheel_or_index(text: str) -> str | Path:
    if "://" in text:
        return text
    return expanded(text) if expanded(text).is_dir() else wheel_file(text)


def _program(text: str) -> Path:
    # nox has put the build tools' own environment first on PATH, so a bare name would find that.
    if not shutil.which(path := expanded(text)):
        raise argparse.ArgumentTypeError(f"{path} is not a program. Give the Python's path, such as .venv/bin/python")
    return path
