"""The source that a wheel's build record names."""

import re
from pathlib import Path

from build_tools.descriptions.record import Source
from build_tools.shipping.history import repository_of
from build_tools.support.errors import UsageError
from build_tools.support.files import write_text
from build_tools.support.git import git


def export(source: Source, root: Path, tree: Path) -> None:
    """Fill the empty folder `tree` with the commit, as far as it lies in the project at `root`."""
    if source.commit is None or source.dirty:
        raise UsageError(
            f"Version {source.version} was built from files that no commit holds, and this checkout is not "
            "those files. Reproduce it in the folder that built it, or commit and build again."
        )
    _export(root, source.commit, tree, tree.with_name("repositories"))


def _export(repository: Path, commit: str, tree: Path, scratch: Path) -> None:
    """`git archive` would apply export-ignore and the user's line ends, and leave submodules out."""
    cure = f"The wheel was built from commit {commit}. Run this in a clone that has it; `git fetch` may bring it."
    git(repository, "cat-file", "-e", f"{commit}^{{commit}}", cure=cure)
    clone, folder = scratch / commit, git(repository, "rev-parse", f"{commit}:./", cure=cure).strip()
    git(repository_of(repository), "clone", "--quiet", "--bare", "--shared", "--template=", ".", clone)
    write_text(clone / "info/attributes", "* -text -ident -working-tree-encoding\n")
    checkout = ("-c", "core.symlinks=true", "-c", "core.sparseCheckout=false", "read-tree", "--reset", "-u", folder)
    git(tree, f"--git-dir={clone}", "--work-tree=.", *checkout, cure=cure)
    for inner, name in re.findall(
        r"(?:^|\0)160000 commit (\w+)\t([^\0]+)", git(repository, "ls-tree", "-r", "-z", commit)
    ):
        if (repository / name / ".git").exists():
            _export(repository / name, inner, tree / name, scratch)
