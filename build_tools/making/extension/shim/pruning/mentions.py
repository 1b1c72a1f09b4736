"""What a text could refer to, read from its words alone. It errs only by saying too much.

| Mention | Could be |
|---|---|
| `.x` | A member x of any class |
| `x` | Any x in a namespace, as a lookup by a call's arguments may find |
| `n::x` | The x that a lookup in a namespace n finds. n is empty for the global one, and `*` for any |
| `n::` | A namespace n |
| `!x` | An x that a system header names. Such a header knows no library, and reaches one only through a template |
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from functools import cache
from itertools import pairwise

from build_tools.making.extension.shim.pruning.shapes import NAME

_PATH = re.compile(r"(?:\.|->|::)?[A-Za-z_]\w*(?:::(?:template )?[A-Za-z_]\w*)*(?:::)?")
_ACCESSED = re.compile(r"(?:\.|->|::)\s*(?:template\s+)?([A-Za-z_]\w*)")
_VIRTUAL = re.compile(r"virtual\s[^;{(]*?(\w+)\s*\(")
_NAMESPACES = re.compile(r"namespace\b([\w\s:=]*)")
_DIRECTIVE = re.compile(r"(?:using\s+namespace|namespace\s+(\w+)\s*=)[\w\s:]*?(\w+)\s*;")


def of_a_project(text: str) -> set[str]:
    """Its scopes are not followed, so a name could mean that of any namespace."""
    found = _of(text, ["*"])
    return found | {f"*::{name}" for name in found if name.isidentifier()}


def of_a_library(text: str, namespaces: Sequence[str], owners: Sequence[str]) -> set[str]:
    found = of_a_project(text) if "namespace" in text else _of(text, ["", *namespaces, *owners])
    return found | {form for name in namespaces for form in (f"{name}::", f".{name}")}


def of_the_system(text: str) -> set[str]:
    """A library may override one of its virtual functions without saying so."""
    found = {f"!{name}" for name in set(NAME.findall(text))} | {f".{name}" for name in _VIRTUAL.findall(text)}
    return found | {f"{name}::" for name in namespaces_opened(text)}


def members_used(text: str) -> set[str]:
    """By a template, of the types that it is given."""
    return {f".{name}" for name in set(_ACCESSED.findall(text))}


def namespaces_opened(text: str) -> set[str]:
    return set(re.findall(r"namespace\s+(\w+)", text))


def qualifiers(declarations: Iterable[tuple[Sequence[str], str]]) -> Callable[[str], set[str]]:
    """For a namespace, those in which a lookup finds its names. It reads each text that is a directive or an alias."""
    users: dict[str, set[str]] = defaultdict(set)
    for namespaces, text in declarations:
        if match := _DIRECTIVE.fullmatch(text):
            users[match[2]] |= {match[1] or "".join(namespaces[-1:])}

    @cache
    def of(namespace: str) -> set[str]:
        found = {namespace, "*"}
        while further := {user for name in found for user in users[name]} - found:
            found |= further
        return found

    return of


def _of(text: str, scopes: Sequence[str]) -> set[str]:
    found = {f"{name}::" for names in _NAMESPACES.findall(text) for name in NAME.findall(names)}
    for path in set(_PATH.findall(" ".join(text.split()).replace(" ::", "::").replace(":: ", "::"))):
        names = [name for name in NAME.findall(path) if name != "template"]
        found.update(f".{name}" for name in names)
        if path[0] in ".-" and "::" not in path:
            continue
        found.update(names, (f"{name}::" for name in names[: None if path[-1] == ":" else -1]))
        found.update(f"{outer}::{inner}" for outer, inner in pairwise(names))
        found.update(f"{scope}::{name}" for scope in scopes for name in names[:1])
        found.update(f"::{name}" for name in names)  # With its blanks gone, `return ::x` reads as one path.
    return found
