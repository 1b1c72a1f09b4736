"""Resolving the requirement locks with uv."""

import logging
import re
import sys
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from build_tools.descriptions.derived import requirements_of
from build_tools.descriptions.locks import LOCK_GROUPS, PEER_LOCKS, LockedInputs, Locks, parse_lock, replace_entry
from build_tools.descriptions.pins import Pins
from build_tools.fetch.environments import run_uv
from build_tools.support.errors import ToolError, UsageError

log = logging.getLogger(__name__)

DISAGREE = "Choose versions that agree. Nothing was changed."
WIDEST_LOCKS = ("test-cuda", "extras-cuda")  # Between them they hold every package of our own locks.

_HEADER = "# Generated from pyproject.toml by `nox -s pins`. Do not edit.\n"
_RESOLVERS = 6  # They mostly wait for the index.
# What torch's CUDA build needs and its CPU build does not.
_CUDA_ONLY = re.compile(r"nvidia-.*|cuda-.*|triton")


def resolve_locks(
    pins: Pins, inputs: LockedInputs, previous: Mapping[str, str], locks: Locks, scratch: Path
) -> dict[str, str]:
    """The text of each lock, by name. What the `previous` texts hold is kept wherever the pins allow it."""
    # Our own locks are first resolved as one, and each starts from that, so a package has one version in them all.
    log.info("Resolving the Python packages")
    everything = resolve_ours(pins, previous, locks, scratch)
    names = {locked.requirement.name for locked in parse_lock(everything)}
    cuda_only = {name for name in names if _CUDA_ONLY.fullmatch(name)} - pins.versions.keys()

    def resolve(lock: str) -> str:
        cpu, peer = lock.endswith("-cpu"), lock in PEER_LOCKS
        preferred = previous.get(lock, everything) if peer else everything
        text = _compile(
            pins, locks, scratch, requirements_of(lock, pins), preferred, cuda_only if cpu else (), wheels_only=not peer
        )
        log.debug("Resolved locks/%s.txt", lock)
        if cpu:
            return _HEADER + replace_entry(text, "torch", _cpu_torch(inputs))
        return _HEADER + re.sub(r"(?m)^torch==", "torch===", text)

    with ThreadPoolExecutor(_RESOLVERS) as pool:
        return dict(zip(pins.lock_names, pool.map(resolve, pins.lock_names), strict=True))


def resolve_ours(pins: Pins, previous: Mapping[str, str], locks: Locks, scratch: Path) -> str:
    """One lock for all but the peers."""
    return _compile(pins, locks, scratch, _ours(pins), "".join(previous.get(lock, "") for lock in WIDEST_LOCKS))


def require_resolvable(pins: Pins, old: Pins, previous: Mapping[str, str], locks: Locks, scratch: Path) -> None:
    """Raises UsageError, with uv's reason, unless every lock that differs from those of `old` can be made."""
    if _ours(pins) != _ours(old):
        resolve_ours(pins, previous, locks, scratch)
    for lock in (lock for lock in pins.lock_names if lock in PEER_LOCKS and not lock.endswith("-cpu")):
        if (wanted := requirements_of(lock, pins)) != requirements_of(lock, old):
            _compile(pins, locks, scratch, wanted, previous.get(lock, ""), wheels_only=False)


def _ours(pins: Pins) -> list[str]:
    return sorted({each for lock in LOCK_GROUPS if lock not in PEER_LOCKS for each in requirements_of(lock, pins)})


def _compile(
    pins: Pins,
    locks: Locks,
    scratch: Path,
    requirements: Sequence[str],
    preferred: str,
    excluded: Iterable[str] = (),
    wheels_only: bool = True,
) -> str:
    settings = f'[tool.uv]\nenvironments = ["{" and ".join(_scope(pins))}"]\n'
    for name in pins.without_dependencies:
        settings += f'[[tool.uv.dependency-metadata]]\nname = "{name}"\nrequires-dist = []\n'
    files = {
        "pyproject.toml": settings,
        "wanted.txt": "\n".join(requirements),
        # `==` would also admit torch's local builds (+cpu), which only some indexes have.
        "torch.txt": f"torch==={pins['torch']}\n",
        "excluded.txt": "\n".join(excluded),
        "lock.txt": preferred.replace("torch===", "torch=="),
    }
    try:
        with tempfile.TemporaryDirectory(dir=scratch) as folder:
            for name, text in files.items():
                Path(folder, name).write_text(text)
            run_uv(
                locks,
                *("pip", "compile", "wanted.txt", "--constraints=torch.txt", "--excludes=excluded.txt"),
                *("--output-file=lock.txt", "--universal", "--generate-hashes", "--no-header", "--no-annotate"),
                # In the shared cache it would wait for any other uv that is compiling one of these packages.
                f"--cache-dir={scratch / 'uv'}",
                f"--python={sys.executable}",
                f"--python-version={pins.project['requires-python'].removeprefix('>=')}",
                *(["--only-binary=:all:"] if wheels_only else []),
                cwd=Path(folder),
                main_index_first=True,
            )
            return _without(_scope(pins), Path(folder, "lock.txt").read_text())
    except ToolError as error:
        _, unsolvable, why = str(error).partition("No solution found")
        if not unsolvable:
            raise
        subject = f"conflict with the pinned torch {pins['torch']}" if "torch" in why else "cannot all be met"
        reason = " ".join(why.partition("\n")[2].partition("hint:")[0].replace("cause:", "").split())
        raise UsageError(f"the pins {subject}: {reason}\n{DISAGREE}") from None


def _scope(pins: Pins) -> list[str]:
    """The markers of the machines that the locks are resolved for, as uv writes them."""
    return [f"python_full_version < '{pins.settings['locks-stop-at-python']}'", "sys_platform == 'linux'"]


def _without(markers: Sequence[str], lock: str) -> str:
    """Drop markers that every line has. Left in, they would make another machine install nothing, and succeed."""
    for marker in markers:
        lock = lock.replace(f"{marker} and ", "").replace(f" and {marker}", "").replace(f" ; {marker} \\", " \\")
    return lock


def _cpu_torch(inputs: LockedInputs) -> str:
    hashes = [f"    --hash=sha256:{sha256}" for sha256 in sorted(inputs.torch_cpu_wheels.values())]
    return " \\\n".join([f"torch=={inputs.torch_version}+cpu", *hashes]) + "\n"
