"""Reading wheels.toml into cells: one package for one torch and one Python. Nothing here uses the network."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated

from msgspec import Meta, field
from packaging.requirements import InvalidRequirement, Requirement
from packaging.version import InvalidVersion, Version

from build_tools.descriptions.extension import PYTHON_VERSION, Choices, machine_code_and_ptx
from build_tools.descriptions.locks import Locks
from build_tools.descriptions.pins import read_pins
from build_tools.making.extension.packages import NEWEST
from build_tools.making.extension.patches import read_patch
from build_tools.making.extension.variables import check_variables
from build_tools.support.errors import UsageError
from build_tools.support.files import expanded
from build_tools.support.typed import Table, read_toml

MAX_CELLS = 10_000

_Text = Annotated[str, Meta(pattern=r"^[^\x00]*\Z", description="a text in quotes")]
_Name = Annotated[str, Meta(pattern=r"^[^=\x00]+\Z", description="a variable's name")]


class _Axes(Table, frozen=True):
    torch: list[_Text] | _Text | None = None
    python: list[_Text] | _Text | None = None
    cuda_archs: list[_Text] | _Text | None = None


class Package(_Axes, frozen=True, kw_only=True):
    source: _Text
    env: dict[_Name, _Text] = field(default_factory=dict)
    config_settings: dict[str, list[_Text] | _Text] = field(default_factory=dict)
    requires: list[_Text] = field(default_factory=list)
    ignore_torch_limit: bool = False
    as_written: bool = False
    patches: list[_Text] = field(default_factory=list)
    test: _Text = ""
    test_requires: list[_Text] = field(default_factory=list)


class _File(_Axes, frozen=True, kw_only=True):
    package: Annotated[list[Package], Meta(min_length=1, description="one [[package]] or more")]


@dataclass(frozen=True, eq=False)
class Cell:
    package: Package
    folder: Path  # that of wheels.toml
    torch: str
    choices: Choices

    @property
    def source(self) -> str:
        """As the file has it, but for a password."""
        return re.sub(r"(?<=://)(?!git@)[^/]*@", "", self.package.source)

    @property
    def path(self) -> Path | None:
        """Of a source that is on this machine."""
        source = self.package.source
        is_path = "/" in source or source.startswith((".", "~")) or source.endswith((".tar.gz", ".tgz", ".zip"))
        return _from(self.folder, source) if is_path and "://" not in source else None

    @property
    def name(self) -> str:
        return f"{self.source}, torch {self.torch}, Python {self.choices.python}"


def read_cells(path: Path) -> list[Cell]:
    """In the file's order. Raises UsageError with the faults of all its packages."""
    file = read_toml(path, _File, "docs/guides/build-a-matrix.md shows a whole one.")
    cells: list[Cell] = []
    faults = []
    for number, package in enumerate(file.package, 1):
        try:
            cells += _cells(package, file, path.parent, room=MAX_CELLS - len(cells))
        except UsageError as error:
            faults.append(f"package {number}: {error}")
    counts = Counter(cell.name for cell in cells)
    faults += [f"{name} is there twice. Leave one out, or narrow them." for name in counts if counts[name] > 1]
    refuse(path, faults)
    return cells


def refuse(path: Path, faults: Sequence[str]) -> None:
    if faults:
        listed = "".join(f"\n  {fault}" for fault in dict.fromkeys(faults))
        raise UsageError(f"nothing was built from {path}:{listed}")


def _cells(package: Package, file: _File, folder: Path, room: int) -> Iterator[Cell]:
    torches = _narrowed("torch", [*map(_torch, _listed(file.torch))], [*map(_torch, _listed(package.torch))])
    pythons = _narrowed("python", [*map(_python, _listed(file.python))], [*map(_python, _listed(package.python))])
    if [] in (package.torch, package.python):
        raise UsageError("an empty list would build nothing. Leave the key out, or the package.")
    if len(torches) * len(pythons) > room:
        raise UsageError(f"that makes over {MAX_CELLS} cells. Split the file.")
    patches = [read_patch(_from(folder, name)) for name in package.patches]
    settings = {name: _listed(values) for name, values in package.config_settings.items()}
    for text in (*package.requires, *package.test_requires):
        try:
            Requirement(text)
        except InvalidRequirement:
            raise UsageError(f"{text!r} is not a requirement, such as numpy or numpy>=2.") from None
    # Never TORCH_CUDA_ARCH_LIST, since the file must mean the same on every machine.
    named = (each for each in (package.cuda_archs, file.cuda_archs) if each is not None)
    listed = " ".join(_listed(next(named, read_pins(Locks.own().root).cuda_architectures)))
    architectures = machine_code_and_ptx(listed, "cuda-archs")
    for torch in torches:
        machine_code, ptx = ([], []) if torch.endswith("+cpu") else architectures
        check_variables(package.env, bool(machine_code))
        for python in pythons:
            choices = Choices(
                python,
                machine_code,
                ptx,
                package.env,
                settings,
                patches,
                package.ignore_torch_limit,
                package.as_written,
            )
            cell = Cell(package, folder, torch, choices)
            if cell.path and not cell.path.exists():
                raise UsageError(f"there is no {cell.path}. Paths start from the folder of this file.")
            if not cell.path and (folder / package.source).is_dir():
                raise UsageError(f"{cell.source!r} is both a folder and a name. Write it as ./NAME or NAME==VERSION.")
            yield cell


def _narrowed(key: str, everyones: list[str], own: list[str]) -> list[str]:
    if not (everyones or own):
        raise UsageError(f'it has no {key}. Put a list such as {key} = ["..."] above the first [[package]].')
    if beyond := [each for each in own if everyones and each not in everyones]:
        raise UsageError(f"{key} {beyond[0]} is not among the file's, which a package can only narrow. Add it there.")
    return list(dict.fromkeys(own or everyones))


def _listed(value: list[str] | str | None) -> list[str]:
    return [value] if isinstance(value, str) else value or []


def _from(folder: Path, name: str) -> Path:
    return expanded(name) if name.startswith("~") else folder / name


def _torch(text: str) -> str:
    try:
        return text if text == NEWEST else str(Version(text))
    except InvalidVersion:
        raise UsageError(
            f"torch {text!r} is not a version. Write one such as 2.14.1, 2.14.1+cu130 or newest."
        ) from None


def _python(text: str) -> str:
    if not re.fullmatch(PYTHON_VERSION, text):
        raise UsageError(f'python {text!r} is not a Python from 3.10 on. Write it as "3.12".')
    return text


def shard(cells: Sequence[Cell], index: int, count: int) -> list[Cell]:
    """Those of one machine, counting from 1. It goes by the file alone, so all machines agree.

    A package stays whole, since one wheel may serve all its cells, unless that would leave a machine idle. Its Pythons
    for one torch are never parted.
    """
    is_whole = count <= len({cell.source for cell in cells})
    groups: dict[tuple[str, str], list[Cell]] = {}
    for cell in cells:
        groups.setdefault((cell.source, "" if is_whole else cell.torch), []).append(cell)
    shards: list[list[Cell]] = [[] for _ in range(min(count, len(groups)))]
    for key in sorted(groups, key=lambda key: (-len(groups[key]), key)):
        min(shards, key=len).extend(groups[key])
    chosen = set(shards[index - 1]) if index <= len(shards) else set()
    return [cell for cell in cells if cell in chosen]
