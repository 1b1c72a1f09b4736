"""The source that a wheel's build record names."""

import re
from pathlib import Path

from build_tools.audit.declared import record_of
from build_tools.descriptions.record import Source
from build_tools.descriptions.target import NCCL_MODES, X86
from build_tools.support import machine
from build_tools.support.errors import UsageError
from build_tools.support.files import write_text
from build_tools.support.git import git


def source_of(wheel: Path) -> Source:
    """Read a wheel's record, or raise UsageError if no rebuild here could match it."""
    record = record_of(wheel)
    if not record.reproducible:
        raise UsageError(f"{wheel} was built with its machine's own compiler. Only ENGINE_TOOLCHAIN=pinned reproduces.")
    if (host := record.toolchain.get("host", X86)) != machine.processor():
        raise UsageError(f"{wheel} was built on {host}, whose compilers do not run here. Reproduce it on {host}.")
    commit = record.source.commit
    if not (commit is None or re.fullmatch(r"[0-9a-f]{40,64}", commit)) or record.nccl_mode not in NCCL_MODES:
        raise UsageError(f"The build record of {wheel} has no valid commit or NCCL mode. Get the wheel again.")
    return record.source


def export(source: Source, root: Path, tree: Path) -> None:
    """Fill the empty folder `tree` with the commit, out of the repository at `root`."""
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
    clone = scratch / commit
    git(repository, "clone", "--quiet", "--bare", "--shared", "--template=", ".", clone)
    write_text(clone / "info/attributes", "* -text -ident -working-tree-encoding\n")
    checkout = ("-c", "core.symlinks=true", "-c", "core.sparseCheckout=false", "read-tree", "--reset", "-u", commit)
    git(tree, f"--git-dir={clone}", "--work-tree=.", *checkout, cure=cure)
    for inner, name in re.findall(
        r"(?:^|\0)160000 commit (\w+)\t([^\0]+)", git(repository, "ls-tree", "-r", "-z", commit)
    ):
        if (repository / name / ".git").exists():
            _export(repository / name, inner, tree / name, scratch)
