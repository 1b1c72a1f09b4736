"""Which source this is: its version, commit and date, from git or from the note that an sdist carries."""

import os
import re
import warnings
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from build_tools.errors import UsageError
from build_tools.files import content_digest, read_versioned_json, to_json, write_text
from build_tools.process import run
from build_tools.wheel.tree import read_tree

IDENTITY_FILE = "SOURCE.json"

_FORMAT_VERSION = 1
_RELEASE_TAG = re.compile(r"v\d+\.\d+\.\d+", re.ASCII)
# With no count of commits in it, so that a shallow clone and a full one agree.
_UNTAGGED = "0.0.0.dev0"
# The range of a zip file's dates.
_EARLIEST, _LATEST = 315532800, 4354819198


@dataclass(frozen=True)
class Source:
    version: str
    commit: str | None
    dirty: bool
    timestamp: int
    # Why this is no release, in words for the user.
    caveats: tuple[str, ...] = field(default=(), compare=False)

    def require_release(self) -> None:
        if self.caveats:
            raise UsageError(
                "\n  ".join(["--release needs a clean, full clone at a vX.Y.Z tag, but:", *self.caveats])
                + "\nCommit and tag the release in a full clone, or build without --release."
            )


def identify(root: Path, tree: Mapping[str, bytes]) -> Source:
    # Only a .git in this very folder counts: a copy may well lie inside someone else's repository.
    if (root / ".git").exists():
        source = _from_git(root, tree)
    elif (root / IDENTITY_FILE).exists():
        source = _from_identity_file(root, tree)
    else:
        source = Source(
            f"{_UNTAGGED}+unknown", None, False, _EARLIEST, ("this copy has no .git to take a version from",)
        )
    if epoch := os.environ.get("SOURCE_DATE_EPOCH", "").strip():
        if not epoch.isdecimal() or int(epoch) > _LATEST:
            raise UsageError(f"SOURCE_DATE_EPOCH is {epoch!r}. Set it to a count of seconds since 1970, or unset it.")
        source = replace(source, timestamp=int(epoch))
    return replace(source, timestamp=min(max(source.timestamp, _EARLIEST), _LATEST))


def identity_json(source: Source, tree: Mapping[str, bytes]) -> str:
    facts = {"version": source.version, "commit": source.commit, "dirty": source.dirty, "timestamp": source.timestamp}
    return to_json({"format_version": _FORMAT_VERSION, **facts, "content": content_digest(tree)})


def write_identity(root: Path, source: Source) -> None:
    """Make a tree without .git build as `source`."""
    write_text(root / IDENTITY_FILE, identity_json(source, read_tree(root)))


def tracked_files(root: Path) -> set[str]:
    return set(_git(root, "ls-files", "-z").split("\0"))


def _from_identity_file(root: Path, tree: Mapping[str, bytes]) -> Source:
    cure = "Unpack the sdist again."
    note = read_versioned_json(root / IDENTITY_FILE, _FORMAT_VERSION, cure)
    try:
        source = Source(str(note["version"]), note["commit"], bool(note["dirty"]), int(note["timestamp"]))
        edited = note["content"] != content_digest(tree)
    except (KeyError, TypeError, ValueError) as error:
        raise UsageError(f"{root / IDENTITY_FILE} is damaged ({error!r}). {cure}") from None
    caveats = [f"this copy has no .git, so its version is the one in {IDENTITY_FILE}"]
    if edited and not source.dirty:
        caveats.append("its files were edited after it was made")
        source = replace(source, dirty=True, version=source.version + (".dirty" if "+" in source.version else "+dirty"))
    return replace(source, caveats=tuple(caveats))


def _from_git(root: Path, tree: Mapping[str, bytes]) -> Source:
    commit, timestamp = _git(root, "show", "--no-patch", "--no-show-signature", "--format=%H %ct", "HEAD").split()
    tags = list(filter(_RELEASE_TAG.fullmatch, _git(root, "tag", "--no-column", "--merged", "HEAD").split()))
    version = _scm_version(root, tags) if tags else _UNTAGGED
    dirty = bool(_git(root, "status", "--porcelain", "--untracked-files=no") or tree.keys() - tracked_files(root))

    caveats = []
    if not tags:
        caveats.append("no vX.Y.Z tag leads to this commit, so the version names only the commit")
    elif ".dev" in version:
        caveats.append("this commit comes after the last vX.Y.Z tag, so the version is a step toward the next")
    if _git(root, "rev-parse", "--is-shallow-repository") == "true":
        caveats.append("the clone is shallow, so tags may be missing; `git fetch --unshallow --tags` gets them")
    if dirty:
        caveats.append("the tree has changes that are not committed")
    if dirty or ".dev" in version:
        version += f"+g{commit[:10]}" + (".dirty" if dirty else "")
    return Source(version, commit, dirty, int(timestamp), tuple(caveats))


def _scm_version(root: Path, tags: list[str]) -> str:
    import setuptools_scm

    describe = ["git", "describe", "--tags", "--long", *(f"--match={tag}" for tag in tags)]
    # These would let a stray variable stand in for the tags.
    overrides = [name for name in os.environ if name.startswith(("SETUPTOOLS_SCM_", "VCS_VERSIONING_"))]
    hidden = {name: os.environ.pop(name) for name in overrides}
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # Of a shallow clone, which gets a caveat of ours.
            options = {"git": {"describe_command": describe}}
            return str(setuptools_scm.get_version(root, local_scheme="no-local-version", scm=options))
    finally:
        os.environ.update(hidden)


def _git(root: Path, *arguments: str) -> str:
    cure = f"The version comes from git: {root} must be a repository with a commit, or have no .git at all."
    return run(["git", "--no-optional-locks", *arguments], cwd=root, cure=cure).strip()
