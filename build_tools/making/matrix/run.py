"""Building and trying the cells, one torch at a time. A failure stops no other cell, and nothing is done twice."""

import re
import shutil
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from pathlib import Path

from packaging.specifiers import SpecifierSet
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from build_tools.audit import declared
from build_tools.audit.archive import open_wheel
from build_tools.descriptions.extension import Extension
from build_tools.fetch.store import Store
from build_tools.fetch.wheelhouse import supported_tags
from build_tools.making.extension import attempts, packages
from build_tools.making.extension.build import cached_build
from build_tools.making.extension.outcomes import CurableError
from build_tools.making.matrix import space
from build_tools.making.matrix.cells import Cell
from build_tools.making.matrix.planning import MatrixPlan
from build_tools.making.matrix.trial import UncheckedError, requirements_of, try_wheel
from build_tools.making.wheel.build import deliver
from build_tools.support import machine
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import (
    copy,
    explained_os_errors,
    fingerprint,
    move,
    sha256_file,
    to_json,
    walk,
    write_text,
)
from build_tools.support.typed import read_json


@dataclass
class Outcome:
    cell: Cell
    wheel: Path | None = None
    how: str = ""  # "built", "shared" with an earlier cell, or "kept" from an earlier run
    error: str = ""
    unchecked: list[str] = field(default_factory=list)
    log: Path | None = None
    seconds: float = 0.0


@dataclass(frozen=True)
class _Receipt:
    """That a recipe gave a wheel which is in the output folder."""

    wheel: str
    sha256: str
    trial: str  # the fingerprint of the one that it passed
    unchecked: list[str]


class Run:
    def __init__(self, plan: MatrixPlan, cells: Sequence[Cell], mine: Sequence[Cell], out: Path, store: Store) -> None:
        self._plan, self._all, self._out, self._store = plan, cells, out, store
        self.outcomes = {cell: Outcome(cell) for cell in mine}
        self._recipes = {cell: plan.lock.recipe(cell) for cell in mine if cell not in plan.failures}
        # The oldest first, since a wheel for a stable ABI serves those after it.
        self.order = sorted(self._recipes, key=self._age)
        self._receipts = {cell: receipt for cell in self.order if (receipt := self._receipt(cell))}
        for cell, receipt in self._receipts.items():
            self.outcomes[cell] = Outcome(cell, out / receipt.wheel, "kept", unchecked=receipt.unchecked)

    def work_for(self, cell: Cell) -> str:
        """What is left to do for it, if anything."""
        if cell not in self._receipts:
            return "build"
        return "" if self._receipts[cell].trial == self._trial(cell) else "test"

    def run(self) -> None:
        for cell, error in self._plan.failures.items():
            if cell in self.outcomes:
                with self._attempting(cell, "build"):
                    raise error
        for group in self._by_torch([cell for cell in self.order if self.work_for(cell)]):
            for cell in (cell for cell in group if not self.outcomes[cell].wheel):
                with self._attempting(cell, "build") as log_file:
                    self._build(cell, log_file)
            for cell in (cell for cell in group if self.outcomes[cell].wheel):
                with self._attempting(cell, "test") as log_file:
                    self._try(cell, log_file)
        self._set_failures_aside()

    def complete_lock(self) -> None:
        """A backend may name further requirements, but only once it runs beside its torch."""
        for group in self._by_torch(self.order.copy()):
            for cell in group:
                with self._attempting(cell, "lock") as log_file, self._source(cell) as source:
                    specs = self._plan.lock.cells[cell.name].specs
                    self._lock(cell, attempts.completed(self._recipes[cell], specs, source, self._store, log_file))

    def _by_torch(self, left: list[Cell]) -> Iterator[list[Cell]]:
        """Those of one torch and Python at a time, with room made for them."""
        for _, cells in groupby(left.copy(), key=self._age):
            group, cache = list(cells), self._store.cache
            finished = [recipe for cell, recipe in self._recipes.items() if cell not in left]
            space.make_room([self._recipes[cell] for cell in left], finished, cache)
            with space.using(self._recipes[group[0]].torch, cache):
                yield group
            del left[: len(group)]

    def _age(self, cell: Cell) -> tuple[Version, str]:
        return Version(self._recipes[cell].torch_version), cell.choices.python

    @contextmanager
    def _attempting(self, cell: Cell, step: str) -> Iterator[Path]:
        outcome, start = self.outcomes[cell], time.monotonic()
        words = re.sub(r"[^\w.+]+", "-", f"{cell.source[-60:]}-torch{cell.torch}-{cell.choices.python}").strip(".-")
        log_file = self._out / "logs" / f"{words}-{fingerprint(cell.name)[:6]}-{step}.log"
        log.info("== %s: %s", cell.name, step)
        try:
            with explained_os_errors():
                write_text(log_file, "")
                yield log_file
        except ToolError as error:
            outcome.error, outcome.log = str(error).partition("\nThe full log is")[0], log_file
            if isinstance(error, CurableError):
                outcome.error += f"\nAdd this to its [[package]]: {error.cure.toml()}"
            elif self._plan.locked and "does not declare" in outcome.error:
                outcome.error += "\nA build without --locked may find that out, and add it to the lock."
            log.warning("error: %s", outcome.error)
            with suppress(OSError), log_file.open("a", encoding="utf-8") as file:
                print(f"error: {outcome.error}", file=file)
        outcome.seconds += time.monotonic() - start

    def _build(self, cell: Cell, log_file: Path) -> None:
        outcome, recipe, plan = self.outcomes[cell], self._recipes[cell], self._plan
        for earlier in self.order[: self.order.index(cell)]:
            if (wheel := self.outcomes[earlier].wheel) and self._serves(wheel, earlier, cell):
                outcome.wheel, outcome.how = wheel, "shared"
                log_file.unlink()
                return
        with self._source(cell) as source:
            specs = None if plan.locked else plan.lock.cells[cell.name].specs
            wheel = cached_build(recipe, specs, source, self._store, log_file)
        self._lock(cell, declared.record_of(wheel).extension or recipe)
        for other in self.outcomes.values():
            if other.wheel and other.wheel.name == wheel.name and sha256_file(other.wheel) != sha256_file(wheel):
                raise UsageError(f"its wheel would replace that of {other.cell.name}, {wheel.name}. Leave one out.")
        outcome.wheel, outcome.how = wheel, "built"

    @contextmanager
    def _source(self, cell: Cell) -> Iterator[Path]:
        source = self._plan.source(cell)
        try:
            yield source
        finally:
            shutil.rmtree(source.with_name("workspace"), ignore_errors=True)

    def _lock(self, cell: Cell, used: Extension) -> None:
        lock = self._plan.lock
        if used.requirements != self._recipes[cell].requirements:  # Its backend asked for more.
            lock.cells[cell.name] = replace(lock.cells[cell.name], requirements=used.requirements, changes=used.changes)
            self._plan.save()
            self._recipes[cell] = lock.recipe(cell)

    def _serves(self, wheel: Path, built_for: Cell, cell: Cell) -> bool:
        theirs, ours, python = self._recipes[built_for], self._recipes[cell], cell.choices.python
        if built_for.package is not cell.package or theirs.cuda != ours.cuda:
            return False
        with open_wheel(wheel) as archive:
            pythons = SpecifierSet(declared.metadata(archive).get("Requires-Python", ""))
        return (
            bool(parse_wheel_filename(wheel.name)[3].intersection(supported_tags(python)))
            and pythons.contains(f"{python.removesuffix('t')}.99")
            and not any(packages.excludes(each, ours.torch, python) for each in requirements_of(wheel, python))
        )

    def _try(self, cell: Cell, log_file: Path) -> None:
        outcome, trial = self.outcomes[cell], self._trial(cell)
        assert outcome.wheel
        self._receipt_file(cell).unlink(missing_ok=True)
        try:
            siblings = self._siblings(cell, outcome.wheel)
            outcome.unchecked = try_wheel(outcome.wheel, cell, self._recipes[cell], siblings, self._store, log_file)
        except UncheckedError as error:
            outcome.unchecked, trial = [str(error)], ""
        with self._store.cache.scratch() as scratch:
            copy(outcome.wheel, scratch / outcome.wheel.name)
            outcome.wheel, sha256 = deliver(scratch / outcome.wheel.name, self._out, self._store.cache)
        (self._out / "failed" / outcome.wheel.name).unlink(missing_ok=True)
        receipt = _Receipt(outcome.wheel.name, sha256, trial, outcome.unchecked)
        write_text(self._receipt_file(cell), to_json(asdict(receipt)))

    def _siblings(self, cell: Cell, own: Path) -> dict[str, Path | None]:
        """The file's other packages by name, each with its wheel for this cell's torch and Python."""
        found: dict[str, Path | None] = {}
        for other in (other for other in self._all if other.source != cell.source):
            wheel = self.outcomes[other].wheel if other in self.outcomes else None
            is_for_it = (other.torch, other.choices.python) == (cell.torch, cell.choices.python)
            with suppress(ToolError):  # Its own cells say why its source cannot be had.
                name = parse_wheel_filename(wheel.name)[0] if wheel else self._plan.project_name(other)
                found[name] = wheel if wheel and is_for_it else found.get(name)
        found.pop(parse_wheel_filename(own.name)[0], None)
        return found

    def _set_failures_aside(self) -> None:
        """So that `index OUT/*.whl` publishes no wheel that passed nowhere."""
        passed = {each.wheel.name for each in self.outcomes.values() if each.wheel and not each.error}
        for outcome in self.outcomes.values():
            if outcome.wheel and outcome.wheel.name not in passed:
                aside, delivered = self._out / "failed" / outcome.wheel.name, self._out / outcome.wheel.name
                if outcome.wheel != delivered:
                    copy(outcome.wheel, aside)
                elif delivered.exists():
                    move(delivered, aside)
                outcome.wheel = aside

    def _receipt_file(self, cell: Cell) -> Path:
        recipe = self._recipes[cell]
        return self._out / ".receipts" / f"{fingerprint(cell.name, asdict(recipe), self._plan.lock.tool)}.json"

    def _receipt(self, cell: Cell) -> _Receipt | None:
        with suppress(UsageError, OSError):
            receipt = read_json(self._receipt_file(cell), _Receipt, "")
            return receipt if sha256_file(self._out / receipt.wheel) == receipt.sha256 else None
        return None

    def _trial(self, cell: Cell) -> str:
        """It changes with the test, with any file or folder that the test names, and with the GPUs."""
        named = (cell.folder / word for word in re.findall(r"[\w./-]{1,200}", cell.package.test))
        paths = [path for path in named if path.exists() and cell.folder.resolve() in path.resolve().parents]
        files = [file for path in paths for file in (walk(path) if path.is_dir() else [path]) if file.is_file()]
        contents = [sha256_file(file) for file in files if not file.is_relative_to(self._out)]
        return fingerprint(cell.package.test, cell.package.test_requires, contents, machine.gpu_architectures())
