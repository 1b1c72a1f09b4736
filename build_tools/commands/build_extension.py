"""Build another project's torch extension into a reproducible wheel, and print its path.

It needs no compiler, CUDA or GPU. It runs the project's own code, and is no sandbox.
"""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from build_tools.commands._options import output_folder, version
from build_tools.descriptions.extension import Choices
from build_tools.descriptions.locks import Locks
from build_tools.descriptions.pins import read_pins
from build_tools.descriptions.target import named_architectures
from build_tools.making.extension.build import build_extension
from build_tools.making.extension.outcomes import CurableError
from build_tools.making.extension.packages import NEWEST
from build_tools.making.extension.patches import read_patch
from build_tools.making.extension.variables import from_pairs
from build_tools.support.files import expanded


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
    add("--patch", action="append", default=[], type=expanded, metavar="FILE", help="one for the copy of the source")
    add("--ignore-torch-limit", action="store_true", help="override the project's own limits on torch")
    add("--out", type=output_folder, default=Path("dist"), metavar="DIR", help="where to put it (default: dist)")


def run(args: argparse.Namespace) -> int:
    default = os.environ.get("TORCH_CUDA_ARCH_LIST") or read_pins(Locks.own().root).cuda_architectures
    listed = ("none" if args.torch.endswith("+cpu") else default) if args.cuda_archs is None else args.cuda_archs
    with_ptx = " ".join(re.findall(r"(?i)[^\s,;]+\+ptx", listed))
    settings: dict[str, list[str]] = {}
    for name, value in args.config_setting:
        settings.setdefault(name, []).append(value)
    choices = Choices(
        python=args.python,
        architectures=[str(each) for each in sorted(named_architectures(listed))],
        ptx=[str(each) for each in sorted(named_architectures(with_ptx or "none"))],
        variables=from_pairs(args.env),
        config_settings=settings,
        patches=list(map(read_patch, args.patch)),
        ignore_torch_limit=args.ignore_torch_limit,
    )
    try:
        print(build_extension(args.spec, args.torch, choices, args.requires, args.out.absolute()))
    except CurableError as error:
        error.args = (f"{error}\nRun this next:\n  {_command_with(args.argv, error.options)}",)
        raise
    return 0


def _command_with(argv: Sequence[str], options: Sequence[str]) -> str:
    """The command that was run, with `options` in place of any that they would contradict."""
    name = options[0]
    start = {"--cuda-archs": "", "--env": f"{options[-1].partition('=')[0]}="}.get(name)
    words = [part for word in argv for part in (word.split("=", 1) if word.startswith(f"{name}=") else [word])]
    if start is not None:
        old = [place for place, word in enumerate(words[:-1]) if word == name and words[place + 1].startswith(start)]
        words = [word for place, word in enumerate(words) if place not in old and place - 1 not in old]
    is_module = Path(sys.argv[0]).name == "__main__.py"
    program = [sys.executable, "-m", "build_tools"] if is_module else ["pinion-build"]
    return shlex.join([*program, *words, *options])


def _torch(text: str) -> str:
    return text if text == NEWEST else str(version(text))


def _python(text: str) -> str:
    if not re.fullmatch(r"3\.[1-9]\d|3\.(1[3-9]|[2-9]\d)t", text):
        raise argparse.ArgumentTypeError(
            f"{text!r} is not a Python from 3.10 on. Write it as 3.12; it is fetched for you"
        )
    return text


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value
