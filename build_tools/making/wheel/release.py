"""Which release of pinion-build is running. A record names it, since another may build other bytes."""

import functools
import sys
from importlib.metadata import distributions
from pathlib import Path

from build_tools.descriptions.locks import Locks
from build_tools.descriptions.project import Project
from build_tools.making.wheel.tree import read_tree

TOOLS_PARENT = Locks.own().root.parent  # site-packages, or a checkout


def has_own_tools(tree: Path) -> bool:
    """Whether these tools lie in that tree, of this or any other commit, and so are the ones that build it."""
    return (tree / "build_tools/commands/build_wheel.py").is_file()


@functools.cache
def tool_release() -> str:
    for installed in distributions(name="pinion-build", path=[str(TOOLS_PARENT)]):
        return installed.version
    return read_tree(Project.load(TOOLS_PARENT)).source.version


def module_command(module: str) -> list[str]:
    """Runs a module of these very tools, even in a folder that has a build_tools/ of another kind."""
    start = f"import runpy, sys; sys.path[0] = {str(TOOLS_PARENT)!r}; runpy.run_module({module!r}, run_name='__main__')"
    return [sys.executable, "-c", start]
