"""The build tools themselves as the distribution pinion-build, which has the version of the project that holds them."""

from pathlib import Path

from build_tools.descriptions.derived import require_no_drift
from build_tools.descriptions.pins import read_pins
from build_tools.descriptions.project import Project
from build_tools.descriptions.record import Source
from build_tools.making.wheel.tree import read_tree
from build_tools.support.files import matches

_PACKAGE = "build_tools"
_SETUPTOOLS = """
[tool.setuptools]
packages.find.include = ["build_tools*"]
package-data."*" = ["*"]
dynamic.version.file = "version.txt"
dynamic.dependencies.file = "requirements.txt"
"""


def lay_out(root: Path, folder: Path) -> Source:
    """Fill `folder` with a setuptools project that needs nothing outside it."""
    require_no_drift(pins := read_pins(root / _PACKAGE))
    project = Project.load(root)
    tree = read_tree(project)
    files = tree.contents(
        lambda name: matches(name, [_PACKAGE, *project.licence_files]) and not matches(name, ["*/_packaging"])
    )
    backend = (
        f'[build-system]\nbuild-backend = "setuptools.build_meta"\nrequires = ["setuptools=={pins["setuptools"]}"]'
    )
    texts = {
        "pyproject.toml": backend + pins.text[pins.text.index("\n[project]") :] + _SETUPTOOLS,
        "requirements.txt": "\n".join([*pins.group("build"), *pins.group("verbs")]),
        "version.txt": tree.source.version,
    }
    for name, content in (files | {name: text.encode() for name, text in texts.items()}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return tree.source
