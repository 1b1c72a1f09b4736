"""Whether a wheel's binaries will find what they need once it is installed, and which tag that earns."""

import posixpath
import re
from collections.abc import Mapping, Sequence

from build_tools.audit import manylinux
from build_tools.audit.report import Report, several, some
from build_tools.audit.scan import Library

TORCH_LIBRARY = re.compile(r"lib(c10|torch|shm)\w*\.so")
ORIGIN = re.compile(r"\$(ORIGIN|\{ORIGIN\})(?=/|$)")
# Where an installer puts the members of NAME.data/KEY/, under an environment's prefix.
_SITE_PACKAGES = "lib/python3/site-packages"
_SCHEME = {"scripts": "bin", "data": ".", "headers": "include/site/python3/name"}


def check_linking(libraries: Mapping[str, Library], report: Report) -> None:
    shipped: dict[str | None, list[str]] = {}
    for name, library in libraries.items():
        for alias in {posixpath.basename(name), library.soname}:
            shipped.setdefault(alias, []).append(name)
    _check_reach(libraries, shipped, report)
    system_needs: dict[str, dict[str, list[str]]] = {name: {} for name in libraries}
    for name, library in libraries.items():
        for needed in library.needed:
            if needed in shipped:
                continue
            if manylinux.is_system_library(needed):
                system_needs[name][needed] = library.needed_versions.get(needed, [])
            else:
                report.missing_libraries.setdefault(needed, []).append(name)
        if library.unstable_torch_symbols and "libc10.so" not in shipped:  # torch's own wheel may use its own ABI.
            symbols = report.unstable_torch_symbols[name] = library.unstable_torch_symbols
            message = f"{name} works with one torch release only: it uses {some(symbols)}."
            report.warn("torch-abi", message, [name], "torch's C++ symbols tie a binary to one torch release")
    for needed, users in report.missing_libraries.items():
        # torch has loaded its own libraries by the time that it loads an extension.
        if not TORCH_LIBRARY.fullmatch(needed):
            source = "The GPU driver" if needed.startswith(("libcuda.", "libnvidia-")) else "Another package"
            message = f"{needed} is needed by {some(users)} but not shipped. {source} must supply it."
            report.warn("libraries", message, users, "a library that is listed above is needed but not shipped")
    _check_tags(libraries, system_needs, report)


def _check_tags(
    libraries: Mapping[str, Library], system_needs: Mapping[str, Mapping[str, list[str]]], report: Report
) -> None:
    machines = sorted({library.machine for library in libraries.values()})
    if not machines:
        return
    machine = next((each for each in machines if report.declared_tags[0].endswith(each)), machines[0])
    if len(machines) > 1:
        foreign = [name for name, library in libraries.items() if library.machine != machine]
        message = f"It holds binaries for several processors: {', '.join(machines)}. Not {machine}: {several(foreign)}."
        report.warn("tag", message, foreign)
    needs: dict[str, set[str]] = {}
    for needed, versions in (pair for each in system_needs.values() for pair in each.items()):
        needs.setdefault(needed, set()).update(versions)
    symbols_used = {symbol for library in libraries.values() for symbol in library.restricted_symbols}
    report.real_tag = manylinux.real_tag(machine, needs, symbols_used)
    own_tags = {
        name: manylinux.real_tag(machine, system_needs[name], library.restricted_symbols)
        for name, library in libraries.items()
    }
    for tag in report.declared_tags:
        if not manylinux.is_true(tag, report.real_tag):
            causes = [name for name, own in own_tags.items() if not manylinux.is_true(tag, own)]
            message = f"It is tagged {tag}, but its binaries need {report.real_tag}, because of {several(causes)}."
            report.error("tag", message, causes)


def check_search_paths(libraries: Mapping[str, Library], report: Report) -> None:
    for name, library in libraries.items():
        if library.search_paths:
            report.search_paths[name] = library.search_paths
        if outside := [path for path in library.search_paths if not ORIGIN.match(path)]:
            message = f"{name} looks for libraries outside the installation, in {some(map(repr, outside))}."
            report.warn("rpath", message, [name], "a search path leads outside the installation")


def _check_reach(libraries: Mapping[str, Library], shipped: Mapping[str | None, Sequence[str]], report: Report) -> None:
    searched = {name: _searched_folders(name, library) for name, library in libraries.items()}
    # A library may be loaded by another binary, whose search path then serves. A program has only its own.
    by_any = {folder for folders in searched.values() for folder in folders}
    stranded: dict[str, list[str]] = {}
    for name, library in libraries.items():
        folders = searched[name] if library.is_program else by_any
        for needed in library.needed:
            copies = [] if manylinux.is_system_library(needed) else shipped.get(needed, [])
            if copies and not any(_installed_folder(copy) in folders for copy in copies):
                stranded.setdefault(needed, []).append(name)
    for needed, users in stranded.items():
        report.warn(
            "libraries",
            f"{needed} is needed by {some(users)} and shipped as {some(shipped[needed])}, where no search path leads "
            "once the wheel is installed. Something must load it first, or the RPATH must be corrected.",
            users,
            "a shipped library lies where no search path leads",
        )


def _searched_folders(name: str, library: Library) -> set[str]:
    relative = (ORIGIN.sub(".", path, count=1) for path in library.search_paths if ORIGIN.match(path))
    return {_normal(f"{_installed_folder(name)}/{path}") for path in relative}


def _installed_folder(member: str) -> str:
    if data := re.fullmatch(r"[^/]+\.data/([^/]+)/(.*)", member):
        return _normal(posixpath.dirname(f"{_SCHEME.get(data[1], _SITE_PACKAGES)}/{data[2]}"))
    return _normal(posixpath.dirname(f"{_SITE_PACKAGES}/{member}"))


def _normal(path: str) -> str:
    return re.sub(r"/python3\.\d+t?\b", "/python3", posixpath.normpath(path))
