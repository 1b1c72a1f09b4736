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
from itertools import pairwise, repeat

from build_tools.making.extension.shim.pruning.shapes import NAME

# `->` may also stand before a function's type, and `...` before a pack's name.
_PATH = re.compile(r"(?:(?<!\.)\.|(?<!-)->(?=\w+\()|::)?[A-Za-z_]\w*(?:::(?:template )?[A-Za-z_]\w*)*(?:::)?")
_ACCESSED = re.compile(r"(?:\.|->|::)\s*(?:template\s+)?([A-Za-z_]\w*)")
_VIRTUAL, _BEFORE_A_BRACKET = re.compile(r"virtual\s[^;{]*"), re.compile(r"(\w+)\s*\(")
_NAMESPACES = re.compile(r"namespace\b([^;{]*)")
_DIRECTIVE = re.compile(r"(?:using\s+namespace|namespace\s+(\w+)\s*=)[\w\s:]*?(\w+)\s*;")


def of_a_project(text: str) -> set[str]:
    """Its scopes are not followed, so a name could mean that of any namespace."""
    found = _of(text, ("*",))
    return found | {f"*::{name}" for name in found if name.isidentifier()}


@cache  # Each pass over a file asks the same.
def of_a_library(text: str, namespaces: tuple[str, ...], owners: tuple[str, ...]) -> set[str]:
    found = of_a_project(text) if "namespace" in text else _of(text, ("", *namespaces, *owners))
    return found.union(*((f"{name}::", f".{name}") for name in namespaces))


def of_the_system(text: str) -> set[str]:
    """A library may override one of its virtual functions without saying so."""
    found = {f"!{name}" for name in set(NAME.findall(text))}
    found |= {f".{name}" for name in _BEFORE_A_BRACKET.findall(" ".join(_VIRTUAL.findall(text)))}
    return found | {f"{name}::" for name in namespaces_opened(text)}


def members_used(text: str) -> set[str]:
    """By a template, of the types that it is given."""
    return {f".{name}" for name in set(_ACCESSED.findall(text))}


def namespaces_opened(text: str) -> set[str]:
    return set(NAME.findall(" ".join(_NAMESPACES.findall(text))))


def qualifiers(
    declarations: Iterable[tuple[Sequence[str], str]], inlined: Iterable[tuple[str, str]]
) -> Callable[[str], set[str]]:
    """For a namespace, those in which a lookup finds its names.

    It reads each text that is a directive or an alias. `inlined` pairs a namespace with one that is inline in it.
    """
    users: dict[str, set[str]] = defaultdict(set)
    for outer, inner in inlined:
        users[inner].add(outer)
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


def _of(text: str, scopes: tuple[str, ...]) -> set[str]:
    paths = set(_PATH.findall(" ".join(text.split()).replace(" ::", "::").replace(":: ", "::")))
    found = {f"{name}::" for name in namespaces_opened(text)} if "namespace" in text else set()
    return found.union(*map(_of_a_path, paths, repeat(scopes)))


@cache
def _of_a_path(path: str, scopes: tuple[str, ...]) -> set[str]:
    names = [name for name in NAME.findall(path) if name != "template"]
    found = {f".{name}" for name in names}
    if path[0] not in ".-" or "::" in path:
        found.update(names, (f"{name}::" for name in names[: None if path[-1] == ":" else -1]))
        found.update(f"{outer}::{inner}" for outer, inner in pairwise(names))
        found.update(f"{scope}::{name}" for scope in scopes for name in names[:1])
        found.update(f"::{name}" for name in names)  # With its blanks gone, `return ::x` reads as one path.
    return found
