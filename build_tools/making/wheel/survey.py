"""The gate's own look at a tree. It walks the folders for itself, and asks git other questions than the packer."""

import hashlib
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

from build_tools.making.wheel.source import noted_files
from build_tools.support.git import git, is_repository
from build_tools.support.ignored import ignorer, is_litter


class Survey:
    def __init__(self, root: Path, ignored: set[Path], is_checkout: bool) -> None:
        self.tracked: set[str] = set()  # less what was plainly deleted
        self._root, self._ignored = root, ignored
        self._given_crlf: set[Path] = set()  # by the checkout, where git stores LF
        self.executable: set[str] = set()  # both in git and here
        self._noted = [] if is_checkout else noted_files(root)
        self._copy_ignores = None if is_checkout else ignorer(root, self._noted, look_above=True)
        if is_checkout:
            self._ask_git(root)

    def walk(self, package: Path) -> Iterator[Path]:
        """The files that git does not ignore, through links and submodules. A file gives itself."""

        def kept(parent: str, names: list[str]) -> list[str]:
            names = [name for name in names if name not in ("__pycache__", ".git")]
            return [name for name in names if not self._is_left_out(Path(parent, name))]

        if package.is_file() and not self._is_left_out(package):
            yield package
        for parent, folders, names in () if self._is_left_out(package) else os.walk(package, followlinks=True):
            if is_repository(Path(parent)):
                self._ask_git(Path(parent))
            folders[:] = kept(parent, folders)
            yield from (Path(parent, name) for name in kept(parent, names))

    def is_ignored(self, path: Path) -> bool:
        """Or outside the tree, where other rules hold."""
        inside = [each for each in (path, *path.parents) if self._root in each.parents]
        return not inside or any(map(self._is_left_out, inside))

    def hashes(self, paths: Iterable[Path]) -> dict[str, set[str]]:
        """By name, the sha256 of each file, and of what git stores for it if that has other line ends."""
        found = {}
        for path in paths:
            forms = [path.read_bytes()]
            forms += [forms[0].replace(b"\r\n", b"\n")] if path.resolve() in self._given_crlf else []
            found[path.relative_to(self._root).as_posix()] = {hashlib.sha256(form).hexdigest() for form in forms}
        return found

    def _is_left_out(self, path: Path) -> bool:
        name = path.relative_to(self._root).as_posix()
        if is_litter(name) and not any(f"{each}/".startswith(f"{name}/") for each in (*self.tracked, *self._noted)):
            return True
        return path in self._ignored or bool(self._copy_ignores and self._copy_ignores(name))

    def _ask_git(self, folder: Path) -> None:
        def listed(*options: str) -> list[str]:
            return git(folder, "ls-files", "-z", *options).split("\0")[:-1]

        ignored = listed("--others", "--ignored", "--exclude-standard", "--directory")
        self._ignored |= {folder / name for name in ignored}
        deleted = set(listed("--deleted"))
        for line in listed("--stage", "--eol"):
            staged, line_ends, name = line.split("\t", 2)
            if name not in deleted:
                self.tracked.add((folder / name).relative_to(self._root).as_posix())
                if staged.startswith("100755") and os.access(folder / name, os.X_OK):
                    self.executable.add((folder / name).relative_to(self._root).as_posix())
            if line_ends.split()[:2] in (["i/lf", "w/crlf"], ["i/lf", "w/mixed"]):
                self._given_crlf.add((folder / name).resolve())
