"""Whether a wheel's binaries will find what they need once it is installed, and which tag that earns."""

import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from build_tools.audit import manylinux
from build_tools.audit.binary import ORIGIN, TORCH_LIBRARY, UNSTABLE_TORCH, Binary
from build_tools.audit.report import Report, several, some


def check_linking(binaries: Mapping[str, Binary], report: Report) -> None:
    shipped: dict[str, list[str]] = {}
    for name, binary in binaries.items():
        for alias in {posixpath.basename(name), binary.soname}:
            shipped.setdefault(alias, []).append(name)
    _check_reach(binaries, shipped, report)
    for name, binary in binaries.items():
        for needed in binary.needed:
            if needed not in shipped and not manylinux.is_system_library(needed):
                report.missing_libraries.setdefault(needed, []).append(name)
        # torch's own wheel may use its own ABI.
        if "libc10.so" not in shipped and (symbols := sorted(filter(UNSTABLE_TORCH.match, binary.undefined))):
            report.unstable_torch_symbols[name] = symbols
            message = f"{name} works with one torch release only: it uses {some(symbols)}."
            report.warn("torch-abi", message, [name], "torch's C++ symbols tie a binary to one torch release")
    for needed, users in report.missing_libraries.items():
        # torch has loaded its own libraries by the time that it loads an extension.
        if not TORCH_LIBRARY.fullmatch(needed):
            source = "The GPU driver" if needed.startswith(("libcuda.", "libnvidia-")) else "Another package"
            message = f"{needed} is needed by {some(users)} but not shipped. {source} must supply it."
            report.warn("libraries", message, users, "a library that is listed above is needed but not shipped")
    if binaries:
        _check_tags(binaries, shipped, report)
    for name, binary in binaries.items():
        if search_paths := binary.rpath + binary.runpath:
            report.search_paths[name] = search_paths
        if outside := [path for path in search_paths if not ORIGIN.match(path)]:
            message = f"{name} looks for libraries outside the installation, in {some(map(repr, outside))}."
            report.warn("rpath", message, [name], "a search path leads outside the installation")


def _check_tags(binaries: Mapping[str, Binary], shipped: Mapping[str, Sequence[str]], report: Report) -> None:
    machines = sorted({str(binary.machine) for binary in binaries.values()})
    machine = next((each for each in machines if report.declared_tags[0].endswith(each)), machines[0])
    if foreign := [name for name, binary in binaries.items() if binary.machine != machine]:
        message = f"It holds binaries for several processors: {', '.join(machines)}. Not {machine}: {several(foreign)}."
        report.warn("tag", message, foreign)

    def real_tag(*users: Binary) -> str:
        needs = {name: set[str]() for each in users for name in each.needed if name not in shipped}
        for name, version in (pair for each in users for pair in each.needed_versions if pair[0] in needs):
            needs[name].add(version)
        return manylinux.real_tag(machine, needs, {name for each in users for name in each.undefined})

    report.real_tag = real_tag(*binaries.values())
    for tag in report.declared_tags:
        if not manylinux.is_true(tag, report.real_tag):
            causes = [name for name, binary in binaries.items() if not manylinux.is_true(tag, real_tag(binary))]
            message = f"It is tagged {tag}, but its binaries need {report.real_tag}, because of {several(causes)}."
            report.error("tag", message, causes)


def _check_reach(binaries: Mapping[str, Binary], shipped: Mapping[str, Sequence[str]], report: Report) -> None:
    searched = {
        name: _in_any_python(binary.folders(filter(ORIGIN.match, binary.rpath + binary.runpath)))
        for name, binary in binaries.items()
    }
    # A library may be loaded by another binary, whose search path then serves. A program has only its own.
    by_any = {folder for folders in searched.values() for folder in folders}
    stranded: dict[str, list[str]] = {}
    for name, binary in binaries.items():
        for needed in (each for each in binary.needed if each in shipped and not manylinux.is_system_library(each)):
            places = _in_any_python(binaries[copy].path.parent for copy in shipped[needed])
            if places.isdisjoint(searched[name] if binary.is_program else by_any):
                stranded.setdefault(needed, []).append(name)
    for needed, users in stranded.items():
        report.warn(
            "libraries",
            f"{needed} is needed by {some(users)} and shipped as {some(shipped[needed])}, where no search path leads "
            "once the wheel is installed. Something must load it first, or the RPATH must be corrected.",
            users,
            "a shipped library lies where no search path leads",
        )


def _in_any_python(folders: Iterable[Path]) -> set[str]:
    return {re.sub(r"/python3\.\d+t?\b", "/python3", str(folder)) for folder in folders}
