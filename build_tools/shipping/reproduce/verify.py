"""The two ways to prove a build: make it twice, or remake a wheel that someone else made."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

from build_tools.audit.archive import open_wheel
from build_tools.audit.declared import record_text
from build_tools.descriptions.project import Project
from build_tools.making.extension.build import LOG_FILE, rebuild_extension
from build_tools.making.extension.recipe import Recipe
from build_tools.making.wheel.build import build_wheel, start_build
from build_tools.making.wheel.options import BuildOptions
from build_tools.making.wheel.sdist import build_sdist
from build_tools.making.wheel.source import identify
from build_tools.making.wheel.tree import read_tree
from build_tools.shipping.reproduce.compare import differences
from build_tools.shipping.reproduce.origin import export, source_of
from build_tools.shipping.reproduce.rebuild import rebuild
from build_tools.support.cache import Cache
from build_tools.support.errors import UsageError
from build_tools.support.files import copy, sha256_file
from build_tools.support.process import run


@dataclass(frozen=True)
class Verdict:
    """`hashes` holds the first build's, by file name. No `differences` means that the second has the same."""

    hashes: dict[str, str]
    differences: list[str]


def build_twice(project: Project, options: BuildOptions, evidence: Path) -> Verdict:
    """Build the checkout as usual, then its sdist under changed conditions. Files that differ go to `evidence`."""
    if options.toolchain != "pinned":
        raise UsageError("Only the pinned toolchain reproduces. Unset ENGINE_TOOLCHAIN.")
    with _workspace() as (first, tree):
        sdist = _unpack_sdist(project, first, tree)
        wheel = build_wheel(start_build(project, replace(options, remote_storage=None)), first)
        return _judge(list(zip((wheel, sdist), rebuild(tree, _record(wheel)), strict=True)), evidence)


def rebuild_wheel(project: Project, wheel: Path, evidence: Path) -> Verdict:
    """Build what the record in `wheel` names under changed conditions. Files that differ go to `evidence`."""
    source = source_of(wheel)
    with _workspace() as (first, tree):
        # The checkout itself is the only source that there can be for a wheel of uncommitted work, or of an sdist.
        if replace(identify(project, read_tree(project)), timestamp=source.timestamp) == source:
            _unpack_sdist(project, first, tree)
        else:
            export(source, project.root, tree)
        return _judge([(wheel, rebuild(tree, _record(wheel))[0])], evidence)


def rebuild_extension_wheel(wheel: Path, recipe: Recipe, source: str | None, evidence: Path) -> Verdict:
    """Build what the recipe of another project's wheel names, in another folder and with nothing compiled before."""
    with Cache.from_environment().scratch() as scratch:
        return _judge([(wheel, rebuild_extension(recipe, source, scratch, evidence / LOG_FILE))], evidence)


def _record(wheel: Path) -> bytes:
    with open_wheel(wheel) as archive:
        return (record_text(archive) or ("", b""))[1]


@contextmanager
def _workspace() -> Iterator[tuple[Path, Path]]:
    """A folder for the first build's files, and an empty one for the second build's source."""
    with Cache.from_environment().scratch() as scratch:
        tree = scratch / "a second plàce" / "source"
        tree.mkdir(parents=True)
        yield scratch / "first", tree


def _unpack_sdist(project: Project, out: Path, tree: Path) -> Path:
    sdist = build_sdist(project, out)
    run(["tar", "--extract", "--strip-components=1", "--touch", "--file", sdist], cwd=tree)
    return sdist


def _judge(pairs: list[tuple[Path, Path]], evidence: Path) -> Verdict:
    verdict = Verdict({first.name: sha256_file(first) for first, _ in pairs}, [])
    for first, second in pairs:
        if sha256_file(second) != verdict.hashes[first.name]:
            is_wheel = second.suffix == ".whl"
            verdict.differences.extend(differences(first, second) if is_wheel else [f"{first.name}: the sdists differ"])
            copy(first, evidence / "first" / first.name)
            copy(second, evidence / "second" / second.name)
    return verdict
