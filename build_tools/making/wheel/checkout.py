"""Reading files through links, and holding each against a checkout's commit instead of trusting `git status`."""

import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from build_tools.support.errors import UsageError
from build_tools.support.git import git, is_repository

_LINK, _SUBMODULE, _EXECUTABLE = "120000", "160000", "100755"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"


@dataclass(frozen=True)
class File:
    content: bytes
    executable: bool
    committed: bool = False  # whether the commit holds just this


class _Entry(NamedTuple):
    mode: str
    kind: str
    blob: str


def walk_through_links(
    folder: Path, wanted: Callable[[str], bool], prefix: str = "", above: tuple[Path, ...] = ()
) -> Iterator[tuple[str, Path]]:
    """Each wanted file and folder, by its name from `folder`. Of its path, only the last part may be a link."""
    above = (*above, folder := folder.resolve())
    for path in sorted(folder.iterdir()):
        if path.name != ".git" and wanted(name := prefix + path.name):
            if not path.exists() or (path.is_symlink() and path.resolve() in above):
                raise UsageError(f"{path} is a link that leads nowhere, or in a circle. Correct or remove it.")
            yield name, path
            if path.is_dir():
                yield from walk_through_links(path, wanted, f"{name}/", above)


def read_file(path: Path) -> File:
    if not path.is_file():
        raise UsageError(f"{path} is neither a file nor a folder, so it cannot be packed. Remove it.")
    if (content := path.read_bytes()).startswith(_LFS_POINTER):
        raise UsageError(f"{path} is a git-lfs stub in place of the file. Run `git lfs pull`.")
    return File(content, bool(path.stat().st_mode & 0o100))


class Checkout:
    """What the commit at HEAD holds, in a repository and its submodules."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.tracked: set[str] = set()
        self.changed: set[str] = set()  # as far as git tells
        self._unchanged: dict[str, _Entry] = {}
        self._list("", "HEAD")

    def require_present(self, is_needed: Callable[[str], bool], links: Iterable[Path]) -> None:
        """All that is needed of the commit, or that the links lead to, unless it was plainly deleted."""
        linked = tuple(f"{self._name(link.resolve())}/" for link in links)
        for name, entry in self._unchanged.items():
            is_there = os.path.islink if entry.mode == _LINK else os.path.isfile
            if is_there(f"{self.root}/{name}") or not (is_needed(name) or f"{name}/".startswith(linked)):
                continue
            if entry.mode == _SUBMODULE:
                cure = "Run `git submodule update --init --recursive`."
                raise UsageError(f"the submodule {name} is not checked out. {cure}")
            if (self.root / name).is_file():
                raise UsageError(f"{name} is a link, checked out as a file. Clone again with `-c core.symlinks=true`.")
            raise UsageError(
                f"{name} is in the commit and not in this checkout, which git hides, so the build would lack it. "
                "Run `git sparse-checkout disable`, or clear the file's skip-worktree and assume-unchanged bits."
            )

    def read(self, path: Path) -> File:
        """The commit's bytes, where the file is those or what a checkout makes of them."""
        file = read_file(path)
        if not (entry := self._unchanged.get(self._name(path.resolve() if path.is_symlink() else path))):
            return file
        content, executable = file.content, entry.mode == _EXECUTABLE
        if _is_blob(content, entry.blob):
            return File(content, executable, committed=True)
        if _is_blob(with_lf := content.replace(b"\r\n", b"\n"), entry.blob):
            return File(with_lf, executable, committed=True)
        pointer = _LFS_POINTER + f"oid sha256:{hashlib.sha256(content).hexdigest()}\nsize {len(content)}\n".encode()
        return File(content, executable, committed=_is_blob(pointer, entry.blob))

    def has_link(self, link: Path) -> bool:
        """Whether it leads to the same place in every clone, as must each link on its way."""
        entry, target = self._unchanged.get(self._name(link)), link.readlink()
        steps = [link.parent / step for step in (target, *target.parents)]
        return (
            entry is not None
            and _is_blob(os.fsencode(os.readlink(link)), entry.blob)  # noqa: PTH115
            and all(step.resolve().is_relative_to(self.root) for step in steps)
            and all(self.has_link(step.parent.resolve() / step.name) for step in steps if step.is_symlink())
        )

    def _name(self, path: Path) -> str:
        return str(path).removeprefix(f"{self.root}/")

    def _list(self, prefix: str, commit: str) -> None:
        def ask(*arguments: str) -> list[str]:
            cure = f"The sources come from git: {self.root / prefix} must be a repository that has the commit {commit}."
            return git(self.root / prefix, arguments[0], "-z", *arguments[1:], cure=cure).split("\0")[:-1]

        diff = ("diff", "--name-only", "--relative", "--no-renames", "--ignore-submodules", commit, "--")
        self.changed |= {prefix + name for name in ask(*diff)}
        self.tracked |= {prefix + name for name in ask("ls-files")}
        for line in ask("ls-tree", "-r", commit):
            facts, _, name = line.partition("\t")
            name, entry = prefix + name, _Entry(*facts.split())
            if entry.mode == _SUBMODULE and is_repository(self.root / name):
                self.tracked.discard(name)
                self._list(f"{name}/", entry.blob)
            elif name not in self.changed:
                self._unchanged[name] = entry
                self.tracked.add(name)  # What has left the index without git saying so is still expected.


def _is_blob(content: bytes, blob: str) -> bool:
    algorithm = "sha1" if len(blob) == 40 else "sha256"
    return hashlib.new(algorithm, b"blob %d\0%b" % (len(content), content)).hexdigest() == blob
