"""Install this project for editing, write compile_commands.json, and print the Python that has it.

Run it again after editing a kernel: only what changed is compiled. By default it builds for this machine's GPUs alone.
Without one it builds as little CUDA code as it can.
"""

import shutil
from pathlib import Path

from build_tools.arguments.checkout import checkout, wheel_file
from build_tools.arguments.content import Content
from build_tools.arguments.parser import option
from build_tools.arguments.values import reader
from build_tools.making.wheel.develop import develop
from build_tools.making.wheel.options import BuildOptions
from build_tools.making.wheel.prebuilt import PREBUILT_VARIABLE, find_prebuilt
from build_tools.support.files import expanded

# nox has put the build tools' own environment first on PATH, so a bare name would find that.
_program = reader(
    lambda text: path if shutil.which(path := expanded(text)) else None,
    "a program. Give the Python's path, such as .venv/bin/python",
)


def _wheel_or_index(text: str) -> str | Path:
    if "://" in text:
        return text
    return expanded(text) if expanded(text).is_dir() else wheel_file(text)


def run(
    content: Content,
    prebuilt: str | Path | None = option(
        "WHEEL|INDEX",
        "take the libraries from a wheel of the same native inputs, or from the newest such wheel in an index's "
        "folder or at its URL",
        _wheel_or_index,
        variable=PREBUILT_VARIABLE,
    ),
    python: Path | None = option(
        None, "install into its environment (default: .nox/develop over a develop-lock, or else .venv)", _program
    ),
) -> None:
    if prebuilt:
        content.refuse("--prebuilt takes the wheel's libraries as they are")
    wheel = find_prebuilt(checkout(), prebuilt) if prebuilt else None
    print(develop(checkout(), wheel or content.options(defaults=BuildOptions.for_this_machine(checkout())), python))
