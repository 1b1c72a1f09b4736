"""Where a dependency of the engine is bisected."""

import platform
import re
import sys
from pathlib import Path

from build_tools.arguments.checkout import checkout, chosen_wheel, wheel_file
from build_tools.fetch.environments import Environment, choose_lock
from build_tools.shipping.bisection.surroundings import Surroundings
from build_tools.support.errors import ToolError
from build_tools.support.files import sha256_file

_NCCL_RELEASE = re.compile(r"nvidia-nccl(-cu\d+)?==.*")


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
