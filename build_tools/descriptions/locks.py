"""Reading locks/: requirement files for what is installed, and inputs.json for what the build unpacks."""

import re
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Literal, TypedDict

from packaging.requirements import Requirement

from build_tools.descriptions.target import X86
from build_tools.support.errors import ToolError, UsageError, how_to
from build_tools.support.files import read_text, to_json

FORMAT_VERSION = 1
INPUTS = "locks/inputs.json"
REGENERATE = f"Run {how_to('pins')} to generate it."

Kind = Literal["wheels", "conda"]
KINDS: tuple[Kind, ...] = ("wheels", "conda")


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


LockedList = TypedDict("LockedList", {"from": list[str], "files": list[LockedFile]})


@dataclass(frozen=True)
class LockedTorch:
    version: str
    headers_sha256: str
    cpu_wheels: dict[str, str]  # the sha256 of each known CPU build, by file name


@dataclass(frozen=True)
class ProcessorLocks:
    """What is locked for one processor."""

    wheels: dict[str, LockedList]
    conda: dict[str, LockedList]
    nccl_library_sha256: str | None = None

    def lists(self, kind: Kind) -> dict[str, LockedList]:
        return self.wheels if kind == "wheels" else self.conda


@dataclass(frozen=True)
class InputsFile(ProcessorLocks):
    """locks/inputs.json, which is itself the section of x86-64."""

    aarch64: ProcessorLocks | None = None
    torch: LockedTorch | None = None

    def section(self, processor: str) -> ProcessorLocks:
        return (self if processor == X86 else self.aarch64) or ProcessorLocks({}, {})

    def to_json(self) -> str:
        # A wheel's subdir is the only null that the format has.
        document = asdict(self, dict_factory=lambda items: {k: v for k, v in items if v is not None or k == "subdir"})
        return to_json({"format_version": FORMAT_VERSION, **document})


@dataclass(frozen=True)
class LockedInputs:
    """The files that a build unpacks for one processor: a project's own, or else the tool's."""

    layers: tuple[InputsFile, ...]
    processor: str = X86

    def on(self, processor: str) -> "LockedInputs":
        return replace(self, processor=processor)

    def has(self, kind: Kind, name: str) -> bool:
        return self._find(kind, name) is not None

    def is_overridden(self, kind: Kind, name: str) -> bool:
        """Whether the project has a list in place of the tool's."""
        return sum(name in layer.lists(kind) for layer in self.layers) > 1

    def wheels(self, group: str) -> list[LockedFile]:
        return self._files("wheels", group)

    def conda(self, tool: str) -> list[LockedFile]:
        return self._files("conda", tool)

    def _find(self, kind: Kind, name: str) -> LockedList | None:
        for layer in self.layers:
            found = layer.section(self.processor).lists(kind).get(name)
            # Wheels that replace the tool's do so on every processor, or one build would mix the two.
            if found or (kind == "wheels" and name in layer.wheels):
                return found
        return None

    def _files(self, kind: Kind, name: str) -> list[LockedFile]:
        if found := self._find(kind, name):
            return found["files"]
        table = "tool.pinion" if self.processor == X86 else f"tool.pinion.{self.processor}"
        raise UsageError(f"pyproject.toml lacks {table}.{kind}.{name}. Pin it there, then run {how_to('pins')}.")

    @property
    def nccl(self) -> LockedFile:
        return self.wheels("nccl")[0]

    @property
    def nccl_library_sha256(self) -> str | None:
        return self.layers[0].section(self.processor).nccl_library_sha256

    @property
    def torch(self) -> LockedTorch:
        if not (torch := self.layers[0].torch):
            raise UsageError(f"{INPUTS} names no torch. {REGENERATE}")
        return torch


@dataclass(frozen=True)
class Locks:
    """The locks/ folder under `root`, which is a project's or the tool's."""

    root: Path

    @classmethod
    def own(cls) -> "Locks":
        """Those of the tool that is running, which lie in its package."""
        return cls(Path(__file__).resolve().parents[1])

    @property
    def tool(self) -> "Locks":
        """Those of the tool that serves this project: the copy that the project holds, if it holds one."""
        held = Locks(self.root / Locks.own().root.name)
        return self if self.is_tools else held if held.is_tools else Locks.own()

    @property
    def is_tools(self) -> bool:
        return (self.root / "descriptions/locks.py").is_file() and (self.root / "locks").is_dir()

    @property
    def names(self) -> list[str]:
        """Of the requirement files."""
        return sorted(path.stem for path in self.root.glob("locks/*.txt"))

    def path(self, name: str) -> Path:
        return self.root / "locks" / f"{name}.txt"

    def text(self, name: str) -> str:
        if not self.path(name).is_file():
            raise ToolError(f"{self.path(name)} is missing. {REGENERATE}")
        return read_text(self.path(name))

    def inputs_file(self) -> InputsFile:
        from build_tools.support.typed import read_json  # noxfile.py imports this module, and has no msgspec.

        return read_json(self.root / INPUTS, InputsFile, REGENERATE, FORMAT_VERSION)

    def inputs(self) -> LockedInputs:
        return LockedInputs(tuple(each.inputs_file() for each in dict.fromkeys([self, self.tool])))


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
