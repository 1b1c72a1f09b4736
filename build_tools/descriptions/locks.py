"""Reading locks/: requirement files for what is installed, and inputs.json for what the build unpacks."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from build_tools.descriptions.target import X86
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import read_text, read_versioned_json

FORMAT_VERSION = 1
INPUTS = "locks/inputs.json"
REGENERATE = "Run `nox -s pins` to regenerate it."
# Where the distribution pinion-build carries pyproject.toml and locks/. A checkout has no such folder.
CARRIED = Path(__file__).resolve().parents[1] / "_pins"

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
    "makers-cpu": ("runtime", "makers"),
    "makers-cuda": ("runtime", "makers"),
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
    """The contents of locks/inputs.json, for one processor."""

    document: dict[str, Any]
    processor: str = X86

    def on(self, processor: str) -> "LockedInputs":
        return LockedInputs(self.document, processor)

    def has(self, kind: str, name: str) -> bool:
        return name in self._section.get(kind, {})

    @property
    def _section(self) -> dict[str, Any]:
        return self.document if self.processor == X86 else dict(self.document.get(self.processor, {}))

    def wheels(self, group: str) -> list[LockedFile]:
        return self._files("wheels", group)

    def conda(self, tool: str) -> list[LockedFile]:
        return self._files("conda", tool)

    def _files(self, kind: str, name: str) -> list[LockedFile]:
        if not self.has(kind, name):
            table = "tool.pinion" if self.processor == X86 else f"tool.pinion.{self.processor}"
            raise UsageError(f"pyproject.toml lacks {table}.{kind}.{name}. Pin it there, then run `nox -s pins`.")
        return [LockedFile(**file) for file in self._section[kind][name]["files"]]

    @property
    def nccl(self) -> LockedFile:
        return self.wheels("nccl")[0]

    @property
    def nccl_library_sha256(self) -> str:
        return str(self._section["nccl_library_sha256"])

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


@dataclass(frozen=True)
class Locks:
    """The locks/ folder under `root`."""

    root: Path

    @classmethod
    def own(cls) -> "Locks":
        """The pins of these build tools: their checkout's, or the copy that was installed with them."""
        return cls(CARRIED if CARRIED.is_dir() else CARRIED.parents[1])

    def path(self, name: str) -> Path:
        return self.root / "locks" / f"{name}.txt"

    def text(self, name: str) -> str:
        if not self.path(name).is_file():
            raise ToolError(f"{self.path(name)} is missing. {REGENERATE}")
        return read_text(self.path(name))

    def inputs(self) -> LockedInputs:
        return LockedInputs(read_versioned_json(self.root / INPUTS, FORMAT_VERSION, REGENERATE))


def parse_lock(text: str) -> list[LockedRequirement]:
    lines = (line.partition("#")[0].strip() for line in text.replace("\\\n", " ").splitlines())
    return [
        LockedRequirement(Requirement(line.partition("--hash")[0]), frozenset(re.findall(r"sha256:(\w+)", line)))
        for line in lines
        if line
    ]


def replace_entry(text: str, name: str, entry: str = "") -> str:
    """The lock with `entry` in place of a package's line and its hashes."""
    return re.sub(rf"(?m)^{re.escape(name)}==.*\n(?: .*\n)*", lambda _: entry, text)
