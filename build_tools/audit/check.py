"""Audit any wheel."""

import os
import posixpath
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from packaging.utils import InvalidWheelFilename, parse_wheel_filename

from build_tools.audit import declared
from build_tools.audit.against import check_against
from build_tools.audit.archive import open_wheel
from build_tools.audit.binary import Binary
from build_tools.audit.linking import check_linking
from build_tools.audit.manifest import check_manifest
from build_tools.audit.report import MEGABYTE, GpuCode, MemberSize, Report, megabytes, several, some
from build_tools.audit.scan import PATH, Memo, Scan, scan
from build_tools.descriptions.host import Host
from build_tools.descriptions.record import SIZE_LIMIT, Bundled, Record
from build_tools.support.errors import UsageError

_BUILD_PATH = re.compile(r"/(home|root|Users)/.*|/(?!usr/(include|lib)/).*\.(c|cc|cpp|cxx|cu|cuh|h|hpp|inl|f|f90|rs)")


def check_wheel(
    path: Path,
    *,
    size_limit: int | None = None,
    private_paths: Sequence[Path] = (),
    memo: Memo | None = None,
    against: Host | None = None,
) -> Report:
    """Audit the wheel at `path`. A mention of one of `private_paths` in it is an error."""
    with open_wheel(path) as archive:
        try:
            tags = parse_wheel_filename(path.name)[3]
        except InvalidWheelFilename as error:
            raise UsageError(f"{error}. A wheel's name states its tags, so give the file its original name.") from None
        stored = declared.record_text(archive)
        record = Record.parse(stored[1], stored[0]) if stored else None
        usual_limit = (record.size_limit if record else SIZE_LIMIT) * MEGABYTE
        largest = sorted(archive.members, key=lambda member: -member.compress_size)[:5]
        report = Report(
            wheel=path.name,
            size=archive.size,
            size_limit=usual_limit if size_limit is None else size_limit,
            largest_members=[MemberSize(each.filename, each.compress_size, each.file_size) for each in largest],
            declared_tags=sorted({tag.platform for tag in tags}),
            declared_architectures=declared.architectures(archive, record),
        )
        scans = scan(archive, against, memo)
        for name, each in scans.items():
            if each.damage:
                report.error("damage", f"{name}: {each.damage}.", [name])
        dist_info = check_manifest(archive, {str(tag) for tag in tags}, scans, report)
        binaries = {name: each.binary for name, each in scans.items() if each.binary}
        if against:
            check_against(declared.metadata(archive), dist_info, tags, binaries, against, report)

    if report.size > report.size_limit:
        # An index's limit has no bearing on whether a wheel loads.
        add = report.warn if against and size_limit is None else report.error
        sizes = f"It has {megabytes(report.size)}, and the limit is {megabytes(report.size_limit)}."
        names = [member.filename for member in largest]
        add("size", f"{sizes} Its largest members are {', '.join(names[:3])}.", names)
    check_linking(binaries, report)
    _check_build_paths(scans, private_paths, report)
    folder, bundled = (posixpath.dirname(stored[0]), record.bundled) if stored and record else ("", {})
    _check_gpu_code(binaries, {f"{folder}/{library.file}" for library in bundled.values()}, report)
    for check, library in bundled.items():
        _check_bundled(check, f"{folder}/{library.file}", scans, library, report)
    return report


def _check_build_paths(scans: Mapping[str, Scan], private_paths: Sequence[Path], report: Report) -> None:
    # The scan ends a path at a space or other rare character, so the folders sought are cut in the same way.
    roots = [(match[0].decode() if (match := PATH.match(os.fsencode(each))) else str(each)) for each in private_paths]
    for name, each in scans.items():
        private = [path for path in each.paths if any(f"{path}/".startswith(f"{root}/") for root in roots)]
        leaked = private or (list(filter(_BUILD_PATH.fullmatch, each.paths)) if each.binary else [])
        if leaked:
            report.build_paths[name] = leaked
            message = f"{name} names paths of the machine that built it: {some(leaked)}."
            if private:
                report.error("build-path", message, [name])
            else:
                report.warn("build-path", message, [name], "a binary names paths of the machine that built it")


def _check_gpu_code(binaries: Mapping[str, Binary], bundled: set[str], report: Report) -> None:
    for name, binary in binaries.items():
        if binary.cuda_major:
            report.cuda_major[name] = binary.cuda_major
        if binary.machine_code or binary.ptx:
            report.embedded_architectures[name] = GpuCode([*map(str, binary.machine_code)], [*map(str, binary.ptx)])
    if (claimed := report.declared_architectures) is None:
        return
    kernels = {name: code for name, code in report.embedded_architectures.items() if name not in bundled}
    holders = list(kernels or binaries)
    for kind, claims, held in (
        ("machine code", claimed.machine_code, [name for code in kernels.values() for name in code.machine_code]),
        ("PTX", claimed.ptx, [name for code in kernels.values() for name in code.ptx]),
    ):
        if absent := _without(claims, held):
            message = f"It declares {kind} for {' '.join(absent)} and holds none in {several(holders) or 'any member'}."
            report.error("architectures", message, holders)
        if extra := _without(held, claims):
            report.warn("architectures", f"It holds {kind} for {' '.join(extra)}, which it does not declare.", holders)


def _check_bundled(check: str, name: str, scans: Mapping[str, Scan], recorded: Bundled, report: Report) -> None:
    if (found := scans.get(name)) is None or found.binary is None or found.sha256 != recorded.sha256:
        report.error(check, f"{name} is missing, or is not the library that the build record describes.", [name])
        return
    claims, held = recorded.architectures, [*map(str, found.binary.machine_code)]
    if _without(claims, held) or _without(held, claims):
        report.error(check, f"{name} is recorded as holding {' '.join(claims)}, and holds {' '.join(held)}.", [name])


def _without(architectures: Iterable[str], others: Iterable[str]) -> list[str]:
    """The difference, where 9.0 and 9.0a count as one."""
    known = {name.rstrip("af") for name in others}
    return list(dict.fromkeys(name for name in architectures if name.rstrip("af") not in known))
