"""Changing an environment wholly or not at all. The new files are staged inside it, and then only renamed."""

import fcntl
import json
import os
import re
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from build_tools.descriptions.host import Host
from build_tools.support.console import log
from build_tools.support.errors import UsageError
from build_tools.support.files import walk, write_text

_PACKAGES = re.compile(r"lib(64)?/[^/]+/(site|dist)-packages/")


class Transaction:
    def __init__(self, host: Host) -> None:
        self._site_packages, self.prefix = host.site_packages, host.site_packages.parents[2]
        self._folder = self._site_packages / ".pinion-install"
        self._journal = self._folder / "moves.json"
        self.stage = self._folder / "new"  # laid out as a prefix

    @contextmanager
    def opened(self) -> Iterator[None]:
        """One at a time. What a killed one left half done is undone first."""
        if not os.access(self._site_packages, os.W_OK):
            raise UsageError(f"{self._site_packages} cannot be written to. Name an environment of your own.")
        descriptor = os.open(self._site_packages, os.O_RDONLY)
        try:
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                log.info("Waiting for another install into %s", self.prefix)
                fcntl.flock(descriptor, fcntl.LOCK_EX)
            self._undo()
            try:
                yield
            finally:
                self._undo()
        finally:
            os.close(descriptor)

    def staged(self) -> dict[Path, Path]:
        """Each new file, by the place that it will have."""
        found = {}
        for file in walk(self.stage):
            name = str(file.relative_to(self.stage))
            if match := _PACKAGES.match(name):
                found[self._site_packages / name[match.end() :]] = file
            elif name != ".lock":  # uv's
                found[self.prefix / name] = file
        return found

    def commit(self, old: Iterable[Path]) -> None:
        """Put the staged files in place of `old`, and of any that are in their way."""
        new = self.staged()
        leaving = [path for path in dict.fromkeys([*old, *new]) if path.is_symlink() or path.is_file()]
        moves = [(path, self._folder / "old" / str(number)) for number, path in enumerate(leaving)]
        moves += [(file, place) for place, file in new.items()]
        write_text(self._journal, json.dumps(moves, default=str))
        for source, target in moves:
            target.parent.mkdir(parents=True, exist_ok=True)
            source.rename(target)
        self._journal.unlink()
        for path in leaving:
            for bytecode in path.parent.glob("__pycache__/*.pyc") if path.suffix == ".py" else ():
                if bytecode.name.startswith(f"{path.stem}."):
                    bytecode.unlink()
        self._remove_empty_folders(leaving)

    def _undo(self) -> None:
        if self._journal.exists():
            moves = [(Path(source), Path(target)) for source, target in json.loads(self._journal.read_bytes())]
            for source, target in reversed(moves):
                if os.path.lexists(target) and not os.path.lexists(source):
                    target.rename(source)
            self._journal.unlink()
            self._remove_empty_folders(target for _, target in moves)
        shutil.rmtree(self._folder, ignore_errors=True)

    def _remove_empty_folders(self, files: Iterable[Path]) -> None:
        """Python would import one as a package."""
        folders = {folder for file in files for folder in (file.parent / "__pycache__", *file.parents)}
        for folder in sorted(folders, reverse=True):
            if self.prefix in folder.parents and not self._site_packages.is_relative_to(folder):
                with suppress(OSError):
                    folder.rmdir()
