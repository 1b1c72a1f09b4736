"""The options of the verbs that build another project's extension."""

import argparse
import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from build_tools.descriptions.extension import Choices, machine_code_and_ptx
from build_tools.descriptions.locks import Locks
from build_tools.descriptions.pins import read_pins
from build_tools.making.extension.outcomes import CurableError
from build_tools.making.extension.patches import read_patch
from build_tools.making.extension.variables import from_pairs
from build_tools.support.files import expanded


def add_project_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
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


def usual_architectures() -> str:
    return os.environ.get("TORCH_CUDA_ARCH_LIST") or read_pins(Locks.own().root).cuda_architectures


def choices_of(args: argparse.Namespace, python: str, default_architectures: str) -> Choices:
    listed = default_architectures if args.cuda_archs is None else args.cuda_archs
    settings: dict[str, list[str]] = {}
    for name, value in args.config_setting:
        settings.setdefault(name, []).append(value)
    return Choices(
        python,
        *machine_code_and_ptx(listed, "--cuda-archs or TORCH_CUDA_ARCH_LIST"),
        variables=from_pairs(args.env),
        config_settings=settings,
        patches=list(map(read_patch, args.patch)),
        ignore_torch_limit=args.ignore_torch_limit,
    )


@contextmanager
def printing_the_cure(argv: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except CurableError as error:
        error.args = (f"{error}\nRun this next:\n  {_command_with(argv, error.options)}",)
        raise


def program() -> list[str]:
    """The words that start these tools again."""
    return [sys.executable, "-m", "build_tools"] if Path(sys.argv[0]).name == "__main__.py" else ["pinion-build"]


def _command_with(argv: Sequence[str], options: Sequence[str]) -> str:
    """The command that was run, with `options` in place of any that they would contradict."""
    name = options[0]
    start = {"--cuda-archs": "", "--env": f"{options[-1].partition('=')[0]}="}.get(name)
    words = [part for word in argv for part in (word.split("=", 1) if word.startswith(f"{name}=") else [word])]
    if start is not None:
        old = [place for place, word in enumerate(words[:-1]) if word == name and words[place + 1].startswith(start)]
        words = [word for place, word in enumerate(words) if place not in old and place - 1 not in old]
    return shlex.join([*program(), *words, *options])


def _pair(text: str) -> tuple[str, str]:
    name, equals, value = text.partition("=")
    if not (name and equals):
        raise argparse.ArgumentTypeError(f"{text!r} is not NAME=VALUE")
    return name, value
