"""Fetching the sources and settling every cell's inputs, with no large download."""

import re
import shutil
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name

from build_tools.fetch.store import Store
from build_tools.making.extension import packages
from build_tools.making.extension.build import choose_compilers, plan
from build_tools.making.extension.patches import apply_patches
from build_tools.making.extension.shim.files import SOURCE
from build_tools.making.extension.source import fetch_again, fetch_source
from build_tools.making.matrix.cells import Cell, refuse
from build_tools.making.matrix.lock import RELOCK, Asked, Lock, LockedCell, torch_key
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import fingerprint

# In PKG-INFO, pyproject.toml, setup.cfg and setup.py.
_NAME = re.compile(r"""(?m)^Name: (\S+)|^name *= *["']?([\w.-]+)|setup\(\s*name *= *["']([\w.-]+)""")


class MatrixPlan:
    """The lock, and a copy of each source in `folder`. With `locked`, the lock is never changed."""

    def __init__(self, file: Path, cells: Sequence[Cell], locked: bool, store: Store, folder: Path) -> None:
        self._file, self._store, self._folder, self.locked = file, store, folder, locked
        self._path, self._cells = file.with_suffix(".lock"), cells
        if locked and not self._path.exists():
            raise UsageError(f"{self._path} is missing. {RELOCK}")
        self.lock = Lock.read(self._path)
        if not locked:
            self.lock.keep_only(cells)
        elif misfits := "".join(f"\n  {each}" for each in self.lock.misfits(cells)):
            raise UsageError(f"{self._path} does not fit:{misfits}\n{RELOCK} Or use the release that it names.")
        self.failures: dict[Cell, ToolError] = {}

    def settle(self, mine: Sequence[Cell]) -> None:
        """A fault of the file stops all. One of a project, or of the network, fails only its cells."""
        faults: list[str] = []
        for cell in mine if self.locked else self._cells:
            try:
                self._choose_torch(cell)
                # What is locked and lies elsewhere is fetched when it is needed, which may be never.
                if cell.path or cell.name not in self.lock.cells or cell.source not in self.lock.sources:
                    self.source(cell)
            except UsageError as error:
                faults.append(str(error) if torch_key(cell) not in self.lock.torches else f"{cell.source}: {error}")
            except ToolError as error:
                self.failures[cell] = error
        refuse(self._file, faults)
        for cell in self._cells:
            if cell.name not in self.lock.cells and cell not in self.failures:
                try:
                    self._enter(cell)
                except ToolError as error:
                    self.failures[cell] = error
        self.save()

    def save(self) -> None:
        if not self.locked:
            self.lock.write(self._path)

    def source(self, cell: Cell) -> Path:
        """Patched, and with room for a workspace beside it."""
        patched = self._folder / fingerprint(cell.source, Asked.of(cell).patches) / SOURCE
        if not patched.exists():
            try:
                patched.parent.mkdir()
                self._fetch(cell, patched)
                apply_patches(cell.choices.patches, patched)
            except ToolError:
                shutil.rmtree(patched.parent)
                raise
        return patched

    def project_name(self, cell: Cell) -> str:
        """As far as can be told without building it."""
        if not cell.path and not cell.source.startswith("git+"):
            try:
                return canonicalize_name(Requirement(cell.source).name)
            except InvalidRequirement:
                return ""
        project = self.source(cell) / self.lock.sources[cell.source].subdirectory
        files = (project / name for name in ("PKG-INFO", "pyproject.toml", "setup.cfg", "setup.py"))
        found = (_NAME.search(file.read_text(errors="replace")) for file in files if file.is_file())
        return canonicalize_name(next(("".join(match.groups("")) for match in found if match), ""))

    def _choose_torch(self, cell: Cell) -> None:
        lock, python = self.lock, cell.choices.python
        if (key := torch_key(cell)) not in lock.torches:
            # Every Python has the same newest, however much later it was added.
            same = (files for name, files in lock.torches.items() if name.startswith(f"{packages.NEWEST},"))
            newest = next((file.version for files in same for file in files if file.name == "torch"), cell.torch)
            version = newest.partition("+")[0] if cell.torch == packages.NEWEST else cell.torch
            lock.torches[key] = packages.choose_torch(version, python, bool(cell.choices.architectures), self._store)
        if python not in lock.pythons:
            lock.pythons[python] = packages.choose_python(python, self._store)
        choose_compilers(lock.torches[key], cell.choices)

    def _fetch(self, cell: Cell, folder: Path) -> None:
        known = self.lock.sources.get(cell.source)
        if known and not cell.path:
            login = re.search(r"://(?!git@)[^/]*@", cell.package.source)  # which the lock has not
            origin = replace(known, git=known.git.replace("://", login[0], 1)) if login else known
            fetch_again(origin, None, self._store, folder)
            return
        origin = fetch_source(str(cell.path or cell.package.source), self._store, folder)
        if origin != known:
            if self.locked:
                raise UsageError(f"it has changed since it was locked. {RELOCK}")
            self.lock.sources[cell.source] = origin
            for other in (other for other in self._cells if other.source == cell.source):
                self.lock.cells.pop(other.name, None)

    def _enter(self, cell: Cell) -> None:
        source, torch = self.source(cell), self.lock.torches[torch_key(cell)]
        origin = self.lock.sources[cell.source]
        recipe, specs = plan(origin, torch, cell.choices, cell.package.requires, self._store, source)
        others = sorted(each for each in specs if Requirement(each).name.lower() != "torch")  # which may be an address
        self.lock.cells[cell.name] = LockedCell(Asked.of(cell), others, recipe.requirements, recipe.changes)
