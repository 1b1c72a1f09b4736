"""What a wheel says of itself, as flat tables that can be held side by side."""

import json
import re
from collections.abc import Iterator

from packaging.utils import canonicalize_name

from build_tools.audit.archive import Archive, DamagedMemberError
from build_tools.audit.declared import metadata

KINDS = ("record", "pin", "dependency", "metadata")

_RECORD = re.compile(r"(.*/)?[\w-]*record\.json")
_DEEPEST = 6


def claims(archive: Archive) -> dict[tuple[str, str], str]:
    """Each value by its kind and name."""
    found: dict[tuple[str, str], list[str]] = {}
    for kind, name, value in (*_record(archive), *_metadata(archive)):
        found.setdefault((kind, name), []).append(value)
    return {key: " | ".join(sorted(values)) for key, values in found.items()}


def _record(archive: Archive) -> Iterator[tuple[str, str, str]]:
    """Read as plain JSON, so that a record of any format can be compared."""
    for member in (member for member in archive.members if _RECORD.fullmatch(member.filename)):
        try:
            leaves = list(_leaves(json.loads(archive.read(member)), ()))
        except (ValueError, RecursionError, DamagedMemberError):
            leaves = [((member.filename,), "unreadable")]
        for path, value in leaves:
            yield ("pin", ".".join(path[1:]), value) if path[:1] == ("pins",) else ("record", ".".join(path), value)


def _leaves(value: object, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    if isinstance(value, dict) and len(path) < _DEEPEST:
        for key, inner in value.items():
            yield from _leaves(inner, (*path, key))
    elif isinstance(value, list) and any(isinstance(each, dict) for each in value) and len(path) < _DEEPEST:
        for index, each in enumerate(value):
            yield from _leaves(each, (*path, str(each.get("name", index) if isinstance(each, dict) else index)))
    elif value is not None:
        yield path, value if isinstance(value, str) else json.dumps(value)


def _metadata(archive: Archive) -> Iterator[tuple[str, str, str]]:
    for field, value in metadata(archive).items():
        text = " ".join(str(value).split())
        if field.lower() == "requires-dist" and (name := re.match(r"[\w.-]+", text)):
            yield "dependency", canonicalize_name(name[0]), text[name.end() :].strip() or "any release"
        elif field.lower() == "requires-python":
            yield "dependency", "Python", text
        elif field.lower() != "description":
            yield "metadata", field.title(), text
    for field, value in metadata(archive, "WHEEL").items():
        yield "metadata", field.title(), " ".join(str(value).split())
