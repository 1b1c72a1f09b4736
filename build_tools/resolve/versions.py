"""The versions that the locks hold, and how two sets of them differ."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from packaging.utils import canonicalize_name

from build_tools.descriptions.derived import as_generated
from build_tools.descriptions.locks import INPUTS, KINDS, InputsFile, Kind, LockedFile, Locks, parse_lock
from build_tools.descriptions.pins import Pins, pinned_version
from build_tools.descriptions.target import PROCESSORS, X86

Versions = dict[str, set[str]]


def generated_locks(root: Path) -> dict[str, str]:
    """The text of each lock that is as `nox -s pins` wrote it."""
    names = [Path(name).stem for name in as_generated(root) if name.endswith(".txt")]
    return {name: Locks(root).text(name) for name in names}


def generated_inputs(root: Path) -> InputsFile:
    """Likewise. An empty one stands in for any other."""
    return Locks(root).inputs_file() if INPUTS in as_generated(root) else InputsFile({}, {})


def locked_versions(texts: Iterable[str]) -> Versions:
    """By package. Builds of one release, such as torch's +cpu, count as that release."""
    versions: Versions = {}
    for locked in (locked for text in texts for locked in parse_lock(text)):
        version = pinned_version(locked.requirement) or ""
        versions.setdefault(canonicalize_name(locked.requirement.name), set()).add(version.partition("+")[0])
    return versions


def unpacked_files(pins: Pins, kind: Kind) -> Iterator[tuple[str, LockedFile]]:
    """The packages of locks/inputs.json, each with its processor."""
    for inputs in (generated_inputs(layer.root) for layer in pins.layers):
        for processor in PROCESSORS:
            lists = inputs.section(processor).lists(kind).values()
            yield from ((processor, file) for each in lists for file in each["files"])


def all_versions(pins: Pins) -> Versions:
    """What is locked for Arm alone is named NAME:aarch64."""
    versions = locked_versions(text for layer in pins.layers for text in generated_locks(layer.root).values())
    for processor, file in (each for kind in KINDS for each in unpacked_files(pins, kind)):
        versions.setdefault(file.name if processor == X86 else f"{file.name}:{processor}", set()).add(file.version)
    if torch := generated_inputs(pins.root).torch:
        versions["torch"] = {torch.version}
    return versions | {"python": {pins["python"]}}


def changes(before: Mapping[str, set[str]], after: Mapping[str, set[str]]) -> Iterator[tuple[str, str, str]]:
    """Each name, with the versions that went and those that came."""
    for name in sorted({*before, *after}):
        old, new = before.get(name, set()), after.get(name, set())
        if old != new:
            yield name, ", ".join(sorted(old - new or old)) or "none", ", ".join(sorted(new - old or new)) or "none"
