"""Getting a project's source, from an index, an sdist, a folder or git, into a folder of the build's own."""

import os
import re
import tarfile
import zipfile
from dataclasses import replace
from pathlib import Path
from urllib.parse import parse_qs

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import InvalidSdistFilename, parse_sdist_filename

from build_tools.descriptions.extension import Origin
from build_tools.descriptions.locks import LockedFile
from build_tools.fetch.archives import untar, unzip
from build_tools.fetch.http import FetchError, redacted
from build_tools.fetch.index import list_files
from build_tools.fetch.store import Store
from build_tools.making.wheel.checkout import read_file, walk_through_links
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import content_digest, expanded, read_text, sha256_file, walk
from build_tools.support.git import git, is_repository
from build_tools.support.ignored import ignorer

# The first day that a zip file can hold. Every file gets it, since CUDA's line information holds dates.
EPOCH = 315532800

_GIT_URL = re.compile(r"git\+(?P<url>\w+://[^/]*/[^@#]+)(@(?P<revision>[^#]+))?(#(?P<fragment>.*))?")
_LEFTOVERS = re.compile(
    r"build|dist|\.venv|\.tox|\.nox|(.*/)?([^/]+\.egg-info|[^/]+\+torch[^/]+\.whl|SHA256SUMS|build_extension[.\d]*log)"
)
_KINDS = "a requirement such as name==1.0, an sdist, a folder, or git+URL@REVISION"


def fetch_source(spec: str, store: Store, folder: Path) -> Origin:
    """Make `folder`, which then holds the source that the user named."""
    path = expanded(spec)
    if spec.startswith("git+"):
        if not (match := _GIT_URL.fullmatch(spec)):
            raise UsageError(
                "write a git address as git+https://HOST/PATH, with @REVISION and #subdirectory=DIR if need be."
            )
        subdirectory = parse_qs(match["fragment"] or "").get("subdirectory", [""])[0]
        return _from_git(match["url"], match["revision"] or "HEAD", subdirectory, folder)
    if path.is_dir():
        # pip would take the index's project of that name, and a wrong guess here runs a stranger's code.
        if not ("/" in spec or spec.startswith(".")):
            raise UsageError(f"{spec} is both a folder here and a name on an index. Write ./{spec} or {spec}==VERSION.")
        return _from_folder(path.resolve(), folder)
    return _from_sdist(path if path.is_file() else _download(spec, store), folder)


def fetch_again(origin: Origin, spec: str | None, store: Store, folder: Path) -> None:
    """Make `folder` as it was for a recorded build, from `spec` if that says where the source is now."""
    cure = "Name that source with --source."
    if spec:
        found = fetch_source(spec, store, folder)
    elif origin.git:
        found = _from_git(origin.git, origin.commit, origin.subdirectory, folder, origin.described)
    elif origin.sdist:
        try:
            name, version = parse_sdist_filename(origin.sdist)
            found = _from_sdist(store.fetch(LockedFile(name, str(version), origin.sdist, origin.digest)), folder)
        except (FetchError, InvalidSdistFilename) as error:
            raise UsageError(f"the wheel was built from {origin.sdist}, which cannot be had: {error}\n{cure}") from None
    else:
        raise UsageError(f"the wheel was built from a folder, and records only its hash. {cure}")
    if (found.digest, found.described) != (origin.digest, origin.described):
        was, now = (f"{each.digest} {each.described}".strip() for each in (origin, found))
        raise UsageError(f"the wheel was built from the source {was}, and this is {now}. {cure}")


def _download(spec: str, store: Store) -> Path:
    try:
        wanted = Requirement(spec)
    except InvalidRequirement:
        raise UsageError(f"{redacted(spec)} is no file or folder here, and no requirement. Name {_KINDS}.") from None
    if wanted.url or wanted.extras or wanted.marker or spec.endswith((".tar.gz", ".zip", ".whl")):
        raise UsageError(f"{redacted(spec)} is no file here, and more than a name and versions. Name {_KINDS}.")
    sdists = {file.version: file for file in list_files(wanted.name, store.client) if not file.tags and not file.yanked}
    if not (versions := list(wanted.specifier.filter(sdists))):
        others = ", ".join(map(str, sorted(sdists)[-5:])) or "no release"
        raise UsageError(
            f"the configured indexes have no sdist of {spec}, and have one of {others}. "
            f"Name another, its git address, or a folder as ./{wanted.name}."
        )
    return store.download(sdists[max(versions)])


def _from_sdist(sdist: Path, folder: Path) -> Origin:
    unpacked = folder.with_name("unpacked")
    if sdist.suffix == ".whl" or not (tarfile.is_tarfile(sdist) or zipfile.is_zipfile(sdist)):
        raise UsageError(f"{sdist.name} is not an sdist. Name {_KINDS}.")
    (untar if tarfile.is_tarfile(sdist) else unzip)(sdist, unpacked)
    tops = list(unpacked.glob("*"))
    if len(tops) != 1 or not tops[0].is_dir():
        raise UsageError(
            f"{sdist.name} does not hold just one folder, as an sdist does. Unpack it, and name the folder."
        )
    tops[0].rename(folder)
    settle(folder)
    return Origin(sha256_file(sdist), sdist=sdist.name)


def _from_git(url: str, revision: str, subdirectory: str, folder: Path, described: str = "") -> Origin:
    clone, cure = folder.with_name("clone"), "Check the address and the revision, and that git can reach them."
    public = re.sub(r"(?<=://)(?!git@)[^/]*@", "", url)
    log.info("Cloning %s", public)
    try:
        git(folder.parent, "clone", "--quiet", "--no-checkout", "--config=core.autocrlf=false", "--", url, clone)
    except ToolError as error:
        raise ToolError(f"{redacted(str(error))}\n{cure}") from None
    git(clone, "fetch", "--quiet", "--end-of-options", "origin", revision, success=(0, 128))  # as for refs/pull/N/head
    names = (f"{name}^{{commit}}" for name in (revision, "FETCH_HEAD"))
    found = (git(clone, "rev-parse", "--quiet", "--verify", "--end-of-options", name, success=(0, 1)) for name in names)
    if not (commit := next(filter(None, found), "").strip()):
        raise UsageError(f"{public} has no revision {revision}. Name a tag, a branch or a commit.")
    git(clone, "checkout", "--quiet", commit)
    if described and _describe(clone) != described:  # Tags were added since, and would change the version.
        later = [
            tag for tag in git(clone, "tag").split() if not re.fullmatch(rf"{re.escape(tag)}(-\d+-g\w+)?", described)
        ]
        git(clone, "tag", "--delete", "--", *later)
    git(clone, "submodule", "--quiet", "update", "--init", "--recursive", cure=cure)
    if not (clone / subdirectory).is_dir() or not (clone / subdirectory).resolve().is_relative_to(clone.resolve()):
        raise UsageError(f"{public} has no folder {subdirectory} at {revision}. Correct the subdirectory.")
    return replace(_from_folder(clone, folder), git=public, subdirectory=subdirectory)


def _from_folder(given: Path, folder: Path) -> Origin:
    """The build works on a copy, without what git ignores and what earlier builds left."""
    in_git = any(map(is_repository, (given, *given.parents)))
    tracked = git(given, "ls-files", "-z", "--recurse-submodules", success=(0, 128)).split("\0") if in_git else []
    kept = {*tracked, *(name.partition("/")[0] for name in tracked)}
    is_ignored = ignorer(given, _files_of_sdist(given), look_above=True)

    def is_wanted(path: str) -> bool:
        name = path.removeprefix("./")
        if path.endswith("/__pycache__") or (name not in kept and _LEFTOVERS.fullmatch(name)) or is_ignored(name):
            return False
        target = Path(os.path.realpath(given / name)) if (given / name).is_symlink() else given
        if given in target.parents and target.exists() and is_ignored(str(target.relative_to(given))):
            raise UsageError(f"{name} is a link to {target}, which git ignores. Ignore the link, or track both.")
        return True

    commit = described = ""
    if is_repository(given) and (commit := git(given, "rev-parse", "-q", "--verify", "HEAD", success=(0, 1)).strip()):
        described = _describe(given)
        git(given, "clone", "--quiet", "--shared", "--no-checkout", "--template=", ".", folder)
        git(folder, "reset", "--quiet", commit)
    files = {name: read_file(path) for name, path in walk_through_links(given, is_wanted, "./") if not path.is_dir()}
    folder.mkdir(exist_ok=True)
    for name, file in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(file.content)
        (folder / name).chmod(0o755 if file.executable else 0o644)
    settle(folder)
    digest = content_digest({name + "*" * file.executable: file.content for name, file in files.items()})
    return Origin(digest, commit=commit, described=described)


def _files_of_sdist(folder: Path) -> list[str]:
    """Those that an unpacked sdist came with. git would ignore its generated sources."""
    if not (folder / "PKG-INFO").is_file():
        return []
    listings = [*folder.glob("*.egg-info/SOURCES.txt"), *folder.glob("*/*.egg-info/SOURCES.txt")]
    return ["PKG-INFO", *(name for listing in listings for name in read_text(listing).splitlines())]


def _describe(repository: Path) -> str:
    return git(repository, "describe", "--tags", "--always", "--abbrev=40").strip()


def settle(folder: Path) -> None:
    for file in walk(folder):
        os.utime(file, (EPOCH, EPOCH), follow_symlinks=False)
