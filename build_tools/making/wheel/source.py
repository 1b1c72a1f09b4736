"""Which source this is: its version, commit and date, from git or from the note that an sdist carries."""

import os
import time
import warnings
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path

from packaging.version import InvalidVersion, Version

from build_tools.audit.report import some
from build_tools.descriptions.project import Project
from build_tools.descriptions.record import Source
from build_tools.descriptions.tags import RELEASE_TAGS, release_version
from build_tools.support.console import log
from build_tools.support.errors import UsageError
from build_tools.support.files import to_json
from build_tools.support.git import git
from build_tools.support.typed import read_json

IDENTITY_FILE = "SOURCE.json"

_FORMAT_VERSION = 1
_PRETEND = "SETUPTOOLS_SCM_PRETEND_VERSION"
# The range of a zip file's dates.
_EARLIEST, _LATEST = 315532800, 4354819198


@dataclass(frozen=True, kw_only=True)
class _Note(Source):
    content: str  # the digest of what the wheel depends on
    files: list[str] = field(default_factory=list)  # The first release listed none.

    def __post_init__(self) -> None:
        Version(self.version)


def identity_json(source: Source, digest: str, files: Iterable[str]) -> str:
    """The note with which a tree without .git builds as `source`."""
    facts = {key: value for key, value in asdict(source).items() if key != "caveats"}
    return to_json({"format_version": _FORMAT_VERSION, **facts, "content": digest, "files": sorted(files)})


def noted_files(root: Path) -> list[str]:
    """The files of the sdist that this copy came from."""
    return note.files if (note := _read_note(root)) else []


def identify(project: Project, digest: str, uncommitted: list[str]) -> Source:
    """`uncommitted` has the names under which a checkout differs from its commit."""
    if project.is_checkout:
        source = _from_git(project, uncommitted)
    elif note := _read_note(project.root):
        source = _from_note(note, digest)
    elif project.static_version:
        source = Source("", None, False, _EARLIEST, ("no commit holds this folder, so none is recorded",))
    else:
        caveat = f"this copy has no .git to take a version from, so it is that of {_PRETEND}, or unknown"
        source = Source(_pretended_version(project) or "0.0.0.dev0+unknown", None, False, _EARLIEST, (caveat,))
    source = replace(source, version=project.static_version or source.version)
    if epoch := os.environ.get("SOURCE_DATE_EPOCH", "").strip():
        if not epoch.isdecimal() or int(epoch) > _LATEST:
            raise UsageError(f"SOURCE_DATE_EPOCH is {epoch!r}. Set it to a count of seconds since 1970, or unset it.")
        source = replace(source, timestamp=int(epoch))
    return replace(source, timestamp=min(max(source.timestamp, _EARLIEST), _LATEST))


def require_release(source: Source) -> None:
    if source.caveats:
        raise UsageError(
            "\n  ".join([f"--release needs a clean, full clone at a tag such as {RELEASE_TAGS}, but:", *source.caveats])
            + "\nCommit and tag the release in a full clone, or build without --release."
        )


def warn_of_ignored_version(project: Project, source: Source) -> None:
    if _pretended_version(project) not in (None, source.version):
        log.warning("Warning: %s is ignored, as pyproject.toml, git or %s gives the version.", _PRETEND, IDENTITY_FILE)


def _read_note(root: Path) -> _Note | None:
    path = root / IDENTITY_FILE
    return read_json(path, _Note, "Unpack the sdist again.", _FORMAT_VERSION) if path.exists() else None


def _from_note(note: _Note, digest: str) -> Source:
    source = Source(str(Version(note.version)), note.commit, note.dirty, note.timestamp)
    caveats = [f"this copy has no .git, so its commit is the one in {IDENTITY_FILE}"]
    if note.content != digest and not source.dirty:
        caveats.append("its files were edited after it was made")
        source = replace(source, dirty=True, version=source.version + (".dirty" if "+" in source.version else "+dirty"))
    return replace(source, caveats=tuple(caveats))


def _pretended_version(project: Project) -> str | None:
    for_us = f"{_PRETEND}_FOR_{project.file_name.upper()}"
    text = (os.environ.get(for_us) or os.environ.get(_PRETEND) or "").strip()
    try:
        return str(Version(text)) if text else None
    except InvalidVersion:
        raise UsageError(f"{_PRETEND} is {text!r}. Set it to a version such as 1.2.3, or unset it.") from None


def _from_git(project: Project, uncommitted: list[str]) -> Source:
    root = project.root
    commit, timestamp = git(root, "show", "--no-patch", "--no-show-signature", "--format=%H %ct", "HEAD", "--").split()
    tags, caveats = _highest_tags(root), []
    if version := project.static_version:
        if f"v{project.pins.project['version']}" not in git(root, "tag", "--points-at=HEAD").split():
            caveats.append(f"this commit is not tagged v{project.pins.project['version']}")
    elif commit in tags:
        version = str(release_version(tags[commit]))
    elif tags:
        version = _next_version(root, tags.values())
        caveats.append("this commit comes after the last release tag, so the version is a step toward the next")
    else:
        # The date sorts commits by age, and unlike a count of them is the same in a shallow clone.
        version = time.strftime("0.0.0.dev%Y%m%d%H%M%S", time.gmtime(int(timestamp)))
        caveats.append("no vX.Y.Z tag leads to this commit, so the version names only the commit and its date")
    if git(root, "rev-parse", "--is-shallow-repository").strip() == "true":
        caveats.append("the clone is shallow, so tags may be missing; `git fetch --unshallow --tags` gets them")
    if dirty := bool(uncommitted):
        caveats.append(f"the tree has changes that are not committed, in {some(uncommitted)}")
    if dirty or commit not in tags:
        version += f"+g{commit[:10]}" + (".dirty" if dirty else "")
    return Source(version, commit, dirty, int(timestamp), tuple(caveats))


def _highest_tags(root: Path) -> dict[str, str]:
    """For each commit that leads here and has release tags, the highest."""
    lines = git(
        root, "for-each-ref", "--merged=HEAD", "--format=%(refname:strip=2) %(objectname) %(*objectname)", "refs/tags"
    )
    found = [(version, words) for words in map(str.split, lines.splitlines()) if (version := release_version(words[0]))]
    return {words[-1]: words[0] for _, words in sorted(found)}


def _next_version(root: Path, tags: Iterable[str]) -> str:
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
