"""The files that a wheel or an sdist is made from, read once so that an edit during the build cannot tear it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from packaging.version import Version

from build_tools.descriptions.project import Project
from build_tools.descriptions.record import Source
from build_tools.making.wheel.checkout import Checkout, File, read_file, walk_through_links
from build_tools.making.wheel.source import identify, noted_files
from build_tools.support.errors import UsageError
from build_tools.support.files import content_digest, matches
from build_tools.support.ignored import ignorer, is_litter, with_folders

_MOVE = "Move it elsewhere, or name another folder in library-folder of [tool.pinion]."
_GENERATED = ("lib*.so*", "*_record.json", ".*", "__pycache__")


@dataclass(frozen=True)
class Tree:
    project: Project
    files: Mapping[str, File]  # by relative path
    digest: str  # of what the wheel depends on
    source: Source

    @property
    def stem(self) -> str:
        """How the names of its wheels and sdists start."""
        return f"{self.project.file_name}-{Version(self.source.version)}"

    def contents(self, wanted: Callable[[str], bool]) -> dict[str, bytes]:
        return {name: file.content for name, file in self.files.items() if wanted(name)}


def read_tree(project: Project, others: Sequence[str] | None = None) -> Tree:
    """What the wheel depends on: all of it that git does not ignore, or in a copy would not.

    With `others`, the other tracked files too. Outside a checkout, those are the listed ones that are still there.
    """
    root, generated = project.root, project.package_root + project.library_folder
    checkout = Checkout(root) if project.is_checkout else None
    tracked = checkout.tracked if checkout else set(others or noted_files(root))
    known, is_ignored = with_folders(tracked), ignorer(root, tracked, look_above=True)
    if checkout and generated in known:
        raise UsageError(f"git tracks files in {generated}/, which is for what the build makes. {_MOVE}")
    if own := [path for path in project.library_path.glob("*") if not matches(path.name, _GENERATED)]:
        raise UsageError(f"{own[0]} would be left out, as its folder is for what the build makes. {_MOVE}")

    def is_needed(name: str) -> bool:
        if others is not None and (name in known or with_folders([name]) & tracked):  # or lies behind a tracked link
            return True
        # A package, or a folder above an include folder, may itself be a link or a submodule.
        return project.is_input(name) or (not (root / name).is_file() and _leads_to_input(project, name))

    def is_wanted(name: str) -> bool:
        return name != generated and is_needed(name) and (name in known or not (is_litter(name) or is_ignored(name)))

    paths = dict(walk_through_links(root, is_wanted))
    if odd := [name for name in paths if "\\" in name or not name.isprintable()]:
        raise UsageError(f"{odd[0]!r} has a backslash, a control character or bytes that are not UTF-8. Rename it.")
    read = checkout.read if checkout else read_file
    files = {name: read(path) for name, path in paths.items() if not path.is_dir()}
    uncommitted = {name for name, file in files.items() if not file.committed}
    if checkout:
        links = {name: path for name, path in paths.items() if path.is_symlink()}
        checkout.require_present(is_needed, links.values())
        uncommitted |= checkout.changed | {name for name, link in links.items() if not checkout.has_link(link)}
    digest = content_digest({name: file.content for name, file in files.items() if project.is_input(name)})
    return Tree(project, files, digest, identify(project, digest, sorted(uncommitted)))


def _leads_to_input(project: Project, folder: str) -> bool:
    # What lies below the first part of a glob is not worth telling apart.
    globs = [glob.partition("/")[0] for glob in project.licence_files if "/" in glob]
    is_above = any(
        path.startswith(f"{folder}/") for path in (*project.native_folders, *project.readme, project.package_root)
    )
    return is_above or matches(folder, globs) or project.is_input(f"{folder}/file")
