"""Regenerating versions.json and locks/, after a change of one pin or of none."""

import re
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion, Version

from build_tools.errors import UsageError
from build_tools.fetch.store import Store
from build_tools.files import ROOT, to_json, write_text
from build_tools.pins import derived
from build_tools.pins.declared import Pins, parse_pins, read_pins
from build_tools.pins.inputs import linux_wheels, resolve_inputs
from build_tools.pins.locks import INPUTS, LOCK_GROUPS, PEER_LOCKS, read_inputs, read_lock
from build_tools.pins.requirements import resolve_locks


def regenerate(store: Store, bump: str | None = None, root: Path = ROOT) -> list[str]:
    """Return the names of the files that changed. None is written until all have been worked out."""
    pins = read_pins(root)
    # With its own line ends and byte-order mark, so that a bump changes nothing but the version.
    pyproject = (root / "pyproject.toml").read_bytes().decode()
    bumped = None
    if bump is not None:
        bumped, pyproject = _bump(pyproject, pins, bump, store)
        pins = parse_pins(pyproject.removeprefix("\ufeff"))

    previous_inputs = read_inputs(root) if derived.is_as_generated(INPUTS, root) else None
    inputs = resolve_inputs(pins, store, previous_inputs, find_cpu_torch=bumped == "torch")
    previous = {
        lock: read_lock(lock, root) for lock in LOCK_GROUPS if derived.is_as_generated(f"locks/{lock}.txt", root)
    }

    with store.cache.scratch() as scratch:
        texts = {f"locks/{lock}.txt": text for lock, text in resolve_locks(pins, inputs, previous, scratch).items()}
    texts[INPUTS] = to_json(inputs.document)
    texts[derived.VERSIONS] = derived.versions_json(pins, inputs)
    texts[derived.MANIFEST] = derived.manifest_json(pins, texts)
    texts["pyproject.toml"] = pyproject

    changed = [name for name, text in texts.items() if not _holds(root / name, text)]
    for name in changed:
        write_text(root / name, texts[name])
    return changed


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()


def _bump(pyproject: str, pins: Pins, bump: str, store: Store) -> tuple[str, str]:
    """The name of the pin, and pyproject.toml with its new version."""
    given, _, version = (part.strip() for part in bump.partition("=="))
    try:
        version = str(Version(version))
    except InvalidVersion:
        raise UsageError(f"--bump takes NAME==VERSION, such as torch=={pins['torch']}, and not {bump!r}.") from None
    name = next((name for name in pins.versions if canonicalize_name(name) == canonicalize_name(given)), None)
    if name is None:
        raise UsageError(f"{given!r} is not pinned. The pins are: {', '.join(sorted(pins.versions))}.")
    if "+" in version:
        raise UsageError(f"a pin names a release, not one build of it. Use {name}=={Version(version).public}.")
    old = re.escape(pins[name])

    if name == "python":
        if version not in pins.pythons:
            raise UsageError(f"the locks do not cover Python {version}. Choose from: {', '.join(pins.pythons)}.")
        pyproject = pyproject.replace(f'"{derived.python_tag(pins[name])}-', f'"{derived.python_tag(version)}-')
        return name, re.sub(rf"(?m)^(python\s*=\s*[\"']){old}", rf"\g<1>{version}", pyproject)

    # conda packages and peers need no wheel, and their solvers give their own reasons.
    wheelless = [*pins.settings["conda"].values(), *(pins.groups[groups[-1]] for groups in PEER_LOCKS.values())]
    if not any(Requirement(spec).name == name for specs in wheelless for spec in specs):
        linux_wheels(name, version, store)
    return name, re.sub(rf"([\"']{re.escape(name)}(\[[^\]]*\])?\s*===?\s*){old}", rf"\g<1>{version}", pyproject)
