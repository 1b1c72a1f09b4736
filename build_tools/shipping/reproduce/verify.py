"""The two ways to prove a build: make it twice, or remake a wheel that someone else made.

Each returns the hashes that both builds have, by file name. Files that differ go to `evidence`, and fail the proof.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from pathlib import Path

from build_tools.audit.declared import record_of
from build_tools.audit.report import printable
from build_tools.descriptions.project import Project
from build_tools.descriptions.record import Record, Source
from build_tools.descriptions.target import X86
from build_tools.making.extension.build import rebuild_extension
from build_tools.making.extension.log_file import LOG_FILE
from build_tools.making.wheel.build import build_wheel, start_build
from build_tools.making.wheel.options import BuildOptions
from build_tools.making.wheel.release import has_own_tools, tool_release
from build_tools.making.wheel.sdist import build_sdist
from build_tools.making.wheel.tree import read_tree
from build_tools.shipping.history import export
from build_tools.shipping.reproduce.compare import compare
from build_tools.shipping.reproduce.rebuild import rebuild
from build_tools.support import machine
from build_tools.support.cache import Cache
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import copy, sha256_file
from build_tools.support.process import run

_DIFFERENCES_SHOWN = 30


def build_twice(project: Project, options: BuildOptions, evidence: Path) -> dict[str, str]:
    """Build the checkout as usual, then its sdist under changed conditions."""
    if options.toolchain != "pinned":
        raise UsageError("Only the pinned toolchain reproduces. Unset ENGINE_TOOLCHAIN.")
    with _workspace() as (first, tree):
        sdist = _unpack_sdist(project, first, tree)
        wheel = build_wheel(start_build(project, replace(options, remote_storage=None)), first)
        return _require_same(list(zip((wheel, sdist), rebuild(tree, wheel), strict=True)), evidence)


def rebuild_wheel(wheel: Path, project: Callable[[], Project], source: str | None, evidence: Path) -> dict[str, str]:
    """Build what the wheel's record names, with nothing compiled before."""
    record = record_of(wheel)
    if not record.reproducible:
        raise UsageError(f"{wheel} was built with its machine's own compiler. Only ENGINE_TOOLCHAIN=pinned reproduces.")
    if (host := record.toolchain.get("host", X86)) != machine.processor():
        raise UsageError(f"{wheel} was built on {host}, whose compilers do not run here. Reproduce it on {host}.")
    with _workspace() as (_, tree):
        make = _maker(record, wheel, project, source, tree, evidence)
        advice = "" if has_own_tools(tree) else _another_release(record)
        if advice:
            log.warning("%s", advice)
        return _require_same([(wheel, make())], evidence, advice)


def _maker(
    record: Record, wheel: Path, project: Callable[[], Project], source: str | None, tree: Path, evidence: Path
) -> Callable[[], Path]:
    """An extension comes from where it did, or from `source`. Declared libraries come from the project's history."""
    if record.extension:
        return partial(rebuild_extension, record.extension, source, tree, evidence / LOG_FILE)
    if source is not None:
        raise UsageError("only a wheel of build_extension takes its source from elsewhere. Leave out --source.")
    _check_out(project(), record.source, tree.with_name("sdist"), tree)
    return lambda: rebuild(tree, wheel)[0]


def _check_out(project: Project, source: Source, scratch: Path, tree: Path) -> None:
    # The checkout itself is the only source that there can be for a wheel of uncommitted work, or of an sdist.
    if replace(read_tree(project).source, timestamp=source.timestamp) == source:
        _unpack_sdist(project, scratch, tree)
    elif source.commit is None or source.dirty:
        raise UsageError(
            f"Version {source.version} was built from files that no commit holds, and this checkout is not "
            "those files. Reproduce it in the folder that built it, or commit and build again."
        )
    else:
        export(project.root, source.commit, tree, tree.with_name("repositories"))


def _another_release(record: Record) -> str:
    if record.tool == tool_release():
        return ""
    made_by = printable(f"pinion-build {record.tool}") if record.tool else "an earlier release of pinion-build"
    return f"The wheel was made by {made_by}, and this is {tool_release()}. Only that release gives the same bytes."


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


def _require_same(pairs: list[tuple[Path, Path]], evidence: Path, advice: str = "") -> dict[str, str]:
    """`advice` names a likely cause of differences."""
    hashes, found = {first.name: sha256_file(first) for first, _ in pairs}, list[object]()
    for first, second in pairs:
        if sha256_file(second) != hashes[first.name]:
            found += compare(first, second) if second.suffix == ".whl" else [f"{first.name}: the sdists differ"]
            copy(first, evidence / "first" / first.name)
            copy(second, evidence / "second" / second.name)
    if found:
        print(*(printable(str(each)) for each in found[:_DIFFERENCES_SHOWN]), sep="\n")
        raise ToolError(f"The two builds differ in {len(found)} places. Both are kept in {evidence}.\n{advice}".strip())
    return hashes
