"""The files through which the tool and its shims talk: settings one way, and a journal the other."""

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import ClassVar

SOURCE = "source"  # the workspace's folder for the project
SETTINGS, JOURNAL = "shim.json", "journal.jsonl"
# While this file is there, a build only shows what it would compile.
TRIAL = "trial"
# There once a compiler has run out of memory, with the name of its file if that is known. The project may have hidden
# that, and gone on without the file.
KILLED = "killed"
# What ccache takes for the compiler of a pruned file, and what nvcc then takes for the host's.
PRUNING_COMPILER, PRUNING_HOST = "pruning/compiler", "pruning/g++"
# All that is left of a pruned function's body is a call of this. An object that names it needed that body after all.
MARK = "pinion_pruned_body"
WAS_PRUNED = "pinion: pruned\n"  # goes to standard error, which ccache keeps with the object


@dataclass(frozen=True)
class Gpus:
    machine_code: list[str]  # as asked for, such as 9.0
    ptx: list[str]
    known: list[str]  # to nvcc
    for_every_file: bool  # even one that the project compiles for other GPUs


@dataclass(frozen=True)
class ShimSettings:
    programs: dict[str, str]  # from the workspace
    links: dict[str, str]  # folders of the cache, and the workspace's names for them
    standard: int  # the C++ that torch's headers need, such as 20
    abi: int  # torch's _GLIBCXX_USE_CXX11_ABI
    cuda_release: str  # torch's, such as 13.0
    has_own_lerp: bool
    gpus: Gpus
    user_flags: dict[str, list[str]]  # by variable, such as CXXFLAGS
    host_flags: list[str]
    link_flags: list[str]
    jobs: int
    threads: int
    ccache: str | None
    compilers: str  # their identity
    identity: str  # of those and all that is installed
    shortcuts: bool
    pruner: str  # a digest of its code
    headers: str  # a digest of the project's
    variables: dict[str, str]

    @classmethod
    def read(cls, workspace: Path) -> "ShimSettings":
        fields = json.loads((workspace / SETTINGS).read_bytes())
        return cls(**fields | {"gpus": Gpus(**fields["gpus"])})

    def write(self, workspace: Path) -> None:
        (workspace / SETTINGS).write_text(json.dumps(asdict(self)))


@dataclass(frozen=True)
class Order:
    """What the pruning compiler is to do, whatever ccache makes of the words."""

    VARIABLE: ClassVar[str] = "PINION_ORDER"  # names the folder that holds it

    root: str  # the workspace, from the working folder
    program: str  # from the workspace
    words: list[str]
    is_nvcc: bool

    @property
    def compiler(self) -> str:
        return f"{self.root}/{self.program}"

    @classmethod
    def read(cls, folder: Path) -> "Order":
        return cls(**json.loads((folder / "order.json").read_bytes()))

    def write(self, folder: Path) -> None:
        (folder / "order.json").write_text(json.dumps(asdict(self)))


@dataclass(frozen=True)
class Request:
    """A compilation that a trial passed over."""

    command: list[str]
    folder: str
    variables: dict[str, str]
    output: str
    is_cuda: bool
    size: int  # of the source

    @classmethod
    def read_all(cls, workspace: Path) -> list["Request"]:
        return [cls(**json.loads(file.read_bytes())) for file in workspace.glob("*.request")]

    def write(self, workspace: Path) -> None:
        (workspace / f"{os.urandom(8).hex()}.request").write_text(json.dumps(asdict(self)))


@dataclass(frozen=True)
class Compilation:
    """What came of one source, or of a command that only links."""

    program: str
    source: str  # from the workspace, or empty
    sha256: str  # of the source
    output: str
    status: int
    words: list[str]
    gpus: list[str]
    changes: list[str]
    errors: str
    route: str = ""  # how it was compiled, for people. Unlike `changes`, it may depend on the cache.

    @property
    def is_compiled(self) -> bool:
        return bool(self.source) and self.status == 0

    @property
    def is_the_projects(self) -> bool:
        return self.source.startswith(f"{SOURCE}/")

    @property
    def name(self) -> str:
        return self.source.removeprefix(f"{SOURCE}/")

    def note(self, workspace: Path) -> None:
        with (workspace / JOURNAL).open("ab", buffering=0) as journal:
            journal.write(json.dumps(asdict(self)).encode() + b"\n")


def shell_status(code: int) -> int:
    """subprocess gives a signal as a negative number."""
    return code if code >= 0 else 128 - code


def read_journal(workspace: Path) -> list[Compilation]:
    """The last line may be half written."""
    return [Compilation(**json.loads(line)) for line in (workspace / JOURNAL).read_bytes().split(b"\n")[:-1]]
