"""Reading the pins from pyproject.toml."""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from build_tools.errors import UsageError
from build_tools.files import ROOT, read_text
from build_tools.native.architectures import parse_architectures
from build_tools.pins.locks import LOCK_GROUPS

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

_UNPACKED = ("wheels", "conda")
# The single values that the tools read: the pattern of each, and an example.
_TEXTS = {
    "project.name": (r".+", "pinion-engine"),
    "project.requires-python": (r">=3\.\d+", ">=3.10"),
    "project.scripts.engine": (r".+", "engine.cli:main"),
    "tool.cibuildwheel.build": (r".+", "cp311-manylinux_x86_64"),
    "tool.pinion.cuda-architectures": (r".+", "8.0 9.0"),
    "tool.pinion.locks-stop-at-python": (r"3\.\d+", "3.15"),
    "tool.pinion.python": (r"3\.\d+", "3.11"),
}


@dataclass(frozen=True)
class Pins:
    """A parsed pyproject.toml. `pins["torch"]` is a pinned version."""

    document: dict[str, Any]

    def __getitem__(self, name: str) -> str:
        if name not in self.versions:
            raise UsageError(f"pyproject.toml has no pin for {name}. Add one in the form {name}==VERSION.")
        return self.versions[name]

    @property
    def project(self) -> dict[str, Any]:
        return dict(self.document["project"])

    @property
    def settings(self) -> dict[str, Any]:
        return dict(self.document["tool"]["pinion"])

    @property
    def cuda_architectures(self) -> str:
        return str(self.settings["cuda-architectures"])

    @property
    def pythons(self) -> list[str]:
        """The versions that the locks are resolved for, oldest first."""
        ends = (self.project["requires-python"], self.settings["locks-stop-at-python"])
        return [f"3.{minor}" for minor in range(*(int(end.partition(".")[2]) for end in ends))]

    @property
    def torch_minimum(self) -> str:
        for requirement in map(Requirement, self.groups["project"]):
            for specifier in requirement.specifier:
                if requirement.name == "torch" and specifier.operator == ">=" and "." in specifier.version:
                    return specifier.version
        raise UsageError("pyproject.toml's dependencies must give the oldest torch, in the form torch>=X.Y.")

    @cached_property
    def groups(self) -> dict[str, list[str]]:
        """Each list of installable requirements, by the name that the locks know it by."""
        extras = self.project.get("optional-dependencies", {})
        return {
            "build": self.document["build-system"]["requires"],
            "project": self.project["dependencies"],
            "extras": [requirement for extra in extras.values() for requirement in extra],
            **self.document["dependency-groups"],
        }

    @cached_property
    def versions(self) -> dict[str, str]:
        """Every pin, by package name."""
        versions = {"python": str(self.settings["python"])}
        for requirement in self._requirements():
            if (version := pinned_version(requirement)) is None:
                continue
            if requirement.name in versions:
                raise UsageError(f"pyproject.toml pins {requirement.name} twice. Keep the version in one place only.")
            versions[requirement.name] = version
        return versions

    def _requirements(self) -> Iterator[Requirement]:
        for group in (*self.groups.values(), *self.settings["wheels"].values(), *self.settings["conda"].values()):
            yield from map(Requirement, group)


def pinned_version(requirement: Requirement) -> str | None:
    return next((specifier.version for specifier in requirement.specifier if specifier.operator in ("==", "===")), None)


def parse_pins(text: str) -> Pins:
    try:
        pins = Pins(tomllib.loads(text))
        _check(pins)
    except (ValueError, TypeError, AttributeError) as error:
        raise UsageError(f"pyproject.toml is not valid: {error}\nCorrect it, then run `nox -s pins`.") from None
    except KeyError as error:
        raise UsageError(f"pyproject.toml lacks the key {error}. Restore it, then run `nox -s pins`.") from None
    return pins


def _check(pins: Pins) -> None:
    """Mistakes surface here, not halfway through a build."""
    for key, (pattern, example) in _TEXTS.items():
        value = reduce(lambda table, name: table.get(name, {}), key.split("."), pins.document)
        if not (isinstance(value, str) and re.fullmatch(pattern, value)):
            raise ValueError(f'{key} must be set to a text in quotes, such as "{example}".')
    if unknown := [key for key in pins.settings if f"tool.pinion.{key}" not in _TEXTS and key not in _UNPACKED]:
        raise ValueError(f"[tool.pinion] has the unknown key {unknown[0]!r}.")
    if missing := sorted({group for groups in LOCK_GROUPS.values() for group in groups} - pins.groups.keys()):
        raise ValueError(f"[dependency-groups] lacks {missing[0]!r}, which a lock is made from.")
    unpacked = [entry for kind in _UNPACKED for entry in pins.settings[kind].items()]
    for name, specs in (*pins.groups.items(), *unpacked):
        if not (isinstance(specs, list) and all(isinstance(spec, str) for spec in specs)):
            raise ValueError(f'{name} must be a list of requirements, such as ["name==1.0"].')
    if loose := [spec for _, specs in unpacked for spec in specs if not pinned_version(Requirement(spec))]:
        raise ValueError(f"{loose[0]!r} must be a pin, in the form NAME==VERSION.")
    if pins["python"] not in pins.pythons:
        raise ValueError(f"tool.pinion.python must be one that the locks cover: {', '.join(pins.pythons)}.")
    parse_architectures(pins.cuda_architectures, "pyproject.toml's cuda-architectures")
    _ = pins.torch_minimum


def read_pins(root: Path = ROOT) -> Pins:
    return parse_pins(read_text(root / "pyproject.toml"))
