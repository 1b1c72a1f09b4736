"""What the dynamic loader would do with a wheel's binaries in an environment, worked out from the files alone."""

import copy
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

from build_tools.audit.binary import Binary
from build_tools.audit.elf import DamagedLibraryError
from build_tools.descriptions.host import Host


@dataclass
class Process:
    """The libraries that are loaded, by the names that they answer to, and the names that were not found."""

    loaded: dict[str, Binary] = field(default_factory=dict)
    missing: list[str] = field(default_factory=list)
    # Found only because they are installed or shipped somewhere, which is no help unless something loads them first.
    stranded: dict[str, Binary] = field(default_factory=dict)


class Loader:
    """`shipped` are the wheel's binaries. `elsewhere` has the files of installed packages, by their last name.

    `moved` has files that are to be taken as installed in another place, by that place.
    """

    def __init__(
        self,
        host: Host,
        shipped: Iterable[Binary],
        elsewhere: Mapping[str, Sequence[Path]],
        moved: Mapping[Path, Path] | None = None,
    ) -> None:
        self.host, self._elsewhere, self._moved = host, elsewhere, moved or {}
        self.shipped = list(shipped)
        self._binaries: dict[Path, Binary | None] = {binary.path: binary for binary in self.shipped}

    def shipping(self, shipped: Iterable[Binary]) -> "Loader":
        """For another installed package, with no file read again."""
        other = copy.copy(self)
        other.shipped = list(shipped)
        self._binaries |= {binary.path: binary for binary in other.shipped}
        return other

    def open(self, path: Path) -> Binary | None:
        """The loader passes over a file that is not there, or is no library."""
        if path not in self._binaries:
            self._binaries[path] = None
            with suppress(OSError, DamagedLibraryError):
                if (stored := self._moved.get(path, path)).is_file():
                    with stored.open("rb") as file:
                        self._binaries[path] = Binary.read(file, path)
        return self._binaries[path]

    def load(self, roots: Sequence[Binary], before: Process) -> Process:
        """A process that has loaded `roots` too."""
        process = Process(before.loaded | {root.soname: root for root in roots})
        queue = [(root, list[Path]()) for root in roots]
        for binary, inherited in queue:
            # An RPATH also serves what is loaded further down, and a RUNPATH only the binary that has it.
            rpath = inherited if binary.runpath else [*binary.folders(binary.rpath), *inherited]
            for name in binary.needed:
                if name in process.loaded or name in process.missing:
                    continue
                found = self._first(self._searched(name, binary, rpath), binary)
                if not found and (found := self._first(self._unsearched(name), binary)):
                    process.stranded[name] = found
                if found:
                    process.loaded[name] = found
                    queue.append((found, rpath))
                else:
                    process.missing.append(name)
        return process

    def _searched(self, name: str, user: Binary, rpath: Sequence[Path]) -> Iterator[Path]:
        yield from (folder / name for folder in (*([] if user.runpath else rpath), *self.host.library_path))
        yield from (folder / name for folder in user.folders(user.runpath))
        yield from self.host.system_libraries.get(name, ())
        yield from (Path(folder, name) for folder in self.host.default_folders)

    def _unsearched(self, name: str) -> Iterator[Path]:
        yield from (binary.path for binary in self.shipped if name in (binary.soname, binary.path.name))
        yield from self._elsewhere.get(name, ())

    def _first(self, paths: Iterable[Path], user: Binary) -> Binary | None:
        return next((each for each in map(self.open, paths) if each and each.machine == user.machine), None)
