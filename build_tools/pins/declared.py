"""Reading the pins from pyproject.toml."""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from packaging.requirements import InvalidRequirement, Requirement

from build_tools.errors import UsageError
from build_tools.files import ROOT, read_text

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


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
    def torch_minimum(self) -> str:
        for requirement in map(Requirement, self.groups["project"]):
            for specifier in requirement.specifier:
                if requirement.name == "torch" and specifier.operator == ">=":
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
        # Mistakes surface here, not halfway through a build.
        _ = pins.versions, pins.torch_minimum, pins.cuda_architectures, pins.settings["locks-stop-at-python"]
    except (tomllib.TOMLDecodeError, InvalidRequirement, TypeError, AttributeError) as error:
        raise UsageError(f"pyproject.toml is not valid: {error}\nCorrect it, then run `nox -s pins`.") from None
    except KeyError as error:
        raise UsageError(f"pyproject.toml lacks the key {error}. Restore it, then run `nox -s pins`.") from None
    return pins


def read_pins(root: Path = ROOT) -> Pins:
    return parse_pins(read_text(root / "pyproject.toml"))
