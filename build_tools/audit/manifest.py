"""A wheel's account of itself, its RECORD and WHEEL files, held against its members."""

import base64
import csv
import hashlib
import io
import re
from collections import Counter
from collections.abc import Mapping
from zipfile import ZipInfo

from build_tools.audit.archive import Archive, DamagedMemberError, name_problem
from build_tools.audit.report import Report, several
from build_tools.audit.scan import Scan

# The wheel specification asks for sha256 or better.
_ALGORITHMS = {"sha256", "sha384", "sha512", "sha3_256", "sha3_384", "sha3_512", "blake2b", "blake2s"}


def check_manifest(archive: Archive, tags: set[str], scans: Mapping[str, Scan], report: Report) -> str:
    """Check the members' names and the .dist-info folder, and return the name of that."""
    for entry in archive.entries:
        if problem := name_problem(entry):
            report.error("archive", f"{entry.orig_filename}: {problem}.", [entry.orig_filename])
    for name, count in Counter(member.filename for member in archive.members).items():
        if count > 1:
            message = f"{name} is in the archive {count} times, and installers differ on which wins."
            report.error("archive", message, [name])
    folders = {match[1] for member in archive.members if (match := re.match(r"([^/]+\.dist-info)/", member.filename))}
    if len(folders) != 1:
        found = several(sorted(folders)) or "none"
        report.error("record", f"A wheel has exactly one .dist-info folder, and this has {found}.", sorted(folders))
        return ""
    dist_info = folders.pop()
    _text(archive, f"{dist_info}/METADATA", report)
    if (wheel := _text(archive, f"{dist_info}/WHEEL", report)) is not None:
        stated = {tag.lower() for tag in re.findall(r"^Tag: *(\S+)", wheel, re.MULTILINE)}
        if stated != tags:
            report.warn("tag", f"WHEEL states the tags {' '.join(sorted(stated))}, and the file's name states others.")
    if (record := _text(archive, where := f"{dist_info}/RECORD", report)) is not None:
        _check_record(archive, where, record, scans, report)
    return dist_info


def _check_record(archive: Archive, where: str, text: str, scans: Mapping[str, Scan], report: Report) -> None:
    """Every member is listed with its true hash and size, and nothing else is."""
    try:
        rows = [row for row in csv.reader(io.StringIO(text, newline="")) if row]
        listed = {name: (digest, size) for name, digest, size in rows}
    except (csv.Error, ValueError):
        report.error("record", f"{where} is not a table of name, hash and size.", [where])
        return
    if twice := sorted({name for name, *row in rows if listed[name] != tuple(row)}):
        report.error("record", f"RECORD lists {several(twice)} twice, with different hashes or sizes.", twice)
    for name in listed:
        if name not in scans and not name.endswith("/"):
            report.error("record", f"{name} is listed in RECORD but is not in the wheel.", [name])
    for name, member in {member.filename: member for member in archive.members}.items():
        if name in (where, f"{where}.jws", f"{where}.p7s"):
            continue
        if name not in listed:
            report.error("record", f"{name} is not listed in RECORD.", [name])
            continue
        (algorithm, _, digest), size = listed[name][0].partition("="), listed[name][1]
        if algorithm not in _ALGORITHMS:
            report.error("record", f"{name} has no hash in RECORD that is sha256 or better.", [name])
        elif digest != _digest(archive, member, algorithm, scans[name]) or size not in {"", str(scans[name].size)}:
            report.error("record", f"{name} does not match its hash or size in RECORD.", [name])


def _digest(archive: Archive, member: ZipInfo, algorithm: str, scan: Scan) -> str:
    """As RECORD writes it. A member that does not unpack has none."""
    digest = bytes.fromhex(scan.sha256)
    if digest and algorithm != "sha256":
        other = hashlib.new(algorithm)
        for chunk in archive.chunks(member):
            other.update(chunk)
        digest = other.digest()
    return base64.urlsafe_b64encode(digest).rstrip(b"=").decode()


def _text(archive: Archive, name: str, report: Report) -> str | None:
    try:
        if member := archive.find(re.escape(name)):
            return archive.read(member).decode(errors="replace")
        report.error("record", f"{name} is missing.", [name])
    except DamagedMemberError as error:
        report.error("record", f"{name}: {error}.", [name])
    return None
