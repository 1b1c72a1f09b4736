"""Which library takes which source, and which headers a source may read."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from pathlib import PurePosixPath

from build_tools.descriptions.libraries import SOURCE_FOLDER, Library
from build_tools.support.console import log
from build_tools.support.errors import UsageError
from build_tools.support.files import content_digest, matches

_CXX, _CUDA = (".cpp", ".cc", ".cxx", ".c++"), (".cu",)
_OTHER_LANGUAGES = (".c", ".s", ".asm", ".ptx", ".hip", ".f", ".f90", ".rs")


def assign_sources(libraries: Sequence[Library], names: Collection[str]) -> dict[Library, list[str]]:
    """Each library's sources. A source that none takes or excludes is an error, whatever is being built."""
    sources = sorted(name for name in names if _suffix(name) in (*_CXX, *_CUDA, *_OTHER_LANGUAGES))
    taken = {library: _sources_of(library, sources, names) for library in libraries}
    # An exclude such as **/test_*.cpp speaks only of its own library's sources.
    patterns = [
        each
        for library in libraries
        for each in (*library.sources, *library.exclude)
        if each[0] != "*" or each in library.sources
    ]
    if strays := [name for name in sources if matches(name, [SOURCE_FOLDER]) and not matches(name, patterns)]:
        raise UsageError(
            f"no library takes {', '.join(strays)}. Move it into a library's folder, or name it in the sources or "
            "the exclude of one in [tool.pinion.libraries] of pyproject.toml."
        )
    return taken


def _sources_of(library: Library, sources: Sequence[str], names: Collection[str]) -> list[str]:
    taken = [name for name in sources if matches(name, library.sources) and not matches(name, library.exclude)]
    for key, patterns, found in (("sources", library.sources, taken), ("include-dirs", library.include_dirs, names)):
        if empty := [pattern for pattern in patterns if not any(matches(name, [pattern]) for name in found)]:
            raise UsageError(
                f"{library.key}.{key} names {empty[0]!r}, which holds nothing to compile or include, or only files "
                "that git ignores. Correct pyproject.toml, or restore the files."
            )
    for name in taken:
        if PurePosixPath(name).suffix not in (*_CXX, *(_CUDA if library.cuda else ())):
            kinds = ", ".join((*_CXX, *(_CUDA if library.cuda else ())))
            raise UsageError(f"{library.key} takes {name}, and compiles only {kinds}. Move, rename or exclude it.")
    idle = [pattern for pattern in library.exclude if not any(matches(name, [pattern]) for name in sources)]
    idle += [each.sources[0] for each in library.overrides if not any(matches(name, each.sources) for name in taken)]
    for pattern in idle:
        log.warning("Warning: %s has an exclude or override for %s, which matches no source.", library.key, pattern)
    return taken


def reach(source: str, files: Mapping[str, bytes], flags: Sequence[str] = ()) -> str:
    """A digest of the file and of all that it or its flags could include, whatever `#if` stands in the way."""
    forced = [name for name in files if any(name.rpartition("/")[2] in flag for flag in flags)]
    reached = {name: files[name] for name in (source, *forced)}
    for name in (queue := list(reached)):
        for line in re.findall(rb"(?m)^[^!-~\n]*#[ \t]*include(.*)", files[name]):
            # Only the path after any `./` or `../` is certain. Where a macro names the header, it could be any.
            header = re.match(rb'\s*["<](?:.*[./]/)?([^">]+)[">]', line.partition(b"//")[0].partition(b"/*")[0])
            ending = f"/{os.fsdecode(header[1])}" if header else ""
            found = [other for other in files if other.endswith(ending) and other not in reached]
            reached |= {other: files[other] for other in found}
            queue += found
    return content_digest(reached)


def _suffix(name: str) -> str:
    return PurePosixPath(name).suffix.lower()
