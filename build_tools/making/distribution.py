"""The build tools themselves as the distribution pinion-build, with a copy of their pins inside."""

from pathlib import Path

from build_tools.descriptions.derived import VERSIONS, require_no_drift
from build_tools.descriptions.locks import CARRIED
from build_tools.descriptions.project import Project
from build_tools.descriptions.record import Source
from build_tools.making.wheel.source import identify
from build_tools.making.wheel.tree import read_tree
from build_tools.support.files import matches, parse_toml, read_text

_PACKAGE = "build_tools"
_SETTINGS = f"{_PACKAGE}/pyproject.toml"


def lay_out(root: Path, folder: Path) -> Source:
    """Fill `folder` with a setuptools project that needs nothing outside it."""
    require_no_drift(root)
    project = Project.load(root)
    pins, tree, settings = project.pins, read_tree(project), read_text(root / _SETTINGS)
    source = identify(project, tree)

    files = tree.contents(lambda name: matches(name, [_PACKAGE, *project.licence_files]))
    files = {name: content for name, content in files.items() if not matches(name, [_SETTINGS, "*/_packaging"])}
    carried = tree.contents(lambda name: matches(name, ["pyproject.toml", VERSIONS, "locks"]))
    files |= {f"{_PACKAGE}/{CARRIED.name}/{name}": content for name, content in carried.items()}

    others = parse_toml(settings)["tool"]["pinion"]["also-requires"]
    backend = (
        f'[build-system]\nbuild-backend = "setuptools.build_meta"\nrequires = ["setuptools=={pins["setuptools"]}"]'
    )
    texts = {
        "pyproject.toml": backend + settings[settings.index("\n[project]") :],
        "requirements.txt": "\n".join(
            [*pins.groups["build"], *(f"{name}=={pins[name.partition('[')[0]]}" for name in others)]
        ),
        "version.txt": source.version,
    }
    for name, content in (files | {name: text.encode() for name, text in texts.items()}).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return source
