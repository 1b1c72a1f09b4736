"""All that decides an extension's wheel. The wheel carries it as JSON, and `reproduce` builds from that."""

import json
import re
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from build_tools.audit.archive import DamagedMemberError, open_wheel
from build_tools.descriptions.locks import LockedFile
from build_tools.descriptions.target import Architecture
from build_tools.support.errors import UsageError
from build_tools.support.files import to_json

FILE_NAME = "extension_record.json"
FORMAT_VERSION = 2  # 1 lacks the fields that have defaults in Choices and Recipe


@dataclass(frozen=True)
class Origin:
    """Where the source came from: an sdist's file name, a git address, or neither for a folder."""

    digest: str  # the sdist's sha256, or else that of the files
    sdist: str = ""
    git: str = ""
    commit: str = ""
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


@dataclass(frozen=True)
class Recipe:
    origin: Origin
    choices: Choices
    processor: str
    cuda: str | None  # torch's major version
    compilers: dict[str, list[LockedFile]]  # by the folder that they appear as
    python: list[LockedFile]
    torch: list[LockedFile]  # with all that it needs
    requirements: list[LockedFile]  # the project's others, which shadow those
    changes: list[str] = field(default_factory=list)  # what the tool did otherwise than the project says, for people

    @property
    def torch_version(self) -> str:
        return next(file.version for file in self.torch if file.name == "torch")

    @property
    def architectures(self) -> tuple[Architecture, ...]:
        return tuple(map(Architecture.parse, self.choices.architectures))

    def to_json(self) -> str:
        return to_json({"format_version": FORMAT_VERSION, **asdict(self)})


def recipe_of(wheel: Path) -> Recipe | None:
    """The recipe in a wheel that `build_extension` built."""
    with open_wheel(wheel) as archive:
        member = next((each for each in archive.members if each.filename.endswith(f".dist-info/{FILE_NAME}")), None)
        try:
            return _parse(json.loads(archive.read(member))) if member else None
        except (DamagedMemberError, ValueError, TypeError, LookupError, AttributeError, RecursionError) as error:
            raise UsageError(f"{FILE_NAME} in {wheel.name} is damaged ({error!r}). Get the wheel again.") from None


def _parse(document: dict[str, Any]) -> Recipe:
    if (version := document.pop("format_version")) > FORMAT_VERSION:
        raise UsageError(f"{FILE_NAME} has format {version}, and this tool reads up to {FORMAT_VERSION}. Upgrade it.")
    document |= {name: _files(document[name]) for name in ("python", "torch", "requirements")}
    document["compilers"] = {name: _files(files) for name, files in document["compilers"].items()}
    document["choices"]["patches"] = [Patch(**patch) for patch in document["choices"].get("patches", [])]
    document |= {"origin": Origin(**document["origin"]), "choices": Choices(**document["choices"])}
    recipe = Recipe(**document)
    if not re.fullmatch(r"\w*", recipe.origin.commit + recipe.origin.digest) or "/" in recipe.origin.sdist:
        raise ValueError("its origin is malformed")
    if not {"gcc"} <= recipe.compilers.keys() <= {"gcc", "cuda", "cudart"} or "torch" not in {
        f.name for f in recipe.torch
    }:
        raise ValueError("it lacks torch or its compilers")
    _ = recipe.architectures
    return recipe


def _files(entries: list[dict[str, Any]]) -> list[LockedFile]:
    files = [LockedFile(**entry) for entry in entries]
    # Both become names in the cache.
    if odd := [file for file in files if not re.fullmatch(r"[0-9a-f]{64}", file.sha256) or "/" in file.filename]:
        raise ValueError(f"{odd[0].name} has no valid file name and hash")
    return files
