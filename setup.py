"""Glue only: the metadata is in pyproject.toml, and the build in build_tools."""

import sys
from pathlib import Path

from setuptools import setup

if __name__ == "__main__":
    if sys.platform != "linux":
        sys.exit(f"error: Pinion builds and runs on Linux only, and this is {sys.platform}. Use a Linux container.")
    sys.path.insert(0, str(Path(__file__).parent))
    try:
        from build_tools.making.wheel import setuptools_glue
    except ImportError as error:
        sys.exit(
            f"error: the build needs the module {error.name}, which is missing or too old. Leave build isolation on, "
            "or first run `pip install -r locks/build.txt`."
        )

    setup(version=setuptools_glue.version(), cmdclass=setuptools_glue.COMMANDS)
