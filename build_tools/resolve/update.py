"""Regenerating what derives from the pins, after a change of one pin or of none."""

import re
from pathlib import Path

from packaging.utils import canonicalize_name

from build_tools.descriptions import derived
from build_tools.descriptions.locks import INPUTS, replace_entry
from build_tools.descriptions.pins import Pins, read_pins
from build_tools.fetch.store import Store
from build_tools.resolve.bump import bumped, movable, pin_named, release
from build_tools.resolve.inputs import newest_torch, resolve_inputs
from build_tools.resolve.outdated import newest_that_fits
from build_tools.resolve.requirements import Resolver
from build_tools.resolve.versions import generated_inputs, generated_locks, locked_versions
from build_tools.support.errors import UsageError, how_to
from build_tools.support.files import decode, write_files
from build_tools.support.typed import suggestion


def regenerate(root: Path, store: Store, bump: str | None = None) -> list[str]:
    """Return the names of the files that changed. None is written until all have been worked out."""
    pins, torch, forgotten = read_pins(root), None, ""
    if bump is not None:
        if not (parts := re.fullmatch(r"\s*([\w.:-]+)\s*(?:==(.*))?", bump)):
            raise UsageError(f"--bump takes NAME or NAME==VERSION, and not {bump!r}.")
        given, version = canonicalize_name(parts[1]), None if parts[2] is None else release(parts[2])
        if name := pin_named(given, pins):
            pins = bumped(pins, name, version or newest_that_fits(name, pins, store), store)
        elif given != "torch":
            forgotten = _require_locked(given, version, pins)
        if given == "torch":  # Without a pin, only the lock has its release.
            torch = pins.versions.get("torch") or version or newest_torch(pins, store)

    texts: dict[Path, str] = {}
    for layer in pins.layers:
        texts |= {layer.root / name: text for name, text in _generate(layer, store, forgotten, torch).items()}
    old = [layer.root / name for layer in pins.layers for name in derived.as_generated(layer.root)]
    unwanted = [path for path in old if path not in texts and path.parent.name == "locks" and ".." not in path.parts]
    changed = [path for path, text in texts.items() if not (path.is_file() and path.read_bytes() == text.encode())]
    write_files({path: [texts[path].encode()] for path in changed})
    for path in unwanted:
        path.unlink()
    return [str(path.relative_to(root)) for path in (*changed, *unwanted)]


def _generate(pins: Pins, store: Store, forgotten: str, torch: str | None) -> dict[str, str]:
    inputs = resolve_inputs(pins, store, generated_inputs(pins.root), torch)
    # A package that has no pin moves to the newest release that fits, once no lock prefers another.
    previous = {lock: replace_entry(text, forgotten) for lock, text in generated_locks(pins.root).items()}
    with store.cache.scratch() as scratch:
        resolved = Resolver(pins, inputs.torch.version if inputs.torch else None, previous, scratch).locks(inputs.torch)
    texts = {f"locks/{lock}.txt": text for lock, text in resolved.items()} | {INPUTS: inputs.to_json()}
    if pins.settings.versions_json:
        texts[derived.VERSIONS] = derived.versions_json(pins, inputs)
    texts[derived.MANIFEST] = derived.manifest_json(pins, texts)
    # Spliced into what the editor saved, so that a bump changes nothing but the version.
    saved = (path := pins.root / "pyproject.toml").read_bytes()
    return texts | {path.name: saved.replace(decode(saved, path).encode(), pins.text.encode()).decode()}


def _require_locked(name: str, version: str | None, pins: Pins) -> str:
    if pins.tool and pin_named(name, pins.tool):
        raise UsageError(
            f"{name} is a pin of pinion-build, and moves with its releases. To use another compiler, copy its list "
            f"from {pins.tool.root / 'pyproject.toml'} into the project's, and change it there."
        )
    if version:
        raise UsageError(f"{name!r} is not pinned. {suggestion(name, {*movable(pins), 'torch'})}")
    if name not in locked_versions(generated_locks(pins.root).values()):
        raise UsageError(f"{name!r} is not pinned, and no lock holds it. {how_to('pins', '--outdated')} lists them.")
    return name
