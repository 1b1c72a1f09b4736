"""The pages that installers read (PEPs 503, 658, 691 and 700): those of DIR/simple/, and those of each channel."""

from collections.abc import Iterable, Mapping, Sequence
from html import escape
from pathlib import Path

from msgspec import to_builtins
from msgspec.structs import replace

from build_tools.shipping.index.channels import Channel
from build_tools.shipping.index.front_page import front_page
from build_tools.shipping.index.listing import FORMAT_VERSION, JSON_PAGE, Entry, Listing
from build_tools.support.files import to_json

HTML_PAGE = "index.html"

_API_VERSION = "1.1"
# The standard leaves the keys that start with an underscore to the index.
_META = {"api-version": _API_VERSION, "_format_version": FORMAT_VERSION}


def all_pages(root: Path, listings: Mapping[str, Listing]) -> dict[Path, str]:
    """Every wheel lies in DIR/simple/NAME/, whichever pages list it."""
    wheels = {name: each.in_order() for name, each in sorted(listings.items()) if each.entries or each.pruned}
    offers: dict[Channel | None, dict[str, list[Entry]]] = {None: {}}
    pages = _root(root / "simple", wheels)
    for name, entries in wheels.items():
        offers[None][name] = shown = _for_any_torch(entries)
        hidden = {entry.filename for entry in entries} - {entry.filename for entry in shown}
        stored = {"_pruned": listings[name].pruned, "_in_channels": [e for e in entries if e.filename in hidden]}
        pages |= _project(root / "simple" / name, shown, stored)

    channels = {entry.needs.home for entries in wheels.values() for entry in entries}
    channels |= {Channel.named(page.parts[-3]) for page in root.glob(f"torch*/simple/{JSON_PAGE}")}
    for channel in sorted(filter(None, channels), reverse=True):
        simple, offers[channel] = root / str(channel) / "simple", {}
        for name, entries in wheels.items():
            fitting = [entry for entry in entries if entry.needs.fits(channel)]
            if fitting or (simple / name).exists():
                offers[channel][name] = fitting
                linked = [replace(entry, url=f"../../../simple/{name}/{entry.url}") for entry in fitting]
                pages |= _project(simple / name, linked, {})
        pages |= _root(simple, offers[channel])
    return pages | front_page(root / HTML_PAGE, offers)


def _for_any_torch(entries: Sequence[Entry]) -> list[Entry]:
    untied = [entry for entry in entries if not entry.needs.is_tied]
    # pip would take the highest of cpu, cu12 and cu13, so a choice among those is left to the channels.
    has_choice = len({entry.needs.build for entry in untied if entry.needs.home}) > 1
    return [entry for entry in untied if not (has_choice and entry.needs.home)]


def _project(folder: Path, entries: Sequence[Entry], stored: Mapping[str, object]) -> dict[Path, str]:
    versions = list(dict.fromkeys(str(entry.version) for entry in entries))
    document = {"meta": _META, "name": folder.name, "versions": versions, "files": entries, **stored}
    html = _html(folder.name, map(_link, entries))
    return {folder / JSON_PAGE: to_json(to_builtins(document)), folder / HTML_PAGE: html}


def _link(entry: Entry) -> str:
    attributes = {
        "href": f"{entry.url}#sha256={entry.hashes.sha256}",
        "data-core-metadata": f"sha256={entry.core_metadata.sha256}",
        "data-requires-python": entry.requires_python,
    }
    written = " ".join(f'{name}="{escape(value)}"' for name, value in attributes.items() if value)
    return f"<a {written}>{escape(entry.filename)}</a>"


def _root(simple: Path, projects: Iterable[str]) -> dict[Path, str]:
    return {
        simple / JSON_PAGE: to_json({"meta": _META, "projects": [{"name": name} for name in projects]}),
        simple / HTML_PAGE: _html("Projects", (f'<a href="{name}/">{name}</a>' for name in projects)),
    }


def _html(title: str, links: Iterable[str]) -> str:
    head = f'<meta charset="utf-8"><meta name="pypi:repository-version" content="{_API_VERSION}">'
    body = "".join(f"{link}<br>\n" for link in links)
    return f"<!DOCTYPE html>\n<html><head>{head}<title>{escape(title)}</title></head><body>\n{body}</body></html>\n"
