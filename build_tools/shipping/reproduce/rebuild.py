"""The second build: through the PEP 517 hooks, with other surroundings and nothing compiled or unpacked from before."""

import os
import subprocess
from pathlib import Path

from build_tools.audit.archive import open_wheel
from build_tools.audit.declared import record_text
from build_tools.descriptions.locks import Locks
from build_tools.fetch.environments import locked_environment
from build_tools.making.wheel.release import has_own_tools, module_command
from build_tools.shipping.reproduce.conditions import Conditions
from build_tools.support.cache import Cache
from build_tools.support.console import log
from build_tools.support.disk import raise_if_full
from build_tools.support.errors import ToolError
from build_tools.support.process import run

# What build_tools/rebuild.py does, for the commits from before it. Their modules can no longer move.
_FIRST_RELEASE = """
import json, os, pathlib, sys
from setuptools import build_meta
from build_tools.audit.declared import content_options
from build_tools.wheel import inputs, options, source

record = json.loads(pathlib.Path(sys.argv[1]).read_bytes())
os.environ["ENGINE_TOOLCHAIN"] = "pinned"
chosen = options.BuildOptions.resolve(*content_options(record))
os.environ.update(chosen.variables())
if sys.argv[2:]:
    out = sys.argv[2]
    build_meta.build_wheel(out)
    build_meta.build_sdist(out)
else:
    identity = source.Source(*map(record.get, ("version", "commit", "dirty", "source_date_epoch")))
    source.write_identity(pathlib.Path.cwd(), identity)
    inputs.fill_cache(chosen)
"""


def rebuild(tree: Path, wheel: Path) -> tuple[Path, Path]:
    """Build the wheel and sdist that a wheel's record names, in folders beside the tree, with its own tools if any."""
    home, cache, out = (tree.with_name(name) for name in ("home", "cache", "out"))
    for folder in (home, cache / "new"):
        folder.mkdir(parents=True)
    conditions = Conditions(home)
    if has_own_tools(tree):
        environment = locked_environment(Locks(tree), "build", python=conditions.another_python())
        is_first_release = not (tree / "build_tools/rebuild.py").exists()
        entry_point = ["-c", _FIRST_RELEASE] if is_first_release else ["-m", "build_tools.rebuild"]
        command, variables = [str(environment.python), *entry_point], environment.variables()
    else:
        command, variables = module_command("build_tools.rebuild"), dict(os.environ)
    variables.pop("SOURCE_DATE_EPOCH", None)  # The record carries the date.
    with open_wheel(wheel) as archive:
        tree.with_name("record.json").write_bytes((record_text(archive) or ("", b""))[1])
    command.append("../record.json")

    # Downloads need the user's index settings, which the other HOME lacks, so they come first.
    shared = Cache.from_environment()
    run(command, cwd=tree, env=variables | {"ENGINE_BUILD_CACHE": str(shared.root)})
    (cache / "downloads").symlink_to(shared.folder("downloads"))
    shared.folder("logs").mkdir(parents=True, exist_ok=True)
    (cache / "new/logs").symlink_to(shared.folder("logs"))
    variables |= conditions.variables
    variables |= {"ENGINE_BUILD_CACHE": str(cache), "ENGINE_COMPILE_CACHE": str(cache / "new"), "ENGINE_OFFLINE": "1"}

    log.info("Building again. Changed: folder, caches, no git, %s.", ", ".join(conditions.changed))
    if conditions.unchanged:
        log.warning("Not changed: %s.", "; ".join(conditions.unchanged))
    command = [*conditions.launcher, *command, "../out"]
    result = subprocess.run(command, cwd=tree, env=variables, umask=conditions.umask, stdout=2, check=False)
    if result.returncode:
        raise_if_full(tree)
        raise ToolError(f"The second build ended with status {result.returncode}. Its log above says why.")
    return next(out.glob("*.whl")), next(out.glob("*.tar.gz"))
