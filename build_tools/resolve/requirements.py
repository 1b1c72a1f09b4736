"""Resolving the requirement locks with uv."""

import re
import sys
import tempfile
from collections.abc import Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from build_tools.descriptions.derived import requirements_of
from build_tools.descriptions.locks import LockedTorch, Locks, parse_lock, replace_entry
from build_tools.descriptions.pins import Pins
from build_tools.fetch.environments import run_uv
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError

DISAGREE = "Choose versions that agree. Nothing was changed."

_HEADER = "# Generated from pyproject.toml by `nox -s pins`. Do not edit.\n"
_COMPILE = ["pip", "compile", "wanted.txt", "--constraints=torch.txt", "--excludes=excluded.txt"]
_COMPILE += ["--output-file=lock.txt", "--universal", "--generate-hashes", "--no-header", "--no-annotate"]
_RESOLVERS = 6  # They mostly wait for the index.
# What torch's CUDA build needs and its CPU build does not.
_CUDA_ONLY = re.compile(r"nvidia-.*|cuda-.*|triton")


@dataclass(frozen=True)
class Resolver:
    """What the `previous` texts of the locks hold is kept wherever the pins allow it."""

    pins: Pins
    torch: str | None
    previous: Mapping[str, str]
    scratch: Path

    def locks(self, torch: LockedTorch | None) -> dict[str, str]:
        """The text of each lock, by name."""
        if not (pins := self.pins).lock_groups:
            return {}
        # All but the separate locks are first resolved as one, and each starts from that, so they agree.
        log.info("Resolving the Python packages of %s", pins.pyproject.project.name)
        everything = self.together()
        names = {locked.requirement.name for locked in parse_lock(everything)}
        cuda_only = {name for name in names if _CUDA_ONLY.fullmatch(name)} - pins.versions.keys()

        def resolve(lock: str) -> str:
            cpu, separate = lock.endswith("-cpu"), lock in pins.settings.separate_locks
            preferred = self.previous.get(lock, everything) if separate else everything
            text = self._compile(requirements_of([lock], pins), preferred, cuda_only if cpu else (), sdists=separate)
            log.debug("Resolved locks/%s.txt", lock)
            if cpu and torch:
                return _HEADER + replace_entry(text, "torch", _cpu_torch(torch))
            return _HEADER + re.sub(r"(?m)^torch==", "torch===", text)

        with ThreadPoolExecutor(_RESOLVERS) as pool:
            return dict(zip(pins.lock_groups, pool.map(resolve, pins.lock_groups), strict=True))

    @property
    def widest(self) -> str:
        """The previous texts of the fewest locks that hold every package of [tool.pinion.locks]."""
        locks = [lock for lock in self.pins.settings.locks if not lock.endswith("-cpu")] or self.pins.settings.locks
        wanted = {lock: set(requirements_of([lock], self.pins)) for lock in locks}
        widest = (lock for lock in wanted if not any(wanted[lock] < other for other in wanted.values()))
        return "".join(self.previous.get(lock, "") for lock in widest)

    def together(self) -> str:
        """One lock for all of [tool.pinion.locks]."""
        return self._compile(requirements_of(self.pins.settings.locks, self.pins), self.widest)

    def require_resolvable(self, old: Pins) -> None:
        """Raises UsageError, with uv's reason, unless every lock that differs from those of `old` can be made."""
        if requirements_of(old.settings.locks, self.pins) != requirements_of(old.settings.locks, old):
            self.together()
        for lock in (lock for lock in old.settings.separate_locks if not lock.endswith("-cpu")):
            if (wanted := requirements_of([lock], self.pins)) != requirements_of([lock], old):
                self._compile(wanted, self.previous.get(lock, ""), sdists=True)

    def _compile(self, wanted: list[str], preferred: str, excluded: Iterable[str] = (), *, sdists: bool = False) -> str:
        # The machines that the locks are resolved for, as uv writes them.
        markers = [f"python_full_version < '{self.pins.settings.locks_stop_at_python}'", "sys_platform == 'linux'"]
        settings = f'[tool.uv]\nenvironments = ["{" and ".join(markers)}"]\n'
        for name in self.pins.settings.locks_without_dependencies:
            settings += f'[[tool.uv.dependency-metadata]]\nname = "{name}"\nrequires-dist = []\n'
        files = {
            "pyproject.toml": settings,
            "wanted.txt": "\n".join(wanted),
            # `==` would also admit torch's local builds (+cpu), which only some indexes have.
            "torch.txt": f"torch==={self.torch}\n" if self.torch else "",
            "excluded.txt": "\n".join(excluded),
            "lock.txt": preferred.replace("torch===", "torch=="),
        }
        folder = Path(tempfile.mkdtemp(dir=self.scratch))
        for name, text in files.items():
            (folder / name).write_text(text)
        options = [f"--python={sys.executable}", f"--python-version={self.pins.pythons[0]}"]
        options += [] if sdists else ["--only-binary=:all:"]
        # In the shared cache it would wait for any other uv that is compiling one of these packages.
        options.append(f"--cache-dir={self.scratch / 'uv'}")
        try:
            run_uv(Locks.own(), *_COMPILE, *options, cwd=folder, main_index_first=True)
        except ToolError as error:
            if not (why := str(error).partition("No solution found")[2]):
                raise
            subject = f"conflict with the pinned torch {self.torch}" if "torch" in why else "cannot all be met"
            reason = " ".join(why.partition("\n")[2].partition("hint:")[0].replace("cause:", "").split())
            raise UsageError(f"the pins {subject}: {reason}\n{DISAGREE}") from None
        lock = (folder / "lock.txt").read_text()
        for marker in markers:  # Left on every line, they would make another machine install nothing, and succeed.
            lock = lock.replace(f"{marker} and ", "").replace(f" and {marker}", "").replace(f" ; {marker} \\", " \\")
        return lock


def _cpu_torch(torch: LockedTorch) -> str:
    hashes = [f"    --hash=sha256:{sha256}" for sha256 in sorted(torch.cpu_wheels.values())]
    return " \\\n".join([f"torch=={torch.version}+cpu", *hashes]) + "\n"
