"""Virtual environments made from the locks. noxfile.py imports this, so it needs only what nox itself brings."""

import importlib.util
import os
import sys
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from packaging.version import Version

from build_tools.descriptions.locks import Locks
from build_tools.fetch.settings import pip_settings
from build_tools.support.cache import Cache
from build_tools.support.console import log, progress
from build_tools.support.errors import ToolError, UsageError, how_to
from build_tools.support.files import fingerprint, write_text
from build_tools.support.machine import gpu_architectures, processor
from build_tools.support.process import run

_CHECK_INDEX = "Check the network, the disk's free space and `pip config list`."


@dataclass(frozen=True)
class Environment:
    path: Path
    locks: Locks  # which pin the installer
    base: "Environment | None" = None  # whose packages and programs an overlay also sees

    @property
    def python(self) -> Path:
        return self.path / "bin" / "python"

    @property
    def site_packages(self) -> Path:
        return next(self.path.glob("lib/*/site-packages"))

    def variables(self) -> dict[str, str]:
        """This process's variables, with the environment activated."""
        inherited = self.base.variables() if self.base else dict(os.environ)
        for name in ("PYTHONHOME", "PYTHONPATH"):
            inherited.pop(name, None)
        search_path = os.pathsep.join([str(self.path / "bin"), inherited.get("PATH", os.defpath)])
        return {**inherited, "VIRTUAL_ENV": str(self.path), "PATH": search_path}

    def install(self, *arguments: str | Path) -> None:
        """`pip install` with these arguments, done by uv under the user's pip settings."""
        with progress("Installing", total=None):
            run_uv(self.locks, "pip", "install", "--python", self.python, *arguments, cure=_CHECK_INDEX, logged=True)


def run_uv(
    locks: Locks,
    *arguments: str | Path,
    cwd: Path | None = None,
    cure: str = "",
    main_index_first: bool = False,
    logged: bool = False,
) -> str:
    """Run the pinned uv under the user's pip settings. With `logged`, each line that it says goes to the log."""
    offline = "--offline" in arguments
    python = _installer(locks, offline)
    settings = pip_settings(python)
    # Left to itself, uv would fetch an interpreter that has no pin, from a host that the user never named.
    variables = {**os.environ, **settings.uv_variables(main_index_first), "UV_PYTHON_DOWNLOADS": "never"}
    no_index = ["--no-index"] if offline or not settings.index_urls else []
    command = [python, "-m", "uv", *arguments, *no_index]
    command.append("--color=never" if logged else "--quiet")
    return run(command, cwd=cwd, env=variables, cure=cure, watch=partial(log.debug, "%s") if logged else None)


def create_environment(locks: Locks, folder: Path, python: str | Path = sys.executable) -> Environment:
    """An empty environment in place of whatever `folder` held."""
    run([python, "-m", "venv", "--clear", "--without-pip", folder], cure="Name a Python 3.10 or later.")
    return Environment(folder.absolute(), locks)


def overlay(base: Environment, folder: Path) -> Environment:
    """A new environment that sees the packages of `base`, and whose own installs shadow them."""
    environment = replace(create_environment(base.locks, folder, base.python), base=base)
    write_text(environment.site_packages / "base.pth", f"import site; site.addsitedir({str(base.site_packages)!r})\n")
    return environment


def locked_environment(
    locks: Locks,
    name: str,
    *,
    python: str | Path = sys.executable,
    torch_build: str | None = None,
    offline: bool = False,
) -> Environment:
    """The environment of a lock. All checkouts share it, so install into an `overlay` instead.

    `torch_build` is "cpu" or "cuda". Left out, it is "cpu" where there is no GPU and an index has that build.
    """
    interpreter, tag = _identify(python)
    cache = Cache.from_environment()

    def key(lock: str) -> str:
        # The cache's place counts too: scripts name their interpreter by its full path.
        return f"{lock}-{tag}-{fingerprint(locks.text(lock), interpreter, cache.root)}"

    if torch_build:
        lock = f"{name}-{torch_build}"
    elif f"{name}-cpu" in locks.names and not gpu_architectures() and cache.has("environments", key(f"{name}-cpu")):
        lock = f"{name}-cpu"  # Without asking the indexes, which may be out of reach by now.
    else:
        lock = choose_lock(locks, name, tag)
    if lock not in locks.names:
        raise UsageError(f"there is no lock named {lock}. Choose from: {', '.join(locks.names)}.")
    if lock.endswith("-cpu") and not locks.inputs().torch.cpu_wheels:
        raise ToolError("no CPU build of the pinned torch is locked. docs/building.md says how to add one.")

    def fill(folder: Path) -> None:
        log.info("Installing the packages of locks/%s.txt", lock)
        environment = create_environment(locks, folder, python)
        # Copies, since links into uv's cache would let an edit elsewhere reach this environment.
        options = ["--compile-bytecode", "--link-mode=copy", *_lock_arguments(locks, lock, folder)]
        if offline:
            options += ["--offline", "--no-cache", *_wheelhouses(cache, lock)]
        environment.install(*options)

    return Environment(cache.entry("environments", key(lock), fill), locks)


def choose_lock(locks: Locks, name: str, abi_tag: str) -> str:
    """The lock to install for "test", "runtime" and so on, on this machine and a Python such as "cp311"."""
    if name in locks.names:
        return name
    if f"{name}-cpu" in locks.names and not gpu_architectures():
        torch = locks.inputs().torch
        offered = {file for file, version in offered_cpu_torch(abi_tag).items() if version.public == torch.version}
        if offered & torch.cpu_wheels.keys():
            return f"{name}-cpu"
        reason = "no configured index offers it; docs/building.md says how to add one"
        if offered:
            reason = f"its hash is not locked; {how_to('pins', '--bump torch==' + torch.version)} adds it"
        log.warning("Taking torch's CUDA build, about 3 GB, instead of its CPU build for %s: %s.", abi_tag, reason)
    return f"{name}-cuda"


def _identify(python: str | Path) -> tuple[str, str]:
    """What tells one interpreter from another, and its wheel tag."""
    script = "import sys; print(f'{sys.base_prefix} {sys.version}\\ncp3{sys.version_info.minor}')"
    interpreter, _, tag = run([python, "-c", script], cure="Name a Python 3.10 or later.").strip().rpartition("\n")
    return interpreter, tag


def offered_cpu_torch(tag: str) -> dict[str, Version]:
    """By file name, the CPU builds that the indexes have for this machine and a Python such as "cp311"."""
    from build_tools.fetch.index import list_files

    return {
        file.filename: file.version
        for file in list_files("torch", strict=False)
        if file.version.local == "cpu" and file.is_linux_wheel(processor())
        if any(wheel_tag.abi == tag for wheel_tag in file.tags)
    }


def _lock_arguments(locks: Locks, lock: str, folder: Path) -> list[str]:
    write_text(folder / "lock.txt", locks.text(lock))
    return ["--require-hashes", "--no-deps", "--requirement", str(folder / "lock.txt")]


def _wheelhouses(cache: Cache, lock: str) -> list[str]:
    if not (folders := [path for path in cache.folder("wheelhouses").glob("*") if path.is_dir()]):
        raise ToolError(
            f"the build is offline, and the cache in {cache.root} lacks the wheels of locks/{lock}.txt.\n"
            f"Run {how_to('cache', 'fill')} where there is a network, and copy that folder here."
        )
    return [f"--find-links={folder}" for folder in folders]


def _installer(locks: Locks, offline: bool) -> Path:
    """A Python that has uv and pip: this one, unless nox came from elsewhere than locks/bootstrap.txt."""
    if all(importlib.util.find_spec(name) for name in ("pip", "uv")):
        return Path(sys.executable)
    cache = Cache.from_environment()

    def fill(folder: Path) -> None:
        log.info("Installing the packages of locks/bootstrap.txt")
        run([sys.executable, "-m", "venv", folder], cure="On Debian and Ubuntu, install python3-venv.")
        pip = [str(Environment(folder, locks).python), "-m", "pip", "install", "--quiet"]
        pip += ["--no-index", *_wheelhouses(cache, "bootstrap")] if offline else []
        run([*pip, *_lock_arguments(locks, "bootstrap", folder)], cure=_CHECK_INDEX)

    key = f"installer-{fingerprint(locks.text('bootstrap'), _identify(sys.executable), cache.root)}"
    return Environment(cache.entry("environments", key, fill), locks).python
