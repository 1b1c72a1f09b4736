"""Build another project's torch extension into a reproducible wheel, and print its path.

It needs no compiler, CUDA or GPU. It runs the project's own code, and is no sandbox.
"""

import argparse
import os
import re
import sys
from pathlib import Path

from build_tools.commands._options import output_folder, version
from build_tools.descriptions.extension import Choices
from build_tools.descriptions.locks import Locks
from build_tools.descriptions.pins import read_pins
from build_tools.descriptions.target import named_architectures
from build_tools.making.extension.build import build_extension
from build_tools.support.errors import UsageError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("spec", metavar="SPEC", help="a requirement, an sdist, a folder, or git+URL@REVISION")
    add("--torch", required=True, type=version, metavar="VERSION", help="such as 2.11.0, or 2.11.0+cu128 for one build")
    add(
        "--python",
        type=_python,
        default="{}.{}".format(*sys.version_info),
        metavar="X.Y",
        help="(default: %(default)s)",
    )
    add(
        "--cuda-archs",
        default=os.environ.get("TORCH_CUDA_ARCH_LIST") or read_pins(Locks.own().root).cuda_architectures,
        metavar="LIST",
        help='such as "8.0 9.0+PTX", or none for torch\'s CPU build (default: TORCH_CUDA_ARCH_LIST, or %(default)s)',
    )
    add(
        "--env",
        action="append",
        default=[],
        type=_pair,
        metavar="NAME=VALUE",
        help="a variable for the project's build",
    )
    add(
        "-C",
        "--config-setting",
        action="append",
        default=[],
        type=_pair,
        metavar="NAME=VALUE",
        help="one for its backend",
    )
    add(
        "--requires",
        action="append",
        default=[],
        metavar="REQUIREMENT",
        help="a build requirement that it does not declare",
    )
    add("--out", type=output_folder, default=Path("dist"), metavar="DIR", help="where to put it (default: dist)")


def run(args: argparse.Namespace) -> int:
    if "TORCH_CUDA_ARCH_LIST" in dict(args.env):
        raise UsageError("the architectures come from --cuda-archs. Use that in place of --env TORCH_CUDA_ARCH_LIST.")
    with_ptx = " ".join(re.findall(r"(?i)[^\s,;]+\+ptx", args.cuda_archs))
    settings: dict[str, list[str]] = {}
    for name, value in args.config_setting:
        settings.setdefault(name, []).append(value)
    choices = Choices(
        python=args.python,
        architectures=[str(each) for each in sorted(named_architectures(args.cuda_archs))],
        ptx=[str(each) for each in sorted(named_architectures(with_ptx or "none"))],
        variables=dict(args.env),
        config_settings=settings,
    )
    print(build_extension(args.spec, str(args.torch), choices, args.requires, args.out.absolute()))
    return 0


def _python(text: str) -> str:
    if not re.fullmatch(r"3\.[1-9]\d", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a Python from 3.10 on. Write it as 3.12; it is fetched for you"
        )
    return text


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value
