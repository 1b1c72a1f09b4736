"""Installing a project's folder into an environment, so that an edit to its Python takes effect at once."""

from pathlib import Path

from build_tools.descriptions.project import Project
from build_tools.fetch.environments import Environment
from build_tools.making.wheel.archive import small_member
from build_tools.making.wheel.metadata import pack_wheel, read_metadata
from build_tools.making.wheel.tree import Tree, read_tree
from build_tools.support.cache import Cache

# A folder on sys.path would bring its tests and scripts too. A real package there comes first, as it would with one.
_FINDER = """\
import sys
from importlib.machinery import PathFinder


class Finder:
    @staticmethod
    def find_spec(name, path=None, target=None):
        folder = {folders!a}.get(name)
        return folder and PathFinder.find_spec(name, [*(path or sys.path), folder])


sys.meta_path.insert(0, Finder)
"""


def editable_wheel(project: Project, out: Path) -> Path:
    """A wheel that leads to the packages where they lie."""
    tree, module = read_tree(project), f"_editable_{project.file_name}"
    texts = {f"{module}.pth": f"import {module}\n", f"{module}.py": _FINDER.format(folders=_folders(project, tree))}
    members = {name: small_member(text.encode()) for name, text in texts.items()}
    return pack_wheel(tree, read_metadata(tree), "py3-none-any", members, {}, out)


def _folders(project: Project, tree: Tree) -> dict[str, str]:
    """The folder that holds each package. Those in a namespace are named too, as another finder may serve that."""
    folders = {}
    for name in sorted(name for name in tree.files if project.is_in_package(name)):
        parts = name.removeprefix(project.package_root).removesuffix(".py").split("/")
        for depth in range(len(parts)):
            folder = project.root.absolute().joinpath(project.package_root, *parts[:depth])
            if depth and (folder / "__init__.py").exists():
                break
            folders[".".join(parts[: depth + 1])] = str(folder)
    return folders


def install_editable(project: Project, environment: Environment, *options: str) -> None:
    """Its libraries must be in place already. The options are those of `pip install`."""
    with Cache.from_environment().scratch() as scratch:
        environment.install(*options, f"--reinstall-package={project.name}", editable_wheel(project, scratch))
