"""The files that a wheel is made from, read once so that an edit during the build cannot tear it."""

from pathlib import Path

from build_tools.errors import ToolError
from build_tools.files import walk

GENERATED = "engine/lib/"

_FILES = ("LICENSE", "NOTICE", "README.md", "pyproject.toml", "setup.py", "versions.json")
# Going by suffix, not by git, gives the same set in a checkout and in an sdist, and leaves out editors' litter.
_FOLDERS = {
    "engine": (".py", ".pyi", ".typed", ".json", ".jinja"),
    "csrc": (".cpp", ".cu", ".cuh", ".h"),
    "build_tools": (".py",),
    "locks": (".txt", ".json"),
}


def read_tree(root: Path) -> dict[str, bytes]:
    """Contents by relative path, with the line ends that git stores, whatever a checkout turned them into."""
    names = list(_FILES)
    for folder, suffixes in _FOLDERS.items():
        paths = walk(root / folder) if (root / folder).is_dir() else ()
        names += [path.relative_to(root).as_posix() for path in paths if path.suffix in suffixes]
    tree = {}
    for name in sorted(names):
        if not name.startswith(GENERATED) and "/." not in name:
            try:
                tree[name] = (root / name).read_bytes().replace(b"\r\n", b"\n")
            except FileNotFoundError:
                raise ToolError(f"{root / name} is missing, and the build needs it. Restore it.") from None
    return tree


def under(folder: str, tree: dict[str, bytes]) -> dict[str, bytes]:
    return {name: content for name, content in tree.items() if name.startswith(f"{folder}/")}
