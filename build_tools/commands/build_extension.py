"""Build another project's torch extension into a reproducible wheel, and print its path.

It needs no compiler, CUDA or GPU. It runs the project's own code, and is no sandbox.
"""

import sys
from pathlib import Path

from build_tools.arguments.parser import argument, option
from build_tools.arguments.values import matching, output_folder, version
from build_tools.commands._extension import ProjectOptions, printing_the_cure, usual_architectures
from build_tools.descriptions.extension import PYTHON_VERSION
from build_tools.descriptions.locks import Locks
from build_tools.descriptions.pins import read_pins
from build_tools.making.extension.build import build_extension
from build_tools.making.extension.packages import NEWEST

_THIS_PYTHON = "{}.{}".format(*sys.version_info)
_python = matching(PYTHON_VERSION, "a Python from 3.10 on. Write it as 3.12; it is fetched for you")


def _torch(text: str) -> str:
    return text if text == NEWEST else str(version(text))


def run(
    *,
    spec: str = argument("SPEC", "a requirement, an sdist, a folder, or git+URL@REVISION"),
    torch: str = option("VERSION", "2.14.1, 2.14.1+cu130 or newest", _torch, required=True),
    python: str = option("X.Y", "3.14t is free-threaded (default: %(default)s)", _python, default=_THIS_PYTHON),
    cuda_archs: str | None = option(
        "LIST",
        'such as "8.0 9.0+PTX", or none for torch\'s CPU build '
        f"(default: TORCH_CUDA_ARCH_LIST, or {read_pins(Locks.own().root).cuda_architectures})",
    ),
    project: ProjectOptions,
    out: Path = option("DIR", "where to put it (default: dist)", output_folder, default="dist"),
    argv: list[str],
) -> None:
    if cuda_archs is None:
        cuda_archs = "none" if torch.endswith("+cpu") else usual_architectures()
    choices = project.choices(python, cuda_archs)
    with printing_the_cure(argv):
        print(build_extension(spec, torch, choices, project.requires, out))
