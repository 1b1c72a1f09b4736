"""Resolving the requirement locks with uv."""

import re
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from build_tools.descriptions.derived import requirements_of
from build_tools.descriptions.locks import LockedTorch, Locks, parse_lock, replace_entry
from build_tools.descriptions.pins import Pins
from build_tools.fetch.environments import run_uv
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError

DISAGREE = "Choose versions that agree. Nothing was changed."

_HEADER = "# Generated from pyproject.toml by `nox -s pins`. Do not edit.\n"
_RESOLVERS = 6  # They mostly wait for the index.
# What torch's CUDA build needs and its CPU build does not.
_CUDA_ONLY = re.compile(r"nvidia-.*|cuda-.*|triton")


def resolve_locks(pins: Pins, torch: LockedTorch | None, previous: Mapping[str, str], scratch: Path) -> dict[str, str]:
    """The text of each lock, by name. What the `previous` texts hold is kept wherever the pins allow it."""
    if not pins.lock_groups:
        return {}
    # All but the separate locks are first resolved as one, and each starts from that, so they agree on every version.
    log.info("Resolving the Python packages of %s", pins.pyproject.project.name)
    version = torch.version if torch else None
    everything = resolve_together(pins, version, previous, scratch)
    names = {locked.requirement.name for locked in parse_lock(everything)}
    cuda_only = {name for name in names if _CUDA_ONLY.fullmatch(name)} - pins.versions.keys()

    def resolve(lock: str) -> str:
        cpu, separate = lock.endswith("-cpu"), lock in pins.settings.separate_locks
        preferred = previous.get(lock, everything) if separate else everything
        wanted, excluded = requirements_of(lock, pins), cuda_only if cpu else ()
        text = _compile(pins, version, scratch, wanted, preferred, excluded, wheels_only=not separate)
        log.debug("Resolved locks/%s.txt", lock)
        if cpu and torch:
            return _HEADER + replace_entry(text, "torch", _cpu_torch(torch))
        return _HEADER + re.sub(r"(?m)^torch==", "torch===", text)

    with ThreadPoolExecutor(_RESOLVERS) as pool:
        return dict(zip(pins.lock_groups, pool.map(resolve, pins.lock_groups), strict=True))


def widest_locks(pins: Pins) -> list[str]:
    """Between them they hold every package of [tool.pinion.locks]."""
    locks = [lock for lock in pins.settings.locks if not lock.endswith("-cpu")] or pins.settings.locks
    wanted = {lock: set(requirements_of(lock, pins)) for lock in locks}
    return [lock for lock in wanted if not any(wanted[lock] < other for other in wanted.values())]


def resolve_together(pins: Pins, torch: str | None, previous: Mapping[str, str], scratch: Path) -> str:
    """One lock for all of [tool.pinion.locks]."""
    preferred = "".join(previous.get(lock, "") for lock in widest_locks(pins))
    return _compile(pins, torch, scratch, _together(pins), preferred)


def require_resolvable(pins: Pins, old: Pins, torch: str, previous: Mapping[str, str], scratch: Path) -> None:
    """Raises UsageError, with uv's reason, unless every lock that differs from those of `old` can be made."""
    if _together(pins) != _together(old):
        resolve_together(pins, torch, previous, scratch)
    for lock in (lock for lock in pins.settings.separate_locks if not lock.endswith("-cpu")):
        if (wanted := requirements_of(lock, pins)) != requirements_of(lock, old):
            _compile(pins, torch, scratch, wanted, previous.get(lock, ""), wheels_only=False)


def _together(pins: Pins) -> list[str]:
    return sorted({each for lock in pins.settings.locks for each in requirements_of(lock, pins)})


def _compile(
    pins: Pins,
    torch: str | None,
    scratch: Path,
    requirements: Sequence[str],
    preferred: str,
    excluded: Iterable[str] = (),
    wheels_only: bool = True,
) -> str:
    settings = f'[tool.uv]\nenvironments = ["{" and ".join(_scope(pins))}"]\n'
    for name in pins.settings.locks_without_dependencies:
        settings += f'[[tool.uv.dependency-metadata]]\nname = "{name}"\nrequires-dist = []\n'
    files = {
        "pyproject.toml": settings,
        "wanted.txt": "\n".join(requirements),
        # `==` would also admit torch's local builds (+cpu), which only some indexes have.
        "torch.txt": f"torch==={torch}\n" if torch else "",
        "excluded.txt": "\n".join(excluded),
        "lock.txt": preferred.replace("torch===", "torch=="),
    }
    try:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text)
            run_uv(
                Locks.own(),
                *("pip", "compile", "wanted.txt", "--constraints=torch.txt", "--excludes=excluded.txt"),
                *("--output-file=lock.txt", "--universal", "--generate-hashes", "--no-header", "--no-annotate"),
                # In the shared cache it would wait for any other uv that is compiling one of these packages.
                f"--cache-dir={scratch / 'uv'}",
                f"--python={sys.executable}",
                f"--python-version={pins.pythons[0]}",
                *(["--only-binary=:all:"] if wheels_only else []),
                cwd=Path(folder),
                main_index_first=True,
            )
            return _without(_scope(pins), Path(folder, "lock.txt").read_text())
    except ToolError as error:
        _, unsolvable, why = str(error).partition("No solution found")
        if not unsolvable:
            raise
        subject = f"conflict with the pinned torch {torch}" if "torch" in why else "cannot all be met"
        reason = " ".join(why.partition("\n")[2].partition("hint:")[0].replace("cause:", "").split())
        raise UsageError(f"the pins {subject}: {reason}\n{DISAGREE}") from None


def _scope(pins: Pins) -> list[str]:
    """The markers of the machines that the locks are resolved for, as uv writes them."""
    return [f"python_full_version < '{pins.settings.locks_stop_at_python}'", "sys_platform == 'linux'"]


def _without(markers: Sequence[str], lock: str) -> str:
    """Drop markers that every line has. Left in, they would make another machine install nothing, and succeed."""
    for marker in markers:
        lock = lock.replace(f"{marker} and ", "").replace(f" and {marker}", "").replace(f" ; {marker} \\", " \\")
    return lock


def _cpu_torch(torch: LockedTorch) -> str:
    hashes = [f"    --hash=sha256:{sha256}" for sha256 in sorted(torch.cpu_wheels.values())]
    return " \\\n".join([f"torch=={torch.version}+cpu", *hashes]) + "\n"
