"""What the engine's commits are built with, and where they and its dependencies are tried."""

import platform
import re
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from build_tools.arguments.checkout import checkout, chosen_wheel, wheel_file
from build_tools.descriptions.locks import Locks
from build_tools.fetch.environments import Environment, choose_lock, locked_environment, overlay
from build_tools.shipping.bisection.experiment import NotInstalledError
from build_tools.shipping.bisection.surroundings import Surroundings
from build_tools.shipping.history import Clone
from build_tools.support.errors import ToolError
from build_tools.support.files import sha256_file
from build_tools.support.process import run

_NCCL_RELEASE = re.compile(r"nvidia-nccl(-cu\d+)?==.*")


class OwnClone(Clone):
    """Each of its commits holds the tools that build it."""

    def run_verb(self, verb: str, variables: Mapping[str, str]) -> str:
        tools = locked_environment(Locks(self.project), "tools")
        return run([tools.python, "-m", "build_tools", verb], cwd=self.project, env={**tools.variables(), **variables})


@dataclass(frozen=True)
class CommitsLock(Surroundings):
    """The test lock of whichever commit a clone is at."""

    wheel_options = ("--no-deps",)

    locks: Locks

    @classmethod
    def at(cls, clone: Clone) -> "CommitsLock":
        return cls(sys.executable, platform.python_version(), [], [], None, Locks(clone.project))

    def conditions(self) -> dict[str, object]:
        return {"Python": self.version, "environment": "locked"}

    def create(self, folder: Path) -> Environment:
        try:
            return overlay(locked_environment(self.locks, "test"), folder)
        except ToolError as error:
            raise NotInstalledError(error) from None


class Locked(Surroundings):
    """The project's test lock and its wheel, which are installed as they stand."""

    requirement_options = ("--require-hashes", "--no-deps")
    wheel_options = ("--no-deps",)

    @classmethod
    def around(cls, given: Path | None) -> "Locked":
        wheel, locks = chosen_wheel(given and wheel_file(str(given))), checkout().locks
        lock = locks.path(choose_lock(locks, "test", f"cp3{sys.version_info.minor}"))
        return cls(sys.executable, platform.python_version(), [], [lock], wheel)

    def conditions(self) -> dict[str, object]:
        return super().conditions() | {"lock": sha256_file(self.requirements[0])}

    def install_release(self, environment: Environment, requirement: str) -> dict[str, str]:
        if not _NCCL_RELEASE.fullmatch(requirement):
            return super().install_release(environment, requirement)
        # Every NCCL package unpacks to nvidia/nccl/, where it would overwrite the copy that torch is linked to.
        target = environment.path / "nccl"
        environment.install("--no-deps", "--target", target, requirement)
        libraries = sorted(target.rglob("libnccl.so*"))
        if not libraries:
            raise ToolError(f"{requirement} holds no libnccl.so")
        return {"ENGINE_NCCL_SO_PATH": str(libraries[-1])}
