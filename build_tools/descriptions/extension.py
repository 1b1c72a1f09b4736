"""The part of a record that says how to run another project's own backend again."""

import re
from dataclasses import dataclass, field
from typing import Annotated

from msgspec import Meta

from build_tools.descriptions.locks import LockedFile
from build_tools.descriptions.target import Architecture, named_architectures

PYTHON_VERSION = r"3\.[1-9]\d|3\.(1[3-9]|[2-9]\d)t"

# These become names in the cache, and words of commands.
_Word = Annotated[str, Meta(pattern=r"^[\w-]*\Z", description="one word")]
_FileName = Annotated[str, Meta(pattern=r"^[^/]*\Z", description="a file's name")]


@dataclass(frozen=True)
class Origin:
    """Where the source came from: an sdist's file name, a git address, or neither for a folder."""

    digest: _Word  # the sdist's sha256, or else that of the files
    sdist: _FileName = ""
    git: str = ""
    commit: _Word = ""
    described: str = ""  # by `git describe`, from which many projects take their version
    subdirectory: str = ""


@dataclass(frozen=True)
class Patch:
    name: str
    content: str  # its bytes as Latin-1, which holds those of any encoding


@dataclass(frozen=True)
class Choices:
    """What the user asked for."""

    python: str  # such as 3.12, or 3.14t for a free-threaded one
    architectures: list[str]
    ptx: list[str]
    variables: dict[str, str]
    config_settings: dict[str, list[str]]
    patches: list[Patch] = field(default_factory=list)
    ignore_torch_limit: bool = False
    as_written: bool | None = None  # The releases that did not write this compiled everything so.

    @property
    def takes_shortcuts(self) -> bool:
        return self.as_written is False


def machine_code_and_ptx(listed: str, where: str) -> tuple[list[str], list[str]]:
    """The architectures of a list such as "8.0 9.0+PTX", as `Choices` holds them."""
    with_ptx = " ".join(re.findall(r"(?i)[^\s,;]+\+ptx", listed)) or "none"
    machine_code, ptx = (sorted(named_architectures(each, where)) for each in (listed, with_ptx))
    return list(map(str, machine_code)), list(map(str, ptx))


@dataclass(frozen=True)
class Extension:
    origin: Origin
    choices: Choices
    processor: str
    cuda: str | None  # torch's major version
    compilers: dict[_Word, list[LockedFile]]  # by the folder that they appear as
    python: list[LockedFile]
    torch: list[LockedFile]  # with all that it needs
    requirements: list[LockedFile]  # the project's others, which shadow those
    changes: list[str] = field(default_factory=list)  # what the tool did otherwise than the project says, for people
    # What the wheel came to hold, which a project may narrow or go without. Older records have only what was asked for.
    machine_code: list[str] | None = None
    ptx: list[str] | None = None

    def __post_init__(self) -> None:
        if "gcc" not in self.compilers or not any(file.name == "torch" for file in self.torch):
            raise ValueError("it lacks torch or its compilers")
        for file in self.files:
            if not re.fullmatch(r"[0-9a-f]{64}", file.sha256) or "/" in file.filename:
                raise ValueError(f"{file.name} has no valid file name and hash")
        _ = self.architectures

    @property
    def files(self) -> list[LockedFile]:
        """All that was fetched, but for the source."""
        groups = (*self.compilers.values(), self.python, self.torch, self.requirements)
        return [file for group in groups for file in group]

    @property
    def torch_version(self) -> str:
        return next(file.version for file in self.torch if file.name == "torch")

    @property
    def architectures(self) -> tuple[Architecture, ...]:
        return tuple(map(Architecture.parse, self.choices.architectures))
