"""Other commits of a repository, checked out and built in a clone so that the user's own checkout is never touched."""

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from build_tools.making.wheel.release import module_command
from build_tools.support.cache import Cache
from build_tools.support.errors import UsageError
from build_tools.support.files import write_text
from build_tools.support.git import git
from build_tools.support.process import run


def repository_of(folder: Path) -> Path:
    if not (top := git(folder, "rev-parse", "--show-toplevel", success=(0, 128)).removesuffix("\n")):
        raise UsageError(f"{folder} is not in a git checkout, so it has no commits. Run this in a clone.")
    return Path(top)


def commit_of(repository: Path, revision: str) -> str:
    arguments = ("rev-parse", "--verify", "--quiet", "--end-of-options", f"{revision}^{{commit}}")
    if not (commit := git(repository, *arguments, success=(0, 1, 128)).strip()):
        raise UsageError(f"{repository} has no commit named {revision!r}. Check the name; `git fetch` may bring it.")
    return commit


def is_accepted(repository: Path, commit: str) -> bool:
    """Whether the default branch or a tag leads to the commit. Having fetched it, as for a review, is not enough."""
    if not (shutil.which("git") and git(repository, "rev-parse", "--git-dir", success=(0, 128))):
        return False
    # With a remote, the local branch may hold a pull request that was merged only to be tried.
    has_remote = "origin" in git(repository, "remote").split()
    names = [f"refs/{'remotes/origin' if has_remote else 'heads'}/{name}" for name in ("HEAD", "main", "master")]
    existing = git(repository, "for-each-ref", "--format=%(refname)", *names).split()
    default = [name for name in names if name in existing][:1]
    holders = git(repository, "for-each-ref", f"--contains={commit}", "refs/tags", *default, success=(0, 129))
    return bool(holders)


@dataclass(frozen=True)
class Clone:
    tree: Path
    subfolder: str = ""  # that of the project

    @property
    def project(self) -> Path:
        return self.tree / self.subfolder

    def git(self, *arguments: str, success: tuple[int, ...] = (0,)) -> str:
        return git(self.tree, "-c", "core.hooksPath=/dev/null", *arguments, success=success)

    def switch(self, commit: str) -> None:
        """Nothing that an earlier build left stays."""
        self.git("checkout", "--quiet", "--force", "--detach", commit)
        self.git("clean", "--quiet", "-ffdx")
        if (self.tree / ".gitmodules").exists():
            self.git("submodule", "update", "--quiet", "--init", "--recursive", "--force")

    def declares_libraries(self, commit: str) -> bool:
        return "[tool.pinion" in self.git("show", f"{commit}:{self.subfolder}pyproject.toml", success=(0, 128))

    def build_wheel(self, variables: Mapping[str, str]) -> Path:
        """With the commit's own pins, and the cache that all checkouts share."""
        if not (self.project / "locks").is_dir():  # as in a commit from before its project was pinned
            self.run_verb("pins", variables)
        return self.project / self.run_verb("build_wheel", variables).splitlines()[-1]

    def run_verb(self, verb: str, variables: Mapping[str, str]) -> str:
        return run([*module_command("build_tools"), verb], cwd=self.project, env={**os.environ, **variables})


@contextmanager
def private_clone(project: Path, kind: type[Clone] = Clone) -> Iterator[Clone]:
    """It borrows the objects of the project's repository, so it has every commit and takes no time."""
    repository, subfolder = repository_of(project), git(project, "rev-parse", "--show-prefix").removesuffix("\n")
    with Cache.from_environment().scratch() as scratch:
        git(scratch, "clone", "--quiet", "--shared", "--no-checkout", "--template=", repository, "tree")
        yield kind(scratch / "tree", subfolder)


def export(repository: Path, commit: str, tree: Path, scratch: Path) -> None:
    """Fill the empty folder `tree` with the commit, as far as it lies in the folder `repository`.

    `git archive` would apply export-ignore and the user's line ends, and leave submodules out.
    """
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
            export(repository / name, inner, tree / name, scratch)
