"""Adding wheels to an index, and pruning it."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta, timezone
from pathlib import Path

from filelock import FileLock
from packaging.utils import is_normalized_name, parse_wheel_filename
from packaging.version import Version

from build_tools.shipping.index.listing import JSON_PAGE, Entry, Listing
from build_tools.shipping.index.pages import all_pages
from build_tools.shipping.index.staging import settle, staging
from build_tools.shipping.index.upload import Upload
from build_tools.support import disk
from build_tools.support.console import log
from build_tools.support.errors import UsageError
from build_tools.support.files import write_text


def update_index(root: Path, paths: Sequence[Path], max_age: timedelta | None = None) -> None:
    """Add all of the wheels or none. With `max_age`, also remove those that were added longer ago."""
    now, simple = datetime.now(timezone.utc), root / "simple"
    given = [Upload.read(path, now) for path in paths]
    simple.mkdir(parents=True, exist_ok=True)
    with FileLock(root / ".lock"):
        settle(root)
        projects = {path.name for path in simple.iterdir() if path.is_dir() and is_normalized_name(path.name)}
        listings = {name: Listing.read(simple / name) for name in projects}
        uploads = [*(each for name in projects for each in _without_page(simple / name)), *given]
        spared = {each.entry.filename for each in uploads}
        if max_age is not None:  # First, to make room. The new wheels may then leave more to prune.
            _prune(root, listings, now - max_age, spared)
        known = {name for listing in listings.values() for name in listing.entries}
        for each in uploads:
            if each.project not in listings:
                listings[each.project] = Listing(simple / each.project)
            listings[each.project].enter(each.entry)
        _publish(root, listings, uploads)
        for name in (each.entry.filename for each in given):
            log.info("%s is there already." if name in known else "Added %s", name)
        if max_age is not None:
            _prune(root, listings, now - max_age, spared)
        _sweep(listings.values())


def _without_page(folder: Path) -> list[Upload]:
    """The wheels of a project whose page was removed. Where there is one, it alone says what has been published."""
    found = []
    for path in [] if (folder / JSON_PAGE).exists() else sorted(folder.glob("*.whl")):
        try:
            found.append(Upload.read(path, datetime.fromtimestamp(path.stat().st_mtime, timezone.utc)))
        except UsageError as error:
            log.warning("Not listed, since %s", error)
    return found


def _publish(root: Path, listings: dict[str, Listing], uploads: Sequence[Upload] = ()) -> None:
    pages = all_pages(root, listings)
    try:
        with staging(root) as staged:
            for each in uploads:
                each.stage(root / "simple" / each.project, staged / "simple" / each.project)
            for path, text in pages.items():
                if not (path.is_file() and path.read_bytes() == text.encode()):
                    write_text(staged / path.relative_to(root), text)
    except OSError as error:
        error.filename = root if disk.is_full(error) else error.filename
        raise


def _prune(root: Path, listings: dict[str, Listing], oldest: datetime, spared: Collection[str]) -> None:
    names = []
    for listing in listings.values():
        for entry in _superseded(listing.entries.values()):
            if entry.upload_time < oldest and entry.filename not in spared:
                listing.pruned[entry.filename] = listing.entries.pop(entry.filename).hashes.sha256
                names.append(entry.filename)
    if not names:
        return
    try:
        _publish(root, listings)
    except OSError as error:
        if not disk.is_full(error):
            raise
        _sweep(listings.values())  # Only here does a page name a missing file, for as long as it takes to write it.
        _publish(root, listings)
    _sweep(listings.values())
    for name in names:
        log.info("Pruned %s", name)


def _superseded(entries: Collection[Entry]) -> list[Entry]:
    """All but the newest for each Python, platform, torch and CUDA, so that a quiet month leaves nobody without one."""

    def age(entry: Entry) -> tuple[object, ...]:
        _, version, build, _ = parse_wheel_filename(entry.filename)
        return Version(version.public), entry.upload_time, version, build

    def audience(entry: Entry) -> tuple[object, ...]:
        return parse_wheel_filename(entry.filename)[3], entry.requires_python, entry.needs

    by_age = sorted(entries, key=age)
    newest = set({audience(entry): entry.filename for entry in by_age}.values())
    return [entry for entry in by_age if entry.filename not in newest]


def _sweep(listings: Collection[Listing]) -> None:
    for listing in listings:
        for file in list(listing.folder.glob("*.whl*")):
            if "".join(file.name.rpartition(".whl")[:2]) in listing.pruned or file.match(".*.part"):
                file.unlink()
