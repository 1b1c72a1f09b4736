"""The pins of a pyproject.toml. The tool has its own, in its package, and a project's lie over them."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Any

from packaging.dependency_groups import resolve_dependency_groups
from packaging.errors import ExceptionGroup
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name

from build_tools.descriptions.locks import KINDS, Kind, Locks
from build_tools.descriptions.migration import migrated_pyproject
from build_tools.descriptions.pyproject import Pyproject, Settings
from build_tools.descriptions.target import ARM, X86, parse_architectures
from build_tools.support.errors import UsageError, how_to
from build_tools.support.files import decode
from build_tools.support.typed import convert, load_toml, suggestion

_CURE = f"Correct it, then run {how_to('pins')}."
_TOOL_GROUP = "pinion-build:"  # before the name of one of the tool's groups
_OLDEST_PYTHON, _USUAL_PYTHON = 10, "3.11"
_FIRST_STABLE_TORCH = (2, 9)

requirement = cache(Requirement)  # Every command meets the same few hundred, many times over.


@dataclass(frozen=True)
class Pins:
    """A parsed pyproject.toml. `pins["torch"]` is a pinned version."""

    root: Path
    text: str
    document: dict[str, Any]  # as it is written
    pyproject: Pyproject
    tool: "Pins | None"  # None if these are the tool's

    def __getitem__(self, name: str) -> str:
        if name not in self.versions:
            raise UsageError(f"pyproject.toml has no pin for {name}. Add one in the form {name}==VERSION.")
        return self.versions[name]

    @property
    def layers(self) -> list["Pins"]:
        """Those that lie under `root`: the tool's first, if the project holds the tool."""
        return [self.tool, self] if self.tool and self.tool.root.parent == self.root else [self]

    @property
    def project(self) -> dict[str, Any]:
        return dict(self.document["project"])

    @property
    def settings(self) -> Settings:
        return self.pyproject.tool.pinion

    @property
    def cuda_architectures(self) -> str:
        return self.settings.cuda_architectures

    @property
    def pythons(self) -> list[str]:
        """The versions that the locks are resolved for, oldest first."""
        allowed, stop = SpecifierSet(self.pyproject.project.requires_python), self.settings.locks_stop_at_python
        minors = range(_OLDEST_PYTHON, int(stop.partition(".")[2]))
        return [f"3.{minor}" for minor in minors if any(allowed.filter([f"3.{minor}", f"3.{minor}.99"]))]

    @cached_property
    def torch_range(self) -> SpecifierSet:
        """The releases that the wheel's dependencies accept."""
        needs = map(requirement, self.pyproject.project.dependencies)
        return next((each.specifier for each in needs if canonicalize_name(each.name) == "torch"), SpecifierSet())

    @property
    def torch_minimum(self) -> str:
        for specifier in (each for each in self.torch_range if each.operator in (">=", "~=", "==", ">")):
            parts = [int(part) for part in specifier.version.split(".")[:2] if part.isdecimal()]
            if len(parts) == 2 and tuple(parts) >= _FIRST_STABLE_TORCH:
                return specifier.version.removesuffix(".*")
        raise UsageError(
            "pyproject.toml's project.dependencies must give the oldest torch that the wheel is for, in the form "
            "torch>=X.Y. The stable ABI starts at 2.9, and most of it at 2.10."
        )

    @property
    def lock_groups(self) -> dict[str, tuple[str, ...]]:
        """Each requirement file, and the groups that it holds."""
        return self.settings.locks | self.settings.separate_locks

    def group(self, name: str) -> tuple[str, ...]:
        """The requirements of one of [dependency-groups], of "project" or "extras", or of one of the tool's groups."""
        metadata, groups = self.pyproject.project, self.pyproject.dependency_groups
        if self.tool and name.startswith(_TOOL_GROUP):
            return self.tool.group(name.removeprefix(_TOOL_GROUP))
        if name in groups:
            return resolve_dependency_groups(groups, name)
        if name == "extras":
            return tuple(spec for extra in metadata.optional_dependencies.values() for spec in extra)
        if name != "project":
            choices = suggestion(name, [*groups, "project", "extras"])
            raise ValueError(f"[dependency-groups] lacks {name!r}, which a lock is made from. {choices}")
        return metadata.dependencies

    @property
    def processors(self) -> list[str]:
        """Those that this file pins something for."""
        return [X86] if self.settings.aarch64 is None else [X86, ARM]

    def unpacked(self, kind: Kind, processor: str) -> dict[str, list[str]]:
        """This file's lists for a processor. A name without a version takes the pin that it has elsewhere.

        Arm takes every list of wheels that it does not replace, and only its own conda packages.
        """
        lists = self._written(kind, processor)
        lists = self.settings.wheels | lists if kind == "wheels" else lists
        return {
            name: sorted(spec if requirement(spec).specifier else f"{spec}=={self[spec]}" for spec in specs)
            for name, specs in lists.items()
        }

    @cached_property
    def versions(self) -> dict[str, str]:
        """Every pin, the tool's included, by package name. One that holds for Arm alone is named NAME:aarch64."""
        python = _USUAL_PYTHON if _USUAL_PYTHON in self.pythons else self.pythons[0]
        return (self.tool.versions if self.tool else {}) | {"python": python} | self.own_versions

    @cached_property
    def own_versions(self) -> dict[str, str]:
        """The pins of this file, and of the tool's groups that its locks hold."""
        versions = {"python": self.settings.python} if self.settings.python else {}
        for suffix, spec in self._specs():
            if version := pinned_version(pin := requirement(spec)):
                # Dependencies may pin a package once for each Python, which only a lock cannot hold.
                if (name := pin.name + suffix) in versions and (self.lock_groups or not pin.marker):
                    raise ValueError(f"it pins {pin.name} twice. Keep the version in one place only.")
                versions[name] = version
        return versions

    def _specs(self) -> Iterator[tuple[str, str]]:
        named = {name for groups in self.lock_groups.values() for name in groups}
        written = self.pyproject.dependency_groups if named else {}
        resolved = {name: self.group(name) for name in sorted({"project", *named})}  # which finds one that is missing
        groups = (resolved | written).values()
        yield from (("", spec) for specs in groups for spec in specs if isinstance(spec, str))
        for processor, suffix in ((X86, ""), (ARM, f":{ARM}")):
            lists = (specs for kind in KINDS for specs in self._written(kind, processor).values())
            yield from ((suffix, spec) for specs in lists for spec in specs)

    def _written(self, kind: Kind, processor: str) -> dict[str, tuple[str, ...]]:
        table = self.settings if processor == X86 else self.settings.aarch64
        return getattr(table, kind) if table else {}


def pinned_version(pin: Requirement) -> str | None:
    exact = (each.version for each in pin.specifier if each.operator in ("==", "==="))
    return next((version for version in exact if not version.endswith("*")), None)


def parse_pins(text: str, root: Path, tool: Pins | None) -> Pins:
    path = root / "pyproject.toml"
    document = migrated_pyproject(load_toml(text, path, _CURE))
    if not (isinstance(tools := document.get("tool"), dict) and "pinion" in tools):
        raise UsageError(
            f"{path} has no [tool.pinion]. Declare a library, as in [tool.pinion.libraries.NAME] with sources = "
            f'["csrc"]. For a project with a build of its own, use {how_to("build_extension")}.'
        )
    pins = Pins(root, text, document, convert(document, Pyproject, path, _CURE), tool)
    try:
        _check(pins)
    except (ValueError, ExceptionGroup) as error:
        raise UsageError(f"{path} is not valid: {getattr(error, 'exceptions', [error])[0]}\n{_CURE}") from None
    return pins


def read_pins(root: Path) -> Pins:
    if not (path := root / "pyproject.toml").is_file():
        raise UsageError(f"{root} has no pyproject.toml. Run this in the project's top folder.")
    tool = None if Locks(root).is_tools else read_pins(Locks(root).tool.root)
    return parse_pins(decode(path.read_bytes(), path), root, tool)


def _check(pins: Pins) -> None:
    """What no single key can show. Mistakes surface here, not halfway through a build."""
    settings = pins.settings
    if not pins.pythons or pins["python"] not in pins.pythons:
        covered = ", ".join(pins.pythons) or "none, by requires-python and locks-stop-at-python"
        raise ValueError(f"tool.pinion.python must be one that the locks cover: {covered}.")
    for processor in pins.processors:
        specs = (spec for kind in KINDS for specs in pins.unpacked(kind, processor).values() for spec in specs)
        if loose := [spec for spec in specs if not pinned_version(requirement(spec))]:
            raise ValueError(f"{loose[0]!r} must be a pin, in the form NAME==VERSION.")
    locks = list(pins.lock_groups)
    for name in (settings.develop_lock, *settings.offline_locks):
        if name and name not in locks and not (name == settings.develop_lock and f"{name}-cuda" in locks):
            raise ValueError(f"tool.pinion.locks lacks {name!r}, which another key names. {suggestion(name, locks)}")
    if settings.nccl and "nccl" not in settings.wheels:
        raise ValueError('tool.pinion.nccl needs a pin, as in nccl = ["nvidia-nccl-cu12==2.18.3"] of its wheels.')
    where = "pyproject.toml's cuda-architectures"
    parse_architectures(settings.cuda_architectures, where, settings.oldest_cuda_architecture)
    _ = pins.tool and pins.torch_minimum
