"""The options of the verbs that build another project's extension."""

import os
import shlex
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from build_tools.arguments.parser import flag, option
from build_tools.arguments.values import reader
from build_tools.descriptions.extension import Choices, machine_code_and_ptx
from build_tools.descriptions.locks import Locks
from build_tools.descriptions.pins import read_pins
from build_tools.making.extension.outcomes import CurableError, Option
from build_tools.making.extension.patches import read_patch
from build_tools.making.extension.variables import from_pairs


def _pair(text: str) -> tuple[str, str] | None:
    name, equals, value = text.partition("=")
    return (name, value) if name and equals else None


_PAIR = reader(_pair, "NAME=VALUE")


@dataclass(frozen=True)
class ProjectOptions:
    env: list[tuple[str, str]] = option("NAME=VALUE", "a variable for the project's build", _PAIR)
    config_setting: list[tuple[str, str]] = option("NAME=VALUE", "one for its backend", _PAIR, short="-C")
    requires: list[str] = option("REQUIREMENT", "a build requirement that it does not declare")
    patch: list[Path] = option("FILE", "one for the copy of the source")
    ignore_torch_limit: bool = flag("override the project's own limits on torch")
    as_written: bool = flag("take no shortcuts: compile each file with all its headers, when the project asks")

    def choices(self, python: str, architectures: str) -> Choices:
        settings: dict[str, list[str]] = {}
        for name, value in self.config_setting:
            settings.setdefault(name, []).append(value)
        return Choices(
            python,
            *machine_code_and_ptx(architectures, "--cuda-archs or TORCH_CUDA_ARCH_LIST"),
            variables=from_pairs(self.env),
            config_settings=settings,
            patches=list(map(read_patch, self.patch)),
            ignore_torch_limit=self.ignore_torch_limit,
            as_written=self.as_written,
        )

    def words(self) -> list[str]:
        return [
            *(f"--env={name}={value}" for name, value in self.env),
            *(f"--config-setting={name}={value}" for name, value in self.config_setting),
            *(f"--requires={each}" for each in self.requires),
            *(f"--patch={each}" for each in self.patch),
            *["--ignore-torch-limit"] * self.ignore_torch_limit,
            *["--as-written"] * self.as_written,
        ]


def usual_architectures() -> str:
    return os.environ.get("TORCH_CUDA_ARCH_LIST") or read_pins(Locks.own().root).cuda_architectures


@contextmanager
def printing_the_cure(argv: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except CurableError as error:
        error.args = (f"{error}\nRun this next:\n  {_command_with(argv, error.cure)}",)
        raise


def program() -> list[str]:
    """The words that start these tools again."""
    return [sys.executable, "-m", "build_tools"] if Path(sys.argv[0]).name == "__main__.py" else ["pinion-build"]


def _command_with(argv: Sequence[str], cure: Option) -> str:
    """The command that was run, with `cure` in place of any option that it would contradict."""
    name, start = f"--{cure.key}", {"cuda-archs": "", "env": f"{cure.name}="}.get(cure.key)
    words = [part for word in argv for part in (word.split("=", 1) if word.startswith(f"{name}=") else [word])]
    if start is not None:
        old = [place for place, word in enumerate(words[:-1]) if word == name and words[place + 1].startswith(start)]
        words = [word for place, word in enumerate(words) if place not in old and place - 1 not in old]
    return shlex.join([*program(), *words, *cure.words()])
