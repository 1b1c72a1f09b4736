"""What each generated file derives from, and whether it still does. Nothing here needs a network."""

import hashlib
from collections.abc import Iterator, Mapping
from pathlib import Path

from packaging.requirements import Requirement

from build_tools.descriptions.locks import FORMAT_VERSION, INPUTS, LOCK_GROUPS, PEER_LOCKS, REGENERATE, LockedInputs
from build_tools.descriptions.pins import UNPACKED, Pins, read_pins
from build_tools.descriptions.target import ARM, X86
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.files import read_text, read_versioned_json, to_json

MANIFEST = "locks/manifest.json"
VERSIONS = "versions.json"

# The pin behind each variable of versions.json.
_VERSION_VARIABLES = {
    "CUDA_VERSION": "nvidia-cuda-nvcc",
    "FLASH_ATTN_VERSION": "flash-attn-4",
    "GCC_VERSION": "gxx_impl_linux-64",
    "NCCL_VERSION": "nvidia-nccl-cu12",
    "PYTHON_VERSION": "python",
    "TORCH_VERSION": "torch",
    "XFORMERS_VERSION": "xformers",
}
# A pyproject.toml may lack these pins.
_OPTIONAL_VARIABLES = {
    "CUDA_VERSION": "cuda-nvcc-impl",  # that of the default wheel
    "CUDA_13_VERSION": "nvidia-cuda-nvcc",
    "GCC_VERSION_AARCH64": "gxx_impl_linux-aarch64",
    "NCCL_VERSION_AARCH64": f"nvidia-nccl-cu12:{ARM}",
}


def requirements_of(lock: str, pins: Pins) -> list[str]:
    """The requirements that a lock resolves. One that is pinned in another group gets that pin."""
    requirements = [Requirement(text) for group in LOCK_GROUPS[lock] for text in pins.groups[group]]
    for requirement in requirements:
        if not requirement.specifier and requirement.name in pins.versions and lock not in PEER_LOCKS:
            requirement.specifier &= f"=={pins[requirement.name]}"
    return sorted(set(map(str, requirements)))


def sources(pins: Pins) -> dict[str, list[str]]:
    """The lines of pyproject.toml behind each generated file."""
    python = f"python{pins.project['requires-python']},<{pins.settings['locks-stop-at-python']}"
    unpacked = [
        f"{spec} ({name})" if processor == X86 else f"{spec} ({name}, {processor})"
        for processor in pins.processors
        for kind in UNPACKED
        for name, specs in pins.unpacked(kind, processor).items()
        for spec in specs
    ]

    def noted(spec: str) -> str:
        return f"{spec} (without dependencies)" if Requirement(spec).name in pins.without_dependencies else spec

    return {
        **{f"locks/{lock}.txt": [python, *map(noted, requirements_of(lock, pins))] for lock in pins.lock_names},
        INPUTS: [f"torch=={pins['torch']}", *sorted(unpacked)],
        VERSIONS: [f"{name}=={pins[name]}" for name in _variables(pins).values()],
    }


def versions_json(pins: Pins, inputs: LockedInputs) -> str:
    """A Docker Bake variable file. NCCL_SHA256 is that of the library, as bundled."""
    values = {variable: pins[name] for variable, name in _variables(pins).items()}
    values |= {"FORMAT_VERSION": str(FORMAT_VERSION), "NCCL_SHA256": inputs.nccl_library_sha256}
    if ARM in pins.processors:
        values["NCCL_SHA256_AARCH64"] = inputs.on(ARM).nccl_library_sha256
    return to_json({"variable": {name: {"default": value} for name, value in values.items()}})


def manifest_json(pins: Pins, texts: Mapping[str, str]) -> str:
    files = {name: {"from": lines, "sha256": _sha256(texts[name])} for name, lines in sources(pins).items()}
    return to_json({"format_version": FORMAT_VERSION, "files": files})


def is_as_generated(name: str, root: Path) -> bool:
    """Whether a file is what `nox -s pins` last wrote, so that its hashes can be carried over."""
    if not (root / name).is_file():
        return False
    try:
        recorded = _recorded(root)
    except UsageError:  # A newer format is refused, not overwritten.
        raise
    except ToolError:
        return False
    return name in recorded and recorded[name]["sha256"] == _sha256(read_text(root / name))


def drift(root: Path) -> Iterator[str]:
    """One line for each way in which the generated files disagree with pyproject.toml."""
    pins = read_pins(root)
    recorded = _recorded(root)
    for name, lines in sources(pins).items():
        if name not in recorded or not (root / name).is_file():
            yield f"{name} is missing"
        elif (old := set(recorded[name]["from"])) != (new := set(lines)):
            was, now = (", ".join(sorted(difference)) or "nothing" for difference in (old - new, new - old))
            yield f"{name} was made from {was}, where pyproject.toml now has {now}"
        elif recorded[name]["sha256"] != _sha256(read_text(root / name)):
            yield f"{name} was edited after it was generated"
    for name in sorted(recorded.keys() - sources(pins).keys()):
        yield f"{name} was made from a group that pyproject.toml no longer has"
    selector = pins.document["tool"]["cibuildwheel"]["build"]
    if not selector.startswith(f"{python_tag(pins['python'])}-"):
        yield f"[tool.cibuildwheel] builds {selector}, where the pinned Python is {pins['python']}; correct it by hand"


def require_no_drift(root: Path) -> None:
    if found := list(drift(root)):
        raise ToolError("\n  ".join(["the pins have drifted:", *found]) + "\nRun `nox -s pins` to regenerate.")


def python_tag(version: str) -> str:
    return "cp" + version.replace(".", "")


def _variables(pins: Pins) -> dict[str, str]:
    return _VERSION_VARIABLES | {key: name for key, name in _OPTIONAL_VARIABLES.items() if name in pins.versions}


def _recorded(root: Path) -> dict[str, dict[str, str]]:
    return dict(read_versioned_json(root / MANIFEST, FORMAT_VERSION, REGENERATE).get("files", {}))


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()
