"""The second build: through the PEP 517 hooks, with other surroundings and nothing compiled or unpacked from before."""

import logging
import subprocess
from pathlib import Path

from build_tools.cache import Cache
from build_tools.environments import locked_environment
from build_tools.errors import ToolError
from build_tools.process import run
from build_tools.reproduce.conditions import changed_conditions
from build_tools.wheel.options import BuildOptions

logger = logging.getLogger(__name__)

_FILL_CACHE = """
from build_tools.wheel.inputs import fill_cache
from build_tools.wheel.options import BuildOptions
fill_cache(BuildOptions.resolve())
"""
_BUILD = "from setuptools import build_meta; build_meta.build_wheel('../out'); build_meta.build_sdist('../out')"


def rebuild(tree: Path, options: BuildOptions) -> tuple[Path, Path]:
    """Build the wheel and sdist of a source tree, with that tree's own build tools, in folders beside it."""
    home, cache, out = (tree.with_name(name) for name in ("home", "cache", "out"))
    for folder in (home, cache):
        folder.mkdir()
    conditions = changed_conditions(home)
    environment = locked_environment("build", python=conditions.python, root=tree)
    variables = environment.variables() | options.variables()
    variables.pop("SOURCE_DATE_EPOCH", None)  # The tree carries its date.

    # Downloads need the user's index settings, which the other HOME lacks, so they come first.
    shared = Cache.from_environment()
    run([environment.python, "-c", _FILL_CACHE], cwd=tree, env=variables | {"ENGINE_BUILD_CACHE": str(shared.root)})
    (cache / "downloads").symlink_to(shared.folder("downloads"))
    variables |= conditions.variables
    variables |= {"ENGINE_BUILD_CACHE": str(cache), "ENGINE_COMPILE_CACHE": str(cache / "new"), "ENGINE_OFFLINE": "1"}

    logger.info("Building again. Changed: folder, caches, no git, %s.", ", ".join(conditions.changed))
    if conditions.unchanged:
        logger.warning("Not changed: %s.", "; ".join(conditions.unchanged))
    command = [*conditions.launcher, str(environment.python), "-c", _BUILD]
    result = subprocess.run(command, cwd=tree, env=variables, umask=conditions.umask, stdout=2, check=False)
    if result.returncode:
        raise ToolError(f"The second build ended with status {result.returncode}. Its log above says why.")
    return next(out.glob("*.whl")), next(out.glob("*.tar.gz"))
