"""Asking git which files it ignores, in a repository or in a folder that is none."""

import shutil
from collections.abc import Callable, Iterable
from functools import cache, partial
from pathlib import Path

from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import matches
from build_tools.support.git import git, git_without_repository, is_repository

_LITTER = ("__pycache__", "*.py[co]", ".env", ".DS_Store", ".ipynb_checkpoints", "*~", ".*.sw[a-z]", "*.orig", "*.rej")


def is_litter(name: str) -> bool:
    """What editors and tools leave among sources, and nobody means to ship unless git tracks it."""
    return matches(name, (f"**/{glob}" for glob in _LITTER))


def ignorer(root: Path, kept: Iterable[str] = (), *, look_above: bool = False) -> Callable[[str], bool]:
    """Tells whether git ignores a path from `root`. What is `kept` counts as tracked, and needs no git to be installed.

    Each file is held to the rules of its own repository or submodule. One above `root` counts only with `look_above`,
    and not if it ignores `root` as a whole. Where a link leads outside, or to an ignored place, a new root starts.
    """
    root = root.resolve()
    tracked = with_folders(kept)
    look_above = look_above and not is_repository(root) and _is_part_of_a_repository(root)
    ignorer_in = cache(partial(ignorer, look_above=True))

    @cache
    def ignored_in(folder: Path) -> set[str]:
        levels = [each for each in (folder, *folder.parents) if each.is_relative_to(root)]
        if not shutil.which("git"):
            if any((level / name).exists() for level in levels for name in (".git", ".gitignore")):
                raise UsageError(f"git is needed to tell which files of {folder} are ignored. Install it.")
            return set()
        in_repository = (look_above or any(map(is_repository, levels))) and _has_repository(folder)
        ask = partial(git, folder) if in_repository else partial(git_without_repository, root, folder)
        return _ignored(ask, [path.name for path in folder.glob("*") if path.name != ".git"])

    def is_ignored(name: str | Path) -> bool:
        if str(name) in tracked:
            return False
        if not (link := next((each for each in reversed(Path(name).parents) if (root / each).is_symlink()), None)):
            return Path(name).name in ignored_in((root / name).parent)
        target, rest = (root / link).resolve(), Path(name).relative_to(link)
        is_ours = root in target.parents and not is_ignored(target.relative_to(root))
        return is_ignored(target.relative_to(root) / rest) if is_ours else ignorer_in(target)(str(rest))

    return is_ignored


def with_folders(names: Iterable[str]) -> set[str]:
    """These relative paths, and every folder above them."""
    return {"/".join(parts[: end + 1]) for parts in (name.split("/") for name in names) for end in range(len(parts))}


def _ignored(ask: Callable[..., str], names: list[str]) -> set[str]:
    """git's answers are matched by their order, since a name need not be text."""
    options = ("check-ignore", "--stdin", "-z", "--verbose", "--non-matching")
    patterns = ask(*options, stdin="".join(f"./{name}\0" for name in names), success=(0, 1)).split("\0")[2::4]
    return {name for name, pattern in zip(names, patterns, strict=True) if pattern and not pattern.startswith("!")}


def _is_part_of_a_repository(folder: Path) -> bool:
    if not any(map(is_repository, folder.parents)):
        return False
    return _has_repository(folder) and not _ignored(partial(git, folder.parent), [folder.name])


def _has_repository(folder: Path) -> bool:
    try:
        return git(folder, "rev-parse", "--is-inside-work-tree").strip() == "true"
    except ToolError as error:
        if "safe.directory" in str(error):  # It is there, and git will not read its rules.
            raise
        return False
