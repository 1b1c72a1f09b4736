"""The files that a wheel or an sdist is made from, read once so that an edit during the build cannot tear it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from build_tools.descriptions.project import Project
from build_tools.making.wheel.checkout import Checkout, File, read_plainly
from build_tools.making.wheel.copied import noted_files
from build_tools.support.errors import UsageError
from build_tools.support.files import content_digest, matches
from build_tools.support.ignored import ignorer, is_litter

_MOVE = "Move it elsewhere, or name another folder in library-folder of [tool.pinion]."
_GENERATED = ("lib*.so*", "*_record.json", ".*", "__pycache__")


@dataclass(frozen=True)
class Tree:
    files: Mapping[str, File]  # by relative path
    uncommitted: list[str]  # the names under which a checkout differs from its commit

    def contents(self, wanted: Callable[[str], bool]) -> dict[str, bytes]:
        return {name: file.content for name, file in self.files.items() if wanted(name)}

    def digest(self, project: Project) -> str:
        """Of what the wheel depends on."""
        return content_digest(self.contents(project.is_input))


def read_tree(project: Project, others: Sequence[str] | None = None) -> Tree:
    """What the wheel depends on: all of it that git does not ignore, or in a copy would not.

    With `others`, the other tracked files too. Outside a checkout, those are the listed ones that are still there.
    """
    tree = _read_checkout(project, others is not None) if project.is_checkout else _read_copy(project, others or ())
    if own := [path for path in project.library_path.glob("*") if not matches(path.name, _GENERATED)]:
        raise UsageError(f"{own[0]} would be left out, as its folder is for what the build makes. {_MOVE}")
    if odd := [name for name in tree.files if "\\" in name or not name.isprintable()]:
        raise UsageError(f"{odd[0]!r} has a backslash, a control character or bytes that are not UTF-8. Rename it.")
    return tree


def _read_checkout(project: Project, whole: bool) -> Tree:
    checkout, generated = Checkout(project.root), [project.package_root + project.library_folder]
    if kept := sorted(name for name in checkout.tracked if matches(name, generated)):
        raise UsageError(f"git tracks {kept[0]}, and {generated[0]}/ is for what the build makes. {_MOVE}")
    # git's answers have U+FFFD for bytes that are not UTF-8.
    if odd := [name for name in checkout.tracked | checkout.untracked if "\ufffd" in name and project.is_input(name)]:
        raise UsageError(f"the name {odd[0]!r} has bytes that are not UTF-8. Rename it.")

    def is_needed(name: str) -> bool:
        # A package, or a folder above an include folder, may itself be a link or a submodule.
        return project.is_input(name) or (not (project.root / name).is_file() and _leads_to_input(project, name))

    names = {name for name in checkout.tracked if whole or is_needed(name)}
    untracked = (name for name in checkout.untracked if not (matches(name, generated) or is_litter(name)))
    files = dict(found for name in sorted(names.union(filter(is_needed, untracked))) for found in checkout.read(name))
    files = {name: file for name, file in files.items() if not matches(name, generated)}
    return Tree(files, sorted(checkout.changed | {name for name, file in files.items() if not file.committed}))


def _read_copy(project: Project, others: Sequence[str]) -> Tree:
    is_ignored = ignorer(project.root, noted := others or noted_files(project.root), look_above=True)

    def is_wanted(name: str) -> bool:
        is_needed = project.is_input(name) or ((project.root / name).is_dir() and _leads_to_input(project, name))
        return is_needed and project.root / name != project.library_path and not (is_ignored(name) or is_litter(name))

    names = [path.name for path in project.root.iterdir() if is_wanted(path.name)]
    names += [name for name in others if (project.root / name).is_file()]
    names += [name for name in noted if is_litter(name) and project.is_input(name) and (project.root / name).is_file()]
    files = (found for name in sorted(names) for found in read_plainly(name, project.root / name, is_wanted))
    return Tree(dict(files), [])


def _leads_to_input(project: Project, folder: str) -> bool:
    # What lies below the first part of a glob is not worth telling apart.
    globs = [glob.partition("/")[0] for glob in project.licence_files if "/" in glob]
    is_above = any(
        path.startswith(f"{folder}/") for path in (*project.native_folders, *project.readme, project.package_root)
    )
    return is_above or matches(folder, globs) or project.is_input(f"{folder}/file")
