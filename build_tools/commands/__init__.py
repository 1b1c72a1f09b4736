"""The verbs of `pinion-build`, a module each. automation/verbs has those that only this repository's checkout offers.

A module's docstring is its help. Its `run` takes the options, and may return an exit status. `ACTIONS` may list
further functions, each of which a word after the verb chooses.
"""

import ast
from pathlib import Path

_TOOLS = Path(__file__).parents[1]


def _modules(package: str) -> dict[str, str]:
    files = _TOOLS.glob(f"{package.replace('.', '/')}/[!_]*.py")
    return {file.stem: f"{_TOOLS.name}.{package}.{file.stem}" for file in files}


STANDALONE = _modules("commands")
VERBS = STANDALONE | _modules("automation.verbs")
# The verbs that take --verbose, to show each download and each compiled file.
BUILDING = ("build_extension", "build_matrix", "build_wheel", "develop", "install", "pins", "reproduce", "verify")


def description(verb: str) -> str:
    """Its module is not imported, so this needs none of its libraries."""
    return ast.get_docstring(ast.parse((_TOOLS.parent / f"{VERBS[verb].replace('.', '/')}.py").read_bytes())) or ""
