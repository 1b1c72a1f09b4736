"""The build backend of pinion-build.

This folder is the package itself, and its version comes from above it. So the backend lays out an ordinary setuptools
project in a temporary folder, and lets setuptools build that. Nothing is written to the checkout.
"""

import os
import sys
import tempfile
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parents[2]
sys.path.insert(0, str(_ROOT))
sys.dont_write_bytecode = True


def get_requires_for_build_wheel(config_settings: dict[str, Any] | None = None) -> list[str]:
    if not (_ROOT / "pyproject.toml").is_file():
        sys.exit(
            "error: build_tools/ needs the project above it. Install it from a whole clone, its wheel or its sdist."
        )
    from build_tools.backend import locked_requirements

    return locked_requirements()


get_requires_for_build_sdist = get_requires_for_build_wheel


def build_wheel(
    wheel_directory: str, config_settings: dict[str, Any] | None = None, metadata_directory: str | None = None
) -> str:
    return _build("build_wheel", wheel_directory, config_settings)


def build_sdist(sdist_directory: str, config_settings: dict[str, Any] | None = None) -> str:
    return _build("build_sdist", sdist_directory, config_settings)


def _build(hook: str, out: str, config_settings: dict[str, Any] | None) -> str:
    from setuptools import build_meta

    from build_tools.making.distribution import lay_out
    from build_tools.support.errors import ToolError

    os.umask(0o022)  # The wheel keeps its files' modes.
    target, start = Path(out).absolute(), Path.cwd()
    with tempfile.TemporaryDirectory() as folder:
        try:
            source = lay_out(_ROOT, Path(folder))
        except ToolError as error:
            sys.exit(f"error: {error}")
        os.environ["SOURCE_DATE_EPOCH"] = str(source.timestamp)
        os.chdir(folder)
        try:
            return str(getattr(build_meta, hook)(str(target), config_settings))
        finally:
            os.chdir(start)
