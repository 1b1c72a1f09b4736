"""A source tree, as its pyproject.toml describes it."""

import re
import shutil
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name
from packaging.version import Version

from build_tools.descriptions.libraries import SOURCE_FOLDER, Library
from build_tools.descriptions.locks import Locks
from build_tools.descriptions.pins import Pins, read_pins
from build_tools.support.errors import UsageError
from build_tools.support.files import matches, read_text
from build_tools.support.git import git, is_repository
from build_tools.support.typed import suggestion

# What setuptools takes where pyproject.toml names none.
_LICENCE_FILES = ("LICEN[CS]E*", "COPYING*", "NOTICE*", "AUTHORS*")
_BUILD_FILES = ("pyproject.toml", "setup.py", "versions.json", "locks", "build_tools")
_HEADERS = ("*.h", "*.hh", "*.hpp", "*.cuh", "*.inl")
_NO_PACKAGES = ("benchmarks", "docs", "examples", "scripts", "test", "tests", "tools")
# What in each would be a setting of the package. A setup.py of an earlier release gives a version and cmdclass.
_SETUPTOOLS_FILES = {
    "MANIFEST.in": r"(?m)^(\w.*)",
    "setup.cfg": r"(?m)^(\[(metadata|options|[bs]dist|build).*)",
    "setup.py": r"(?s)\bsetup\(.*?((?!version|cmdclass)\b\w+\s*=|\*\*)",
}
_WHAT_SHIPS = "Every file that git does not ignore ships, in each package of tool.setuptools.packages.find.include."


@dataclass(frozen=True)
class Project:
    root: Path
    name: str
    package_root: str  # "" or a folder such as "src/"
    packages: tuple[str, ...]  # globs for the folders there, each of which ships whole
    libraries: tuple[Library, ...]
    pins: Pins
    library_folder: str  # where the wheel has what the build makes, inside a package

    @classmethod
    def load(cls, root: Path) -> "Project":
        pins = read_pins(root)
        _refuse_unhonoured_settings(pins)
        try:
            _check_version(pins)
            libraries, (where, packages) = _libraries(pins), _packages(pins)
            name = pins.pyproject.project.name
            return cls(root, name, where, packages, libraries, pins, _library_folder(pins, where, packages))
        except ValueError as error:
            raise UsageError(f"{root / 'pyproject.toml'} is not valid: {error}") from None

    @property
    def locks(self) -> Locks:
        return Locks(self.root)

    @cached_property
    def is_checkout(self) -> bool:
        """Whether it is a git repository with a commit, or a folder that the commit of one around it holds.

        Such a folder needs a version of its own, since the tags there may be another project's.
        """
        verify = ("rev-parse", "--quiet", "--verify")
        if is_repository(self.root):
            return bool(git(self.root, *verify, "HEAD", success=(0, 1)))
        is_sdist, is_inside = (self.root / "PKG-INFO").exists(), any(map(is_repository, self.root.resolve().parents))
        if is_sdist or not (is_inside and self.static_version and shutil.which("git")):
            return False
        return bool(git(self.root, *verify, "HEAD:./pyproject.toml", success=(0, 1, 128)))

    @property
    def static_version(self) -> str | None:
        version = self.pins.pyproject.project.version
        return version and str(Version(version))

    @cached_property
    def licence_files(self) -> tuple[str, ...]:
        """Globs."""
        globs = self.pins.pyproject.project.license_files
        globs = _LICENCE_FILES if globs is None else globs
        return (*(Path(glob).as_posix() for glob in globs), *self._named_file("license"))

    @cached_property
    def readme(self) -> list[str]:
        """The file of the description, if it has one."""
        readme = self.pins.project.get("readme")
        return [Path(readme).as_posix()] if isinstance(readme, str) else self._named_file("readme")

    @cached_property
    def native_folders(self) -> tuple[str, ...]:
        """All that the compilers may read of the tree, as globs: the include folders, and each source's top folder.

        A source that lies at the root brings the headers there.
        """
        folders = [SOURCE_FOLDER]
        for library in self.libraries:
            folders += library.include_dirs
            for pattern in library.sources:
                folders.append("/".join(pattern.split("/")[: 2 if self.is_in_package_root(pattern) else 1]))
                folders += _HEADERS if "/" not in pattern and "." in pattern else ()
        return tuple(dict.fromkeys(folders))

    @property
    def file_name(self) -> str:
        return _file_name(self.name)

    @property
    def library_path(self) -> Path:
        """Where an editable install has what the build makes."""
        return self.root / self.package_root / self.library_folder

    def is_in_package_root(self, name: str) -> bool:
        """Whether it lies in a folder of that root which is not the project's own, such as src/csrc/."""
        return bool(self.package_root) and name.startswith(self.package_root) and name.count("/") > 1

    def is_in_package(self, name: str) -> bool:
        top, slash, _ = name.removeprefix(self.package_root).partition("/")
        return name.startswith(self.package_root) and bool(slash) and top.isidentifier() and matches(top, self.packages)

    def is_input(self, name: str) -> bool:
        """Whether the wheel depends on this file of the tree."""
        if self.is_in_package(name) or name in self.readme:
            return True
        return matches(name, (*_BUILD_FILES, *self.native_folders, *self.licence_files))

    def _named_file(self, key: str) -> list[str]:
        table = self.pins.project.get(key)
        return [Path(str(table["file"])).as_posix()] if isinstance(table, dict) and "file" in table else []


def _file_name(name: str) -> str:
    """A project's name as files spell it."""
    return canonicalize_name(name).replace("-", "_")


def _packages(pins: Pins) -> tuple[str, tuple[str, ...]]:
    """Where they lie, and their globs. By default that is the one named as the project, or else the only one."""
    find = pins.pyproject.tool.setuptools.packages.find
    roots = [f"{Path(where)}/".removeprefix("./") for where in find.where] or ["src/", ""]
    globs = tuple(dict.fromkeys(pattern.partition(".")[0] for pattern in find.include))
    own = _file_name(pins.pyproject.project.name)
    for path in globs[:1] or (own, own.replace("_", "/", 1)):  # acme-ops may be acme/ops/, in a namespace.
        if found := [where for where in roots if any((pins.root / where).glob(f"{path}/**/*.py"))]:
            return found[0], globs or (path.partition("/")[0],)
    if globs:
        return roots[-1], globs
    for where in roots:
        names = [path.parent.name for path in (pins.root / where).glob("*/__init__.py")]
        if len(names := [name for name in names if name.isidentifier() and name not in _NO_PACKAGES]) == 1:
            return where, tuple(names)
    raise ValueError(
        f"there is no package {own}/ or src/{own}/. Add its __init__.py, or name the packages in "
        '[tool.setuptools.packages.find], as in include = ["name"].'
    )


def _library_folder(pins: Pins, where: str, packages: tuple[str, ...]) -> str:
    """By default in the package that is named as the project, or else the first. Others share a namespace's folder."""
    top, own = pins.root / where, _file_name(pins.pyproject.project.name)
    paths = (each for glob in packages for path in sorted(top.glob(glob)) for each in _past_namespaces(path))
    homes = [path.relative_to(top).as_posix() for path in paths] or [packages[0].removesuffix("*")]
    home = next((each for each in homes if each.replace("/", "_").lower() == own), homes[0])
    folder = pins.settings.library_folder or f"{home}/lib"
    if not matches(folder, packages):
        raise ValueError('tool.pinion.library-folder must name a folder in one of the packages, such as "name/lib".')
    return folder


def _past_namespaces(folder: Path) -> Iterator[Path]:
    if folder.is_dir() and folder.name.isidentifier():
        if any(folder.glob("*.py")):
            yield folder
        else:
            yield from (each for path in sorted(folder.iterdir()) for each in _past_namespaces(path))


def _libraries(pins: Pins) -> tuple[Library, ...]:
    settings, installed = pins.settings, {canonicalize_name(Requirement(spec).name) for spec in pins.group("project")}
    if not (libraries := tuple(Library.of(*item) for item in settings.libraries.items())):
        raise ValueError('it declares no library. Add [tool.pinion.libraries.NAME], with sources = ["csrc"].')
    for library in libraries:
        for group in (group for group in library.wheels if group not in settings.wheels):
            cure = suggestion(group, settings.wheels)
            raise ValueError(f"{library.key}.wheels names {group!r}, which is no list in [tool.pinion.wheels]. {cure}")
        names = [Requirement(spec).name for group in library.wheels for spec in settings.wheels[group]]
        if library.shared_links and not installed.intersection(map(canonicalize_name, names)):
            raise ValueError(
                f"{library.key} links {library.shared_links[0]}, which users would lack. "
                f"Add {' or '.join(names)} to project.dependencies."
            )
    return libraries


def _check_version(pins: Pins) -> None:
    metadata = pins.pyproject.project
    if metadata.dynamic != (() if metadata.version else ("version",)):
        raise ValueError(
            'only the version can be dynamic. Write version = "1.0", or dynamic = ["version"] to take it from git.'
        )
    Version(metadata.version or "0")


def _refuse_unhonoured_settings(pins: Pins) -> None:
    """setuptools would act on these, and has no part in packing the wheel."""
    root, tools = pins.root, pins.document["tool"]
    found = [f"tool.{name}" for name in ("distutils", "setuptools_scm", "vcs-versioning", "wheel") if name in tools]
    for name, pattern in _SETUPTOOLS_FILES.items():
        if (root / name).is_file() and (setting := re.search(pattern, read_text(root / name))):
            found.append(f"{name} ({setting[1]})")
    if found:
        raise UsageError(f"the build does not honour {', '.join(sorted(found))}. Remove it.\n{_WHAT_SHIPS}")
