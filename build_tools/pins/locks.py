"""Reading locks/: requirement files for what is installed, and inputs.json for what the build unpacks."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from build_tools.errors import ToolError, UsageError
from build_tools.files import ROOT, read_text, read_versioned_json

FORMAT_VERSION = 1
INPUTS = "locks/inputs.json"
REGENERATE = "Run `nox -s pins` to regenerate it."

_RUNTIME = ("project", "runtime")
_TOOLS = ("build", "bootstrap", "bot", "tools")
_TEST = (*_RUNTIME, *_TOOLS, "test", "lint")

# Third-party programs that the project is compared with or called by. Each is resolved by itself, so that none can
# hold back a version of ours, and may be built from source.
PEER_LOCKS = {
    "bench-cpu": (*_RUNTIME, "bench"),
    "bench-cuda": (*_RUNTIME, "bench"),
    "harness-cpu": (*_RUNTIME, "harness"),
    "harness-cuda": (*_RUNTIME, "harness"),
    "kserve": ("kserve",),
}
# Each requirement file, and the groups of pyproject.toml that it holds.
LOCK_GROUPS = {
    "bootstrap": ("bootstrap",),
    "bot": ("bot",),
    "build": ("build",),
    "tools": _TOOLS,
    "runtime-cpu": _RUNTIME,
    "runtime-cuda": _RUNTIME,
    "test-cpu": _TEST,
    "test-cuda": _TEST,
    "extras-cuda": (*_RUNTIME, "extras"),
    **PEER_LOCKS,
}


@dataclass(frozen=True)
class LockedRequirement:
    requirement: Requirement
    hashes: frozenset[str]


@dataclass(frozen=True)
class LockedFile:
    """One exact wheel or conda package."""

    name: str
    version: str
    filename: str
    sha256: str
    subdir: str | None = None  # of the conda channel; None for a wheel


@dataclass(frozen=True)
class LockedInputs:
    """The contents of locks/inputs.json."""

    document: dict[str, Any]

    def wheels(self, group: str) -> list[LockedFile]:
        return self._files("wheels", group)

    def conda(self, tool: str) -> list[LockedFile]:
        return self._files("conda", tool)

    def _files(self, kind: str, name: str) -> list[LockedFile]:
        if name not in self.document[kind]:
            raise UsageError(f"pyproject.toml lacks tool.pinion.{kind}.{name}. Restore it, then run `nox -s pins`.")
        return [LockedFile(**file) for file in self.document[kind][name]["files"]]

    @property
    def nccl(self) -> LockedFile:
        return self.wheels("nccl")[0]

    @property
    def nccl_library_sha256(self) -> str:
        return str(self.document["nccl_library_sha256"])

    @property
    def torch_version(self) -> str:
        return str(self.document["torch"]["version"])

    @property
    def torch_headers_sha256(self) -> str:
        return str(self.document["torch"]["headers_sha256"])

    @property
    def torch_cpu_wheels(self) -> dict[str, str]:
        """The sha256 of each known CPU build, by file name."""
        return dict(self.document["torch"]["cpu_wheels"])


def lock_path(name: str, root: Path = ROOT) -> Path:
    return root / "locks" / f"{name}.txt"


def read_lock(name: str, root: Path = ROOT) -> str:
    path = lock_path(name, root)
    if not path.is_file():
        raise ToolError(f"{path} is missing. {REGENERATE}")
    return read_text(path)


def parse_lock(text: str) -> list[LockedRequirement]:
    lines = (line.partition("#")[0].strip() for line in text.replace("\\\n", " ").splitlines())
    return [
        LockedRequirement(Requirement(line.partition("--hash")[0]), frozenset(re.findall(r"sha256:(\w+)", line)))
        for line in lines
        if line
    ]


def read_inputs(root: Path = ROOT) -> LockedInputs:
    return LockedInputs(read_versioned_json(root / INPUTS, FORMAT_VERSION, REGENERATE))
