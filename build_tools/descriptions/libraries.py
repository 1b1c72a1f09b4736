"""The shared libraries that [tool.pinion.libraries] declares. docs/libraries.md describes the keys."""

import re
from typing import Annotated, Literal

from msgspec import Meta
from msgspec.structs import asdict, replace

from build_tools.support.files import matches
from build_tools.support.typed import Table

SOURCE_FOLDER = "csrc"
# Beside unpacked wheels: the linker's arguments with which a library in PACKAGE/lib finds theirs once installed.
SEARCH_PATH_FILE = "search-path"

_PART = r"(?!\.\.?(/|$))[^/\\\x00-\x1f]+"
# A search path, or any path that starts outside the project. What it holds would be in no cache key.
_FOLDER = r"(^|[=,@ ])(-(I|L|isystem|iquote|idirafter|-include-path)|(-[\w-]*)?(\.\.)?/)"

_NATIVE = re.compile(r"-m(?:arch|tune|cpu)=native")

Name = Annotated[str, Meta(pattern=r"(?a)^\w[\w-]*\Z", description="named with letters, digits, _ and -")]
_Path = Annotated[
    str,
    Meta(pattern=rf"^(\./)?{_PART}(/{_PART})*/?\Z", description='a path below the project\'s root, such as "csrc/cpu"'),
]
_Sources = Annotated[tuple[_Path, ...], Meta(min_length=1, description='a list such as ["csrc"]')]
_Define = Annotated[
    str, Meta(pattern=r"(?a)^[A-Za-z_]\w*(\(.*\))?(=.*)?\Z", description='"NAME" or "NAME=VALUE", without -D')
]
_Flag = Annotated[
    str,
    Meta(
        pattern=rf"^(?!.*?{_FOLDER})[^\x00-\x1f]+\Z",
        description="a flag that names no folder (name the project's in include-dirs, and pin others in wheels)",
    ),
]


class Override(Table, frozen=True):
    """What some of a library's sources get on top. With a `processor`, they are compiled for that one alone."""

    sources: _Sources
    defines: tuple[_Define, ...] = ()
    flags: tuple[_Flag, ...] = ()
    processor: Literal["", "x86_64", "aarch64"] = ""


class LibraryTable(Table, frozen=True):
    sources: _Sources
    exclude: tuple[_Path, ...] = ()
    cuda: bool = False  # nvcc then compiles it, and takes its flags
    include_dirs: tuple[_Path, ...] = ()
    defines: tuple[_Define, ...] = ()
    flags: tuple[_Flag, ...] = ()
    link_flags: tuple[_Flag, ...] = ()
    wheels: tuple[str, ...] = ()  # lists of [tool.pinion.wheels], whose headers it sees
    link: tuple[_Flag, ...] = ()  # libraries in those wheels, by file name
    overrides: tuple[Override, ...] = ()

    def __post_init__(self) -> None:
        if self.link and not self.wheels:
            raise ValueError("link names files in its wheels, and it has none. Use link-flags")
        flags = [*self.flags, *(flag for each in self.overrides for flag in each.flags)]
        if native := _NATIVE.search(" ".join(flags)):
            raise ValueError(f"{native[0]} would tie the wheel to this machine. Name a level, as in -march=x86-64-v3")


class Library(LibraryTable, frozen=True):
    name: str = ""

    @classmethod
    def of(cls, name: str, table: LibraryTable) -> "Library":
        """With each path as git would write it."""
        fields = asdict(table)
        fields.update({key: _plain(fields[key]) for key in ("sources", "exclude", "include_dirs")})
        fields["overrides"] = tuple(replace(each, sources=_plain(each.sources)) for each in table.overrides)
        return cls(**fields, name=name)

    @property
    def file(self) -> str:
        return f"lib{self.name}.so"

    @property
    def key(self) -> str:
        return f"tool.pinion.libraries.{self.name}"

    @property
    def shared_links(self) -> list[str]:
        """What it needs of its wheels at run time."""
        return [name for name in self.link if not name.endswith(".a")]

    def overrides_of(self, source: str) -> list[Override]:
        return [override for override in self.overrides if matches(source, override.sources)]


def _plain(paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(path.removeprefix("./").rstrip("/") for path in paths)
