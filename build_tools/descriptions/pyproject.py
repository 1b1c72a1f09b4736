"""The parts of pyproject.toml that the tools read, with their defaults. docs/libraries.md describes the keys."""

from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field
from packaging.licenses import InvalidLicenseExpression, canonicalize_license_expression

from build_tools.descriptions.libraries import LibraryTable, Name
from build_tools.descriptions.record import SIZE_LIMIT, Megabytes
from build_tools.descriptions.target import OLDEST
from build_tools.support.typed import Table

_Python = Annotated[str, Meta(pattern=r"^3\.\d\d\Z", description='a text in quotes, such as "3.11"')]
_Architecture = Annotated[str, Meta(pattern=r"^[1-9]\d?\.\d\Z", description='a text in quotes, such as "8.0"')]
_Requirements = Annotated[tuple[str, ...], Meta(description='a list of requirements, such as ["name==1.0"]')]
_Pins = Annotated[tuple[str, ...], Meta(min_length=1, description='a list of pins, such as ["name==1.0"]')]
_Folder = Annotated[str, Meta(pattern=r"^\w+(/\w+)+\Z", description='a folder in a package, such as "name/lib"')]
_Package = Annotated[
    str, Meta(pattern=r"^[A-Za-z_]\w*\*?(\.\*)?\Z", description='a top-level package, such as "name" or "name*"')
]
_Where = Annotated[str, Meta(pattern=r"^(\.|(\./)?[\w-]+)/?\Z", description='"." or a folder in it, such as "src"')]
_LicenceGlob = Annotated[
    str,
    Meta(
        pattern=r"^(?!/|.*\.\.|.*([^/]\*\*|\*\*[^/])).*[^./].*\Z",
        description='one of the paths below the root, such as "LICENSE" or "licenses/*"',
    ),
]


class Unpacked(Table, frozen=True):
    """Named lists of what is unpacked and never installed. One replaces the tool's list of that name."""

    wheels: dict[Name, _Pins] = field(default_factory=dict)
    conda: dict[Name, _Pins] = field(default_factory=dict)


class Settings(Unpacked, frozen=True):
    """[tool.pinion]"""

    libraries: dict[Name, LibraryTable] = field(default_factory=dict)
    library_folder: _Folder | None = None
    cuda_architectures: str = "8.0 9.0 10.0 12.0"
    oldest_cuda_architecture: _Architecture = OLDEST
    nccl: Literal["full", "pruned", "none"] | None = None
    pip_toolchain: Literal["pinned", "system"] = "pinned"
    python: _Python | None = None
    size_limit: Megabytes = SIZE_LIMIT
    size_limit_with_full_nccl: Megabytes | None = None
    aarch64: Unpacked | None = None
    locks: dict[Name, tuple[str, ...]] = field(default_factory=dict)
    separate_locks: dict[Name, tuple[str, ...]] = field(default_factory=dict)
    develop_lock: Name | None = None
    offline_locks: tuple[Name, ...] = ()
    locks_stop_at_python: _Python = "3.15"
    locks_without_dependencies: tuple[str, ...] = ()
    versions_json: dict[Name, str] = field(default_factory=dict)


class _Find(Table, frozen=True):
    include: tuple[_Package, ...] = ()
    where: Annotated[tuple[_Where, ...], Meta(max_length=1, description="a list of one folder")] = ()


class _Packages(Table, frozen=True):
    find: _Find = _Find()


class _Setuptools(Table, frozen=True):
    """Its other keys would choose other files, and setuptools has no part in packing."""

    packages: Annotated[_Packages, Meta(description='a table, such as { find = { include = ["name"] } }')] = _Packages()


class _Tools(Struct, frozen=True):
    pinion: Settings
    setuptools: _Setuptools = _Setuptools()
    cibuildwheel: dict[str, Any] = field(default_factory=dict)


class _Metadata(Table, frozen=True):
    """[project]"""

    name: str
    version: str | None = None
    dynamic: tuple[str, ...] = ()
    requires_python: str = ""
    dependencies: _Requirements = ()
    optional_dependencies: dict[str, _Requirements] = field(default_factory=dict)
    scripts: dict[str, str] = field(default_factory=dict)
    gui_scripts: dict[str, str] = field(default_factory=dict)
    entry_points: dict[str, dict[str, str]] = field(default_factory=dict)
    license_files: tuple[_LicenceGlob, ...] | None = None
    license: str | dict[str, str] | None = None
    readme: str | dict[str, str] | None = None
    # pyproject-metadata checks these.
    authors: Any = None
    classifiers: Any = None
    description: Any = None
    import_names: Any = None
    import_namespaces: Any = None
    keywords: Any = None
    maintainers: Any = None
    urls: Any = None

    def __post_init__(self) -> None:
        try:
            if isinstance(self.license, str):
                canonicalize_license_expression(self.license)
        except InvalidLicenseExpression:
            raise ValueError(f'license is {self.license!r}. Write it as SPDX does, such as "Apache-2.0"') from None


class Pyproject(Struct, frozen=True, rename="kebab"):
    project: _Metadata
    tool: _Tools
    dependency_groups: dict[str, list[Any]] = field(default_factory=dict)
