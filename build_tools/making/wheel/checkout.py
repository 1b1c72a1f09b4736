"""Reading a git checkout, and holding each file against the commit instead of trusting `git status`."""

import hashlib
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from build_tools.support.errors import UsageError
from build_tools.support.git import git, is_repository
from build_tools.support.ignored import ignorer

_LINK, _SUBMODULE, _EXECUTABLE = "120000", "160000", "100755"
_LFS_POINTER = b"version https://git-lfs.github.com/spec/v1\n"


@dataclass(frozen=True)
class File:
    content: bytes
    executable: bool
    committed: bool = False  # whether the commit holds just this


@dataclass(frozen=True)
class _Entry:
    mode: str
    blob: str


class Checkout:
    """What the commit at HEAD holds, and what is there now, in a repository and its submodules."""

    def __init__(self, root: Path) -> None:
        self.root = root.resolve()
        self.tracked: set[str] = set()
        self.untracked: set[str] = set()  # and not ignored
        self.changed: set[str] = set()  # as far as git tells
        self._committed: dict[str, _Entry] = {}
        self._list("", "HEAD")

    def read(self, name: str) -> Iterator[tuple[str, File]]:
        """The file of a listed name, or those that it leads to as a link. Nothing for one that was plainly deleted."""
        yield from self._read(name, name, ())

    def _list(self, prefix: str, commit: str) -> None:
        def ask(*arguments: str) -> list[str]:
            cure = f"The sources come from git: {self.root / prefix} must be a repository that has the commit {commit}."
            return git(self.root / prefix, arguments[0], "-z", *arguments[1:], cure=cure).split("\0")[:-1]

        entries = {}
        for line in ask("ls-tree", "-r", commit):
            facts, _, name = line.partition("\t")
            entries[prefix + name] = _Entry(facts.split()[0], facts.split()[2])
        diff = ("diff", "--name-only", "--relative", "--no-renames", "--ignore-submodules", commit, "--")
        changed = {prefix + name for name in ask(*diff)}
        self._committed |= entries
        self.changed |= changed
        # What has left the index without git saying so is still expected.
        self.tracked |= {prefix + name for name in ask("ls-files")} | (entries.keys() - changed)
        self.untracked |= {prefix + name.rstrip("/") for name in ask("ls-files", "--others", "--exclude-standard")}
        for name, entry in entries.items():
            if entry.mode == _SUBMODULE and is_repository(self.root / name):
                self.tracked.discard(name)
                self._list(f"{name}/", entry.blob)

    def _read(self, name: str, stored: str, links: tuple[str, ...]) -> Iterator[tuple[str, File]]:
        """`stored` is where the repository has what is read as `name`. `links` led there."""
        path, entry = self.root / stored, self._committed.get(stored)
        hidden = entry is not None and stored not in self.changed
        if path.is_symlink():
            for each, file in self._follow(name, path, (*links, stored)):
                yield each, File(file.content, file.executable, file.committed and self._is_committed_link(path))
        elif entry and entry.mode == _SUBMODULE:
            raise UsageError(
                f"the submodule {stored} is not checked out. Run `git submodule update --init --recursive`."
            )
        elif hidden and entry and entry.mode == _LINK:
            raise UsageError(f"{stored} is a link, checked out as a file. Clone again with `-c core.symlinks=true`.")
        elif hidden and not path.is_file():
            raise UsageError(
                f"{stored} is in the commit and not in this checkout, which git hides, so the build would lack it. "
                "Run `git sparse-checkout disable`, or clear the file's skip-worktree and assume-unchanged bits."
            )
        elif hidden and entry:
            yield name, _verified(path, entry)
        elif path.exists():
            yield from _read_unlisted(name, path)

    def _is_committed_link(self, link: Path) -> bool:
        """Whether it leads to the same place in every clone, as must each link on its way."""
        entry, target = self._committed.get(link.relative_to(self.root).as_posix()), link.readlink()
        steps = [link.parent / step for step in (target, *target.parents)]
        return (
            entry is not None
            and _is_blob(os.fsencode(os.readlink(link)), entry)  # noqa: PTH115
            and all(step.resolve().is_relative_to(self.root) for step in steps)
            and all(self._is_committed_link(step.parent.resolve() / step.name) for step in steps if step.is_symlink())
        )

    def _follow(self, name: str, link: Path, links: tuple[str, ...]) -> Iterator[tuple[str, File]]:
        if not link.exists() or len(set(links)) < len(links):
            raise UsageError(f"{links[-1]} is a link that leads nowhere, or in a circle. Correct or remove it.")
        target = link.resolve()
        stored = target.relative_to(self.root).as_posix() if target.is_relative_to(self.root) else None
        inside = [
            each for each in self.tracked | self.untracked if stored == "." or f"{each}/".startswith(f"{stored}/")
        ]
        if stored is None or not inside:
            yield from _read_unlisted(name, target)
            return
        for each in sorted(inside):
            yield from self._read(f"{name}/{each}" if stored == "." else name + each[len(stored) :], each, links)


def _read_unlisted(name: str, path: Path) -> Iterator[tuple[str, File]]:
    """What git lists no files of, as in a repository that is no submodule, has rules of its own for what it ignores."""
    is_ignored = ignorer(path, look_above=True) if path.is_dir() else lambda _: False
    return read_plainly(name, path, lambda each: not is_ignored(each.removeprefix(f"{name}/")))


def read_plainly(
    name: str, path: Path, wanted: Callable[[str], bool], above: tuple[Path, ...] = ()
) -> Iterator[tuple[str, File]]:
    """A file, or all in a folder, through links, as it lies there."""
    if not path.exists() or path.resolve() in above:
        raise UsageError(f"{path} is a link that leads nowhere, or in a circle. Correct or remove it.")
    if path.is_file():
        yield name, File(_content(path), bool(path.stat().st_mode & 0o100))
    elif path.is_dir():
        for child in sorted(path.iterdir()):
            if child.name not in ("__pycache__", ".git") and wanted(f"{name}/{child.name}"):
                yield from read_plainly(f"{name}/{child.name}", child, wanted, (*above, path.resolve()))
    else:
        raise UsageError(f"{path} is neither a file nor a folder, so it cannot be packed. Remove it.")


def _verified(path: Path, entry: _Entry) -> File:
    """The commit's bytes, where the file is those or what a checkout makes of them."""
    content, executable = _content(path), entry.mode == _EXECUTABLE
    for form in (content, content.replace(b"\r\n", b"\n")):
        if _is_blob(form, entry):
            return File(form, executable, committed=True)
    pointer = _LFS_POINTER + f"oid sha256:{hashlib.sha256(content).hexdigest()}\nsize {len(content)}\n".encode()
    return File(content, executable, committed=_is_blob(pointer, entry))


def _content(path: Path) -> bytes:
    if (content := path.read_bytes()).startswith(_LFS_POINTER):
        raise UsageError(f"{path} is a git-lfs stub in place of the file. Run `git lfs pull`.")
    return content


def _is_blob(content: bytes, entry: _Entry) -> bool:
    algorithm = "sha1" if len(entry.blob) == 40 else "sha256"
    return hashlib.new(algorithm, b"blob %d\0%b" % (len(content), content)).hexdigest() == entry.blob
