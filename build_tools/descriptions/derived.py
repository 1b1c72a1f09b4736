"""What each generated file derives from, and whether it still does. Nothing here needs a network."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from msgspec import Struct, field, to_builtins
from packaging.requirements import Requirement

from build_tools.descriptions.locks import FORMAT_VERSION, INPUTS, KINDS, REGENERATE, InputsFile
from build_tools.descriptions.pins import Pins, requirement
from build_tools.descriptions.target import X86
from build_tools.support.errors import ToolError, UsageError, how_to
from build_tools.support.files import read_text, to_json
from build_tools.support.typed import NewerFormatError, read_json

MANIFEST = "locks/manifest.json"
VERSIONS = "versions.json"


class _Generated(Struct):
    sha256: str
    made_from: list[str] = field(name="from")


class _Manifest(Struct):
    files: dict[str, _Generated]
    format_version: int = FORMAT_VERSION


def requirements_of(locks: Iterable[str], pins: Pins) -> list[str]:
    """The requirements that these locks resolve. One that is pinned in another group gets that pin."""
    found = set()
    for lock in locks:
        for each in (requirement(spec) for group in pins.lock_groups[lock] for spec in pins.group(group)):
            if not each.specifier and each.name in pins.own_versions and lock in pins.settings.locks:
                each = Requirement(str(each))
                each.specifier &= f"=={pins[each.name]}"
            found.add(str(each))
    return sorted(found)


def sources(pins: Pins) -> dict[str, list[str]]:
    """The lines of pyproject.toml behind each generated file."""
    settings = pins.settings
    python = f"python>={pins.pythons[0]},<{settings.locks_stop_at_python}"
    torch = f"torch=={pins['torch']}" if "torch" in pins.versions else f"torch{pins.torch_range}"
    unpacked = [
        f"{spec} ({name})" if processor == X86 else f"{spec} ({name}, {processor})"
        for processor in pins.processors
        for kind in KINDS
        for name, specs in pins.unpacked(kind, processor).items()
        for spec in specs
    ]

    def noted(spec: str) -> str:
        return spec + " (without dependencies)" * (requirement(spec).name in settings.locks_without_dependencies)

    versions = [f"{name}=={pins[name]}" for _, name in sorted(settings.versions_json.items())]
    return {
        **{f"locks/{lock}.txt": [python, *map(noted, requirements_of([lock], pins))] for lock in pins.lock_groups},
        INPUTS: [*[torch] * bool(pins.tool), *sorted(unpacked)],
        **({VERSIONS: versions} if versions else {}),
    }


def versions_json(pins: Pins, inputs: InputsFile) -> str:
    """A Docker Bake variable file. NCCL_SHA256 is that of the library, where one is bundled."""
    values = {variable: pins[name] for variable, name in pins.settings.versions_json.items()}
    for processor in pins.processors:
        if sha256 := inputs.section(processor).nccl_library_sha256:
            values["NCCL_SHA256" + f"_{processor.upper()}" * (processor != X86)] = sha256
    values["FORMAT_VERSION"] = str(FORMAT_VERSION)
    return to_json({"variable": {name: {"default": value} for name, value in values.items()}})


def manifest_json(pins: Pins, texts: Mapping[str, str]) -> str:
    files = {name: _Generated(_sha256(texts[name]), lines) for name, lines in sources(pins).items()}
    return to_json(to_builtins(_Manifest(files)))


def as_generated(root: Path) -> list[str]:
    """The files that are what `nox -s pins` last wrote, so that their hashes can be carried over."""
    try:
        return [name for name, recorded in _recorded(root).items() if _is_unedited(root / name, recorded)]
    except NewerFormatError:
        raise
    except UsageError:
        return []


def drift(pins: Pins) -> Iterator[str]:
    """One line for each way in which the generated files disagree with pyproject.toml."""
    for layer in pins.layers:
        folder = "" if layer is pins else f"{layer.root.name}/"
        yield from (folder + line for line in _drift(layer))
    selector, python = pins.pyproject.tool.cibuildwheel.get("build"), pins.settings.python
    if selector and python and not str(selector).startswith(f"{python_tag(python)}-"):
        yield f"[tool.cibuildwheel] builds {selector}, where the pinned Python is {python}; correct it by hand"


def require_no_drift(pins: Pins) -> None:
    if not (pins.root / MANIFEST).exists():
        raise ToolError(f"{pins.root / MANIFEST} is missing. Run {how_to('pins')}, and commit the new locks/.")
    if found := list(drift(pins)):
        raise ToolError("\n  ".join(["the pins have drifted:", *found]) + f"\nRun {how_to('pins')} to regenerate.")


def python_tag(version: str) -> str:
    return "cp" + version.replace(".", "")


def _drift(pins: Pins) -> Iterator[str]:
    recorded, wanted = _recorded(pins.root), sources(pins)
    for name, lines in wanted.items():
        if name not in recorded or not (pins.root / name).is_file():
            yield f"{name} is missing"
        elif (old := set(recorded[name].made_from)) != (new := set(lines)):
            was, now = (", ".join(sorted(difference)) or "nothing" for difference in (old - new, new - old))
            yield f"{name} was made from {was}, where pyproject.toml now has {now}"
        elif not _is_unedited(pins.root / name, recorded[name]):
            yield f"{name} was edited after it was generated"
    for name in sorted(recorded.keys() - wanted.keys()):
        yield f"{name} was made from a table that pyproject.toml no longer has"


def _recorded(root: Path) -> dict[str, _Generated]:
    return read_json(root / MANIFEST, _Manifest, REGENERATE, FORMAT_VERSION).files


def _is_unedited(path: Path, recorded: _Generated) -> bool:
    return path.is_file() and recorded.sha256 == _sha256(read_text(path))


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
