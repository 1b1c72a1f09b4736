"""The two ways in which a build that went wrong can go on: by itself, or with an option from the user."""

import json
from dataclasses import dataclass
from typing import Literal

from build_tools.support.errors import ToolError, UsageError


@dataclass(frozen=True)
class Amendments:
    """What earlier attempts at this build showed that it needs."""

    requirements: tuple[str, ...] = ()
    link_flags: tuple[str, ...] = ()
    every_gpu: bool = False  # for each file, whatever its project names
    changes: tuple[str, ...] = ()  # for the record
    jobs: int = 0  # by default, as many as the machine seems to allow

    def __str__(self) -> str:
        gpus, jobs = ["every file compiled for every GPU"] * self.every_gpu, [f"MAX_JOBS={self.jobs}"] * bool(self.jobs)
        return ", ".join([*self.requirements, *self.link_flags, *gpus, *jobs])

    def __or__(self, other: "Amendments") -> "Amendments":
        return Amendments(
            (*self.requirements, *other.requirements),
            (*self.link_flags, *other.link_flags),
            self.every_gpu or other.every_gpu,
            (*self.changes, *other.changes),
            other.jobs or self.jobs,
        )


class BuildAgainError(Exception):
    """Whoever raises it has checked that the attempt lacked these amendments."""

    def __init__(self, amendments: Amendments) -> None:
        self.amendments = amendments


@dataclass(frozen=True)
class Option:
    """One of `build_extension`, which is also a key of a package in wheels.toml."""

    key: Literal["env", "config-settings", "requires", "cuda-archs", "ignore-torch-limit"]
    value: str = ""
    name: str = ""  # of the variable or the setting

    def words(self) -> list[str]:
        given = f"{self.name}={self.value}" if self.name else self.value
        return [f"-C{given}"] if self.key == "config-settings" else [f"--{self.key}", *[given] * bool(given)]

    def toml(self) -> str:
        value = json.dumps([self.value] if self.key == "requires" else self.value or True, ensure_ascii=False)
        return f"{self.key} = {{ {json.dumps(self.name)} = {value} }}" if self.name else f"{self.key} = {value}"


class CurableError(ToolError):
    def __init__(self, message: str, cure: Option) -> None:
        super().__init__(message)
        self.cure = cure


class TorchLimitError(CurableError, UsageError):
    def __init__(self, verb: str, limit: object, version: str) -> None:
        super().__init__(
            f"the project {verb} only with {limit}, and this is {version}. Such a limit is often only stale, and "
            "--ignore-torch-limit overrides it. Otherwise choose another --torch.",
            Option("ignore-torch-limit"),
        )


class StoppedShortError(ToolError):
    """The project never came to compile its code, so one of its own switches may be the cure."""
