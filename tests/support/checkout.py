"""This checkout, and the programs that it pins."""

from pathlib import Path

import pytest

from build_tools.descriptions.project import Project
from build_tools.descriptions.target import parse_architectures
from build_tools.fetch.store import Store
from build_tools.fetch.unpacked import conda_tool
from build_tools.native.toolchain import pinned_toolchain
from build_tools.support.cache import Cache
from build_tools.support.machine import processor

ROOT = Path(__file__).parents[2]
PROJECT = Project.load(ROOT)
PINS, LOCKS = PROJECT.pins, PROJECT.locks
FIRST_RELEASE = "9af3de1f39316137fad34ef63a256dc65258a5e9"


def pinned_program(name, program=""):
    if not LOCKS.inputs().on(processor()).has("conda", name):
        pytest.skip(f"{name} is not pinned for {processor()}")
    return conda_tool(Store(), LOCKS, name, program)


def provide_toolchain(folder, architectures="none", cuda=None):
    """Link the pinned compilers into `folder`, where their commands must then run."""
    toolchain = pinned_toolchain(LOCKS.inputs(), processor(), processor(), cuda, parse_architectures(architectures))
    folder.mkdir(exist_ok=True)
    toolchain.provide(Store(), folder)
    return toolchain


def cache_at(root):
    return Cache(root, root / "outputs")
