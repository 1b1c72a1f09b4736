"""Asking git about the repository in a folder."""

import os
import tempfile
from pathlib import Path

from build_tools.support.process import run

# A hook sets these, and they would have git describe another repository or index than the folder's own.
_REDIRECTS = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")


def git(folder: Path, *arguments: str | Path, stdin: str = "", cure: str = "", success: tuple[int, ...] = (0,)) -> str:
    """git's output. Commits are read as they are stored, whatever `git replace` shows in their place."""
    variables = {name: value for name, value in os.environ.items() if name not in _REDIRECTS}
    # A CI agent's job has a terminal, where git would wait for a password.
    variables |= {"GIT_TERMINAL_PROMPT": "0", "GIT_OPTIONAL_LOCKS": "0", "GIT_NO_REPLACE_OBJECTS": "1"}
    return run(
        ["git", "-c", "diff.autoRefreshIndex=true", *arguments],
        cwd=folder,
        env=variables,
        stdin=stdin,
        cure=cure,
        success=success,
    )


def git_without_repository(
    top: Path, folder: Path, *arguments: str | Path, stdin: str = "", success: tuple[int, ...] = (0,)
) -> str:
    """git's output in `folder`, as if `top` were the checkout of an empty repository, whatever one it lies in."""
    with tempfile.TemporaryDirectory(prefix="pinion-") as empty:
        for name in ("objects", "refs"):
            Path(empty, name).mkdir()
        Path(empty, "HEAD").write_text("ref: refs/heads/main\n")
        return git(folder, f"--git-dir={empty}", f"--work-tree={top}", *arguments, stdin=stdin, success=success)


def is_repository(folder: Path) -> bool:
    """Only a .git in this very folder counts: a copy may well lie inside someone else's repository."""
    return (folder / ".git").exists()
