"""Where a dependency of the engine is bisected."""

import platform
import re
from dataclasses import dataclass
from pathlib import Path

from packaging.version import Version

from build_tools.descriptions.project import Project
from build_tools.fetch.environments import Environment, create_environment
from build_tools.shipping.bisection.surroundings import install_wheel
from build_tools.support.errors import ToolError
from build_tools.support.files import sha256_file

_NCCL_PACKAGE = re.compile(r"nvidia-nccl(-cu\d+)?")


@dataclass(frozen=True)
class Locked:
    """The project's test lock and its wheel."""

    project: Project
    wheel: Path
    lock: Path

    def conditions(self) -> dict[str, object]:
        return {"wheel": sha256_file(self.wheel), "lock": sha256_file(self.lock), "Python": platform.python_version()}

    def create(self, folder: Path) -> Environment:
        environment = create_environment(self.project.locks, folder)
        environment.install("--require-hashes", "--no-deps", "-r", self.lock)
        install_wheel(environment, self.wheel, "--no-deps")
        return environment

    def install_release(self, environment: Environment, name: str, version: Version) -> dict[str, str]:
        requirement = f"{name}=={version}"
        if not _NCCL_PACKAGE.fullmatch(name):
            environment.install(requirement)
            return {}
        # Every NCCL package unpacks to nvidia/nccl/, where it would overwrite the copy that torch is linked to.
        target = environment.path / "nccl"
        environment.install("--no-deps", "--target", target, requirement)
        libraries = sorted(target.rglob("libnccl.so*"))
        if not libraries:
            raise ToolError(f"{requirement} holds no libnccl.so")
        return {"ENGINE_NCCL_SO_PATH": str(libraries[-1])}
