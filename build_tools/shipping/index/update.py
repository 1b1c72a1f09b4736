"""Adding wheels to an index, and pruning it. A page never names a file that is missing or incomplete."""

import hashlib
import logging
import re
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from pathlib import Path

from filelock import FileLock
from packaging.metadata import parse_email
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from build_tools.audit.archive import DamagedMemberError, open_wheel
from build_tools.audit.declared import record_text
from build_tools.descriptions.record import RECORD_SUFFIX
from build_tools.shipping.index.listing import Entry, Listing, write_root
from build_tools.shipping.provenance import BUNDLE_SUFFIX
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import atomic_write, copy, sha256_file

log = logging.getLogger(__name__)

# Files beside each wheel, which save a client from downloading it to learn what it is.
METADATA_SUFFIX = ".metadata"


@dataclass(frozen=True)
class _Wheel:
    path: Path
    project: str
    entry: Entry
    companions: dict[str, bytes]  # by suffix


def update_index(folder: Path, paths: Sequence[Path], max_age: timedelta | None = None) -> None:
    """Add all of the wheels or none. With `max_age`, then remove those that were added longer ago."""
    now, simple = datetime.now(timezone.utc), folder / "simple"
    wheels = [_read(path, now) for path in paths]
    simple.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / ".lock"):
        projects = {path.name for path in simple.glob("[!.]*") if path.is_dir()} | {each.project for each in wheels}
        listings = {name: _recovered(Listing.read(simple / name)) for name in sorted(projects)}
        for wheel in wheels:
            _enter(listings[wheel.project], wheel)
        for wheel in wheels:
            _store(listings[wheel.project].folder, wheel)
        for listing in listings.values():
            if max_age is not None:
                _prune(listing, now - max_age)
            listing.write()
            for file in list(listing.folder.iterdir()):
                is_abandoned = file.name.startswith(".") and file.suffix == ".part"
                if is_abandoned or "".join(file.name.rpartition(".whl")[:2]) in listing.pruned:
                    file.unlink()
        write_root(simple, list(listings))


def _recovered(listing: Listing) -> Listing:
    """Take in the wheels of a run that was killed before it wrote the pages."""
    for path in sorted(listing.folder.glob("*.whl")):
        if path.name not in listing.entries and path.name not in listing.pruned:
            wheel = _read(path, datetime.fromtimestamp(path.stat().st_mtime, timezone.utc))
            _enter(listing, wheel)
            _store(listing.folder, wheel)
    return listing


def _enter(listing: Listing, wheel: _Wheel) -> None:
    name, sha256 = wheel.entry.filename, wheel.entry.sha256
    if (known := listing.sha256_of(name)) not in (None, sha256):
        raise ToolError(
            f"{name} is taken by other bytes (sha256 {known}, and {wheel.path} has {sha256}).\n"
            "Nothing was added. Give this build a version of its own, or an index of its own."
        )
    listing.pruned.pop(name, None)
    listing.entries.setdefault(name, wheel.entry)


def _store(folder: Path, wheel: _Wheel) -> None:
    target = folder / wheel.entry.filename
    is_new = not target.exists()
    for suffix in (METADATA_SUFFIX, RECORD_SUFFIX, BUNDLE_SUFFIX):
        companion = Path(f"{target}{suffix}")
        if is_new:  # A killed run may have left those of other bytes.
            companion.unlink(missing_ok=True)
        # Signing again gives other bytes, so the first attestation stays like any other file.
        if suffix in wheel.companions and not companion.exists():
            with atomic_write(companion) as file:
                file.write(wheel.companions[suffix])
    if not is_new:
        log.info("%s is there already.", target.name)
        return
    copy(wheel.path, target)
    if sha256_file(target) != wheel.entry.sha256:
        target.unlink()
        raise ToolError(f"{wheel.path} changed while it was being added. Add it again once its build has ended.")
    log.info("Added %s", target.name)


def _prune(listing: Listing, oldest: datetime) -> None:
    """The newest wheel for each platform stays at any age, so that a quiet month does not empty the index."""
    by_age = sorted(listing.entries.values(), key=lambda entry: entry.version)
    newest = {parse_wheel_filename(entry.filename)[3]: entry for entry in by_age}.values()
    for entry in by_age:
        if entry.added < oldest and entry not in newest:
            listing.pruned[entry.filename] = listing.entries.pop(entry.filename).sha256
            log.info("Pruned %s", entry.filename)


def _read(path: Path, added: datetime) -> _Wheel:
    with open_wheel(path) as archive:
        try:
            project, version, _, _ = parse_wheel_filename(path.name)
            found = [each for each in archive.members if re.fullmatch(r"[^/]+\.dist-info/METADATA", each.filename)]
            if len(found) != 1:
                raise ValueError(f"it has {len(found)} METADATA files")
            companions = {METADATA_SUFFIX: archive.read(found[0])}
            metadata = parse_email(companions[METADATA_SUFFIX])[0]
            stated = metadata.get("name", ""), metadata.get("version", "")
            if (canonicalize_name(stated[0], validate=True), Version(stated[1])) != (project, version):
                raise ValueError(f"its METADATA is that of {' '.join(stated)}")
        except (ValueError, DamagedMemberError) as error:
            raise UsageError(f"no installer would take {path}: {error}. Add the wheel as it was built.") from None
        if record := record_text(archive):
            companions[RECORD_SUFFIX] = record[1]
    if (bundle := Path(f"{path}{BUNDLE_SUFFIX}")).is_file():
        companions[BUNDLE_SUFFIX] = bundle.read_bytes()
    metadata_sha256 = hashlib.sha256(companions[METADATA_SUFFIX]).hexdigest()
    python = metadata.get("requires_python")
    entry = Entry(path.name, sha256_file(path), path.stat().st_size, metadata_sha256, python, added)
    return _Wheel(path, project, entry, companions)
