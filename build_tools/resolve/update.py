"""Regenerating versions.json and locks/, after a change of one pin or of none."""

import re
from pathlib import Path

from packaging.utils import canonicalize_name

from build_tools.descriptions import derived
from build_tools.descriptions.locks import INPUTS, Locks, replace_entry
from build_tools.descriptions.pins import parse_pins, read_pins
from build_tools.fetch.store import Store
from build_tools.resolve.bump import bumped_text, pin_named
from build_tools.resolve.inputs import resolve_inputs
from build_tools.resolve.outdated import newest_that_fits
from build_tools.resolve.requirements import resolve_locks
from build_tools.resolve.versions import generated_locks, locked_versions
from build_tools.support.errors import UsageError
from build_tools.support.files import decode, to_json, write_texts


def regenerate(root: Path, store: Store, bump: str | None = None) -> list[str]:
    """Return the names of the files that changed. None is written until all have been worked out."""
    pins, locks = read_pins(root), Locks(root)
    saved = (root / "pyproject.toml").read_bytes()
    pyproject = original = decode(saved, root / "pyproject.toml")
    previous, bumped = generated_locks(root), None
    if bump is not None and re.fullmatch(r"\s*[\w.:-]+\s*", bump):
        if name := pin_named(bump, pins):
            bump = f"{name}=={newest_that_fits(name, root, store)}"
        else:
            previous = _forgetting(canonicalize_name(bump.strip()), previous)
            bump = None
    if bump is not None:
        bumped, pyproject = bumped_text(pyproject, pins, bump, store)
        pins = parse_pins(pyproject)

    previous_inputs = locks.inputs() if derived.is_as_generated(INPUTS, root) else None
    inputs = resolve_inputs(pins, store, previous_inputs, find_cpu_torch=bumped == "torch")

    with store.cache.scratch() as scratch:
        resolved = resolve_locks(pins, inputs, previous, locks, scratch)
    texts = {f"locks/{lock}.txt": text for lock, text in resolved.items()}
    texts[INPUTS] = to_json(inputs.document)
    texts[derived.VERSIONS] = derived.versions_json(pins, inputs)
    texts[derived.MANIFEST] = derived.manifest_json(pins, texts)
    # Spliced into what the editor saved, so that a bump changes nothing but the version.
    texts["pyproject.toml"] = saved.replace(original.encode(), pyproject.encode()).decode()

    changed = [name for name, text in texts.items() if not _holds(root / name, text)]
    write_texts({root / name: texts[name] for name in changed})
    return changed


def _forgetting(name: str, locks: dict[str, str]) -> dict[str, str]:
    """A package that has no pin moves to the newest release that fits, once no lock prefers another."""
    if name not in locked_versions(locks.values()):
        raise UsageError(f"{name!r} is not pinned, and no lock holds it. `nox -s pins -- --outdated` gives the names.")
    return {lock: replace_entry(text, name) for lock, text in locks.items()}


def _holds(path: Path, text: str) -> bool:
    return path.is_file() and path.read_bytes() == text.encode()
