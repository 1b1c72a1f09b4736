"""Changing one pin in the text of pyproject.toml."""

import re

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from build_tools.descriptions import derived
from build_tools.descriptions.locks import PEER_LOCKS
from build_tools.descriptions.pins import Pins, parse_pins
from build_tools.descriptions.target import X86
from build_tools.fetch.store import Store
from build_tools.resolve.inputs import linux_wheels
from build_tools.support.errors import UsageError


def pin_named(given: str, pins: Pins) -> str | None:
    return next((name for name in pins.versions if canonicalize_name(name) == canonicalize_name(given.strip())), None)


def bumped_text(pyproject: str, pins: Pins, bump: str, store: Store) -> tuple[str, str]:
    """The name of the pin, and pyproject.toml with its new version."""
    given, _, version = (part.strip() for part in bump.partition("=="))
    try:
        version = str(Version(version))
    except InvalidVersion:
        raise UsageError(
            f"--bump takes NAME or NAME==VERSION, such as torch=={pins['torch']}, and not {bump!r}."
        ) from None
    if (name := pin_named(given, pins)) is None:
        raise UsageError(f"{given!r} is not pinned. The pins are: {', '.join(sorted(pins.versions))}.")
    if "+" in version:
        raise UsageError(f"a pin names a release, not one build of it. Use {name}=={Version(version).public}.")
    old = re.escape(pins[name])

    if name == "python":
        if version not in pins.pythons:
            raise UsageError(f"the locks do not cover Python {version}. Choose from: {', '.join(pins.pythons)}.")
        pyproject = pyproject.replace(f'"{derived.python_tag(pins[name])}-', f'"{derived.python_tag(version)}-')
        return name, re.sub(rf"(?m)^(python\s*=\s*[\"']){old}", rf"\g<1>{version}", pyproject)

    package, _, processor = name.partition(":")
    # conda packages and peers need no wheel, and their solvers give their own reasons.
    wheelless = [*pins.unpacked("conda", processor or X86).values()]
    wheelless += [pins.groups.get(groups[-1], []) for groups in PEER_LOCKS.values()]
    if not any(Requirement(spec).name == package for specs in wheelless for spec in specs):
        linux_wheels(package, version, processor or X86, store)
    pin = rf"([\"']{re.escape(package)}(\[[^\]]*\])?\s*===?\s*){old}(?![\w.])"
    # The other processor may pin the same release, and keeps it.
    edits = (pyproject[: each.end(1)] + version + pyproject[each.end() :] for each in re.finditer(pin, pyproject))
    if bumped := next((text for text in edits if parse_pins(text)[name] == version), None):
        return name, bumped
    raise UsageError(f'the pin of {name} is not written as "{package}=={pins[name]}". Edit it, then run `nox -s pins`.')
