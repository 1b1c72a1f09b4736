"""Reading the pins from pyproject.toml."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, reduce
from pathlib import Path
from typing import Any

from packaging.requirements import Requirement

from build_tools.descriptions.locks import LOCK_GROUPS, PEER_LOCKS
from build_tools.descriptions.target import ARM, X86, parse_architectures
from build_tools.support.errors import UsageError
from build_tools.support.files import parse_toml, read_text

UNPACKED = ("wheels", "conda")
# The single values that the tools read: the pattern of each, and an example.
_TEXTS = {
    "project.name": (r".+", "my-project"),
    "project.requires-python": (r">=3\.\d+", ">=3.10"),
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
    def without_dependencies(self) -> Any:
        """The names of packages that are locked as if they needed no others."""
        return self.settings.get("locks-without-dependencies", [])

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

    @property
    def lock_names(self) -> list[str]:
        """A peer has a lock only if it has a group, so that a new peer leaves older pins valid."""
        return [lock for lock, groups in LOCK_GROUPS.items() if lock not in PEER_LOCKS or groups[-1] in self.groups]

    @property
    def processors(self) -> list[str]:
        """Those that files are pinned for."""
        return [X86, ARM] if ARM in self.settings else [X86]

    def unpacked(self, kind: str, processor: str) -> dict[str, list[str]]:
        """The "wheels" or "conda" lists of a processor. A name without a version takes the pin that it has elsewhere.

        Arm takes every list of wheels that it does not replace, and only its own conda packages.
        """
        lists = self.settings[kind] if processor == X86 or kind == "wheels" else {}
        lists = lists | self.settings.get(processor, {}).get(kind, {})
        return {
            name: sorted(spec if Requirement(spec).specifier else f"{spec}=={self[spec]}" for spec in specs)
            for name, specs in lists.items()
        }

    @cached_property
    def versions(self) -> dict[str, str]:
        """Every pin, by package name. One that holds for Arm alone is named NAME:aarch64."""
        versions = {"python": str(self.settings["python"])}
        for suffix, specs in self._lists():
            for requirement in map(Requirement, specs):
                if (version := pinned_version(requirement)) is None:
                    continue
                if (name := requirement.name) + suffix in versions:
                    raise UsageError(f"pyproject.toml pins {name} twice. Keep the version in one place only.")
                versions[name + suffix] = version
        return versions

    def _lists(self) -> Iterator[tuple[str, list[str]]]:
        yield from (("", specs) for specs in self.groups.values())
        for suffix, tables in (("", self.settings), (f":{ARM}", self.settings.get(ARM, {}))):
            yield from ((suffix, specs) for kind in UNPACKED for specs in tables.get(kind, {}).values())


def pinned_version(requirement: Requirement) -> str | None:
    return next((specifier.version for specifier in requirement.specifier if specifier.operator in ("==", "===")), None)


def parse_pins(text: str) -> Pins:
    try:
        pins = Pins(parse_toml(text))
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
    others = (*UNPACKED, "libraries", "library-folder", "locks-without-dependencies", ARM)
    if unknown := [key for key in pins.settings if f"tool.pinion.{key}" not in _TEXTS and key not in others]:
        raise ValueError(f"[tool.pinion] has the unknown key {unknown[0]!r}.")
    if missing := sorted({group for lock in pins.lock_names for group in LOCK_GROUPS[lock]} - pins.groups.keys()):
        raise ValueError(f"[dependency-groups] lacks {missing[0]!r}, which a lock is made from.")
    arm = pins.settings.get(ARM, {})
    if unknown := [key for key in arm if key not in UNPACKED]:
        raise ValueError(f"[tool.pinion.{ARM}] has the unknown key {unknown[0]!r}. Use wheels and conda.")
    unpacked = [entry for kind in UNPACKED for entry in (*pins.settings[kind].items(), *arm.get(kind, {}).items())]
    for name, specs in (*pins.groups.items(), *unpacked, ("locks-without-dependencies", pins.without_dependencies)):
        if not (isinstance(specs, list) and all(isinstance(spec, str) for spec in specs)):
            raise ValueError(f'{name} must be a list of requirements, such as ["name==1.0"].')
    unpinned = (spec for _, specs in unpacked for spec in specs if not pinned_version(Requirement(spec)))
    if loose := [spec for spec in unpinned if spec not in pins.versions]:
        raise ValueError(f"{loose[0]!r} must be a pin, in the form NAME==VERSION.")
    if pins["python"] not in pins.pythons:
        raise ValueError(f"tool.pinion.python must be one that the locks cover: {', '.join(pins.pythons)}.")
    parse_architectures(pins.cuda_architectures, "pyproject.toml's cuda-architectures")
    _ = pins.torch_minimum


def read_pins(root: Path) -> Pins:
    return parse_pins(read_text(root / "pyproject.toml"))
