"""The build backend, through which pip, uv, build and cibuildwheel reach the same code as `pinion-build`.

A project that holds these tools imports this module before their requirements are installed, so it imports them late.
"""

import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from build_tools.descriptions.project import Project

Settings = Mapping[str, object] | None

_TOOL = Path(__file__).resolve().parent
_LOCK = _TOOL / "locks/build.txt"


def locked_requirements() -> list[str]:
    return re.findall(r"(?m)^(\w.*?) \\$", _LOCK.read_text(encoding="utf-8"))


def get_requires_for_build_wheel(config_settings: Settings = None) -> list[str]:
    """An installed pinion-build has brought its own."""
    return locked_requirements() if _is_held_by_the_project() else []


get_requires_for_build_sdist = get_requires_for_build_editable = get_requires_for_build_wheel


def build_wheel(wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None) -> str:
    with _project(config_settings) as project:
        from build_tools.making.wheel import build, gate, options, prebuilt
        from build_tools.support.files import move

        if os.environ.get(prebuilt.PREBUILT_VARIABLE):
            sys.exit(f"error: {prebuilt.PREBUILT_VARIABLE} is for editable installs. Unset it, or install that wheel.")
        inputs = build.start_build(project, options.BuildOptions.for_pip(project))
        # An installed pinion-build brings auditwheel. The backend's own requirements are only what decides the bytes.
        with gate.gated_wheel(inputs, audited=bool(find_spec("auditwheel"))) as wheel:
            move(wheel, Path(wheel_directory, wheel.name))
        return wheel.name


def build_editable(
    wheel_directory: str, config_settings: Settings = None, metadata_directory: str | None = None
) -> str:
    with _project(config_settings) as project:
        from build_tools.making.wheel import build, editable, generated, options, prebuilt

        if source := os.environ.get(prebuilt.PREBUILT_VARIABLE):
            prebuilt.unpack_prebuilt(project, prebuilt.find_prebuilt(project, source))
        else:
            chosen = options.BuildOptions.for_pip(project, editable=True)
            generated.generate_in_place(build.start_build(project, chosen))
        return editable.editable_wheel(project, Path(wheel_directory)).name


def build_sdist(sdist_directory: str, config_settings: Settings = None) -> str:
    with _project(config_settings) as project:
        from build_tools.making.wheel import sdist

        return sdist.build_sdist(project, Path(sdist_directory)).name


def _is_held_by_the_project() -> bool:
    return _TOOL.parent == Path.cwd().resolve()


@contextmanager
def _project(config_settings: Settings) -> Iterator["Project"]:
    """The one in the current folder, where a frontend runs each hook. A failure ends in a message."""
    if sys.platform != "linux":
        sys.exit(f"error: this project builds and runs on Linux only, and this is {sys.platform}. Use a container.")
    if config_settings:
        sys.exit(
            f"error: the build has no config setting {min(config_settings)!r}. Its options are variables, such as "
            "TORCH_CUDA_ARCH_LIST=9.0, which `pinion-build build_wheel --help` lists."
        )
    from build_tools.support.errors import ToolError

    try:
        from build_tools.descriptions.project import Project
        from build_tools.support.console import reporting
        from build_tools.support.files import explained_os_errors

        with explained_os_errors(), reporting("backend"):
            yield Project.load(Path.cwd())
    except ToolError as error:
        sys.exit(f"error: {error}")
    except ImportError as error:
        sys.exit(
            f"error: the build needs the module {error.name}, which is missing or too old. Leave build isolation on, "
            f"or first run `pip install -r {_LOCK}`."
        )
