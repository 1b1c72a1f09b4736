"""Build another project's torch extension into a reproducible wheel, and print its path.

It needs no compiler, CUDA or GPU. It runs the project's own code, and is no sandbox.
"""

import argparse
import re
import sys
from pathlib import Path

from build_tools.commands._extension import add_project_options, choices_of, printing_the_cure, usual_architectures
from build_tools.commands._options import output_folder, version
from build_tools.descriptions.extension import PYTHON_VERSION
from build_tools.descriptions.locks import Locks
from build_tools.descriptions.pins import read_pins
from build_tools.making.extension.build import build_extension
from build_tools.making.extension.packages import NEWEST


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("spec", metavar="SPEC", help="a requirement, an sdist, a folder, or git+URL@REVISION")
    add(
        "--torch",
        required=True,
        type=_torch,
        metavar="VERSION",
        help="2.14.1, 2.14.1+cu130 or newest",
    )
    add(
        "--python",
        type=_python,
        default="{}.{}".format(*sys.version_info),
        metavar="X.Y",
        help="3.14t is free-threaded (default: %(default)s)",
    )
    add(
        "--cuda-archs",
        metavar="LIST",
        help='such as "8.0 9.0+PTX", or none for torch\'s CPU build '
        f"(default: TORCH_CUDA_ARCH_LIST, or {read_pins(Locks.own().root).cuda_architectures})",
    )
    add_project_options(parser)
    add("--out", type=output_folder, default=Path("dist"), metavar="DIR", help="where to put it (default: dist)")


def run(args: argparse.Namespace) -> int:
    choices = choices_of(args, args.python, "none" if args.torch.endswith("+cpu") else usual_architectures())
    with printing_the_cure(args.argv):
        print(build_extension(args.spec, args.torch, choices, args.requires, args.out.absolute()))
    return 0


def _torch(text: str) -> str:
    return text if text == NEWEST else str(version(text))


def _python(text: str) -> str:
    if not re.fullmatch(PYTHON_VERSION, text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a Python from 3.10 on. Write it as 3.12; it is fetched for you"
        )
    return text
