"""wheels.lock: every input of every cell by its hash. An entry is made once, and no other entry bears on it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path

from build_tools.descriptions.extension import Extension, Origin
from build_tools.descriptions.locks import LockedFile
from build_tools.making.extension.build import choose_compilers
from build_tools.making.matrix.cells import Cell
from build_tools.making.wheel.release import tool_release
from build_tools.support import machine
from build_tools.support.errors import UsageError
from build_tools.support.files import read_text, sha256, to_json, write_text
from build_tools.support.typed import read_json

FORMAT_VERSION = 1
RELOCK = "Run build_matrix without --locked, and commit the lock."


@dataclass(frozen=True)
class Asked:
    """What wheels.toml says of a cell, as far as that reaches the wheel."""

    architectures: list[str]
    ptx: list[str]
    env: dict[str, str]
    config_settings: dict[str, list[str]]
    requires: list[str]
    ignore_torch_limit: bool
    patches: list[tuple[str, str]]  # each name and sha256
    as_written: bool = False

    @classmethod
    def of(cls, cell: Cell) -> "Asked":
        choices = cell.choices
        return cls(
            *(choices.architectures, choices.ptx, choices.variables, choices.config_settings),
            requires=cell.package.requires,
            ignore_torch_limit=choices.ignore_torch_limit,
            as_written=cell.package.as_written,
            patches=[(patch.name, sha256([patch.content.encode("latin-1")])) for patch in choices.patches],
        )


@dataclass(frozen=True)
class LockedCell:
    asked: Asked
    specs: list[str]  # the build requirements, as written
    requirements: list[LockedFile]
    changes: list[str]


@dataclass
class Lock:
    tool: str  # whose release pins the compilers
    processor: str
    sources: dict[str, Origin] = field(default_factory=dict)
    pythons: dict[str, list[LockedFile]] = field(default_factory=dict)
    torches: dict[str, list[LockedFile]] = field(default_factory=dict)
    cells: dict[str, LockedCell] = field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    @classmethod
    def read(cls, path: Path) -> "Lock":
        if not path.exists():
            return cls(tool_release(), machine.processor())
        lock = read_json(path, cls, "Restore it, or remove it to choose every version anew.", FORMAT_VERSION)
        if lock.processor != machine.processor():
            raise UsageError(
                f"{path} is for {lock.processor}, and this is {machine.processor()}. "
                "Copy the .toml file to another name, which then has a lock of its own."
            )
        return lock

    def write(self, path: Path) -> None:
        text = to_json(asdict(self))
        if not path.exists() or read_text(path) != text:
            write_text(path, text)

    def misfits(self, cells: Sequence[Cell]) -> list[str]:
        """How it differs from the tool and the file. A source on this machine is compared once it has been read."""
        found = [f"it is of pinion-build {self.tool}, and this is {tool_release()}"] * (self.tool != tool_release())
        for cell in cells:
            parts = (cell.source in self.sources, cell.choices.python in self.pythons, torch_key(cell) in self.torches)
            if not (all(parts) and cell.name in self.cells):
                found.append(f"it lacks {cell.name}")
                continue
            was, now = asdict(self.cells[cell.name].asked), asdict(Asked.of(cell))
            found += (f"{cell.source} has other {key.replace('_', '-')}" for key in now if was[key] != now[key])
        names = {cell.name for cell in cells}
        return [*dict.fromkeys(found), *(f"the file no longer has {name}" for name in self.cells if name not in names)]

    def keep_only(self, cells: Sequence[Cell]) -> None:
        """What still fits these, for this release of the tool."""
        asked = {cell.name: Asked.of(cell) for cell in cells}
        sources, pythons = {cell.source for cell in cells}, {cell.choices.python for cell in cells}
        torches = set(map(torch_key, cells))
        self.tool = tool_release()
        self.cells = {name: entry for name, entry in self.cells.items() if entry.asked == asked.get(name)}
        self.sources = {name: origin for name, origin in self.sources.items() if name in sources}
        self.pythons = {name: files for name, files in self.pythons.items() if name in pythons}
        self.torches = {name: files for name, files in self.torches.items() if name in torches}

    def recipe(self, cell: Cell) -> Extension:
        entry, torch = self.cells[cell.name], self.torches[torch_key(cell)]
        cuda, compilers = choose_compilers(torch, cell.choices)
        try:
            return Extension(
                *(self.sources[cell.source], cell.choices, self.processor, cuda, compilers),
                python=self.pythons[cell.choices.python],
                torch=torch,
                requirements=entry.requirements,
                changes=entry.changes,
            )
        except ValueError as error:
            raise UsageError(f"the lock's entry for {cell.name} is damaged: {error}. Restore the lock.") from None


def torch_key(cell: Cell) -> str:
    return f"{cell.torch}, Python {cell.choices.python}, {'CUDA' if cell.choices.architectures else 'CPU'}"
