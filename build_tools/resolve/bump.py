"""Changing one pin in the text of pyproject.toml, be it the project's or that of the tool which it holds."""

import re
from collections.abc import Iterator

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from build_tools.descriptions.derived import python_tag
from build_tools.descriptions.locks import Kind
from build_tools.descriptions.pins import Pins, parse_pins
from build_tools.descriptions.target import X86
from build_tools.fetch.store import Store
from build_tools.resolve.inputs import linux_wheels
from build_tools.support.errors import UsageError, how_to


def movable(pins: Pins) -> list[str]:
    """The names of the pins that the project's own files hold."""
    return sorted({name for layer in pins.layers for name in layer.own_versions})


def pin_named(given: str, pins: Pins) -> str | None:
    return next((name for name in movable(pins) if canonicalize_name(name) == canonicalize_name(given.strip())), None)


def list_of(name: str, kind: Kind, pins: Pins) -> list[str]:
    """The list of unpacked packages that has this pin, if one does."""
    package, _, processor = name.partition(":")
    lists = (specs for layer in pins.layers for specs in layer.unpacked(kind, processor or X86).values())
    return next((specs for specs in lists if any(Requirement(spec).name == package for spec in specs)), [])


def release(text: str) -> str:
    try:
        version = Version(text)
    except InvalidVersion:
        raise UsageError(f"--bump takes NAME or NAME==VERSION, and {text!r} is no version.") from None
    if version.local:
        raise UsageError(f"a pin names a release, not one build of it. Use {version.public}.")
    return str(version)


def bumped(pins: Pins, name: str, version: str, store: Store) -> Pins:
    if name == "python":
        if version not in pins.pythons:
            raise UsageError(f"the locks do not cover Python {version}. Choose from: {', '.join(pins.pythons)}.")
        text = pins.text.replace(f'"{python_tag(pins[name])}-', f'"{python_tag(version)}-')
        text = re.sub(rf"(?m)^(python\s*=\s*[\"']){re.escape(pins[name])}", rf"\g<1>{version}", text)
        return parse_pins(text, pins.root, pins.tool)

    package, _, processor = name.partition(":")
    # conda packages and those of separate locks need no wheel, and their solvers give their own reasons.
    shared = {group for groups in pins.settings.locks.values() for group in groups}
    separate = {group for groups in pins.settings.separate_locks.values() for group in groups} - shared
    is_separate = any(Requirement(spec).name == package for group in separate for spec in pins.group(group))
    if not (is_separate or list_of(name, "conda", pins)):
        linux_wheels(package, version, processor or X86, store)
    # The other processor may pin the same release, and keeps it.
    if found := next((each for each in _edits(pins, package, pins[name], version) if each[name] == version), None):
        return found
    raise UsageError(f'{name} is not pinned as "{package}=={pins[name]}". Edit it, then run {how_to("pins")}.')


def _edits(pins: Pins, package: str, old: str, new: str) -> Iterator[Pins]:
    pattern = rf"([\"']{re.escape(package)}(\[[^\]]*\])?\s*===?\s*){re.escape(old)}(?![\w.])"
    for layer in reversed(pins.layers):
        for match in re.finditer(pattern, layer.text):
            edited = parse_pins(layer.text[: match.end(1)] + new + layer.text[match.end() :], layer.root, layer.tool)
            yield edited if layer is pins else parse_pins(pins.text, pins.root, edited)
