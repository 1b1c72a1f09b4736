"""A project with none of Pinion's files: a pyproject.toml, a package and a source."""

from checkout import LOCKS
from tiny_project import EXPORT, TinyProject

from build_tools.descriptions.derived import MANIFEST, manifest_json
from build_tools.descriptions.locks import INPUTS, InputsFile
from build_tools.descriptions.pins import read_pins

PYPROJECT = """\
[build-system]
requires = []
build-backend = "build_tools.backend"

[project]
name = "My.Ops"
version = "1.0"
dependencies = ["torch>=2.10"]

[tool.pinion.libraries.ops]
sources = ["csrc"]
"""


def plain_project(root, where=""):
    """Locked to the headers that this checkout has, so that nothing is fetched."""
    project = TinyProject(root)
    project.write("pyproject.toml", PYPROJECT)
    project.write(f"{where}my_ops/__init__.py", "")
    project.write("tests/__init__.py", "")
    project.write("csrc/answer.cpp", f"{EXPORT} int answer() {{ return 42; }}\n")
    project.write(INPUTS, inputs := InputsFile({}, {}, torch=LOCKS.inputs().torch).to_json())
    project.write(MANIFEST, manifest_json(read_pins(root), {INPUTS: inputs}))
    return project
