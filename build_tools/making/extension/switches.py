"""Finding the project's own switch that makes it compile its code. Each candidate is tried before it is advised."""

import ast
import json
import re
import shutil
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from build_tools.descriptions.extension import Choices
from build_tools.making.extension import startup
from build_tools.making.extension.backend import run_trial
from build_tools.making.extension.outcomes import Option
from build_tools.making.extension.shim.files import JOURNAL, SOURCE, Compilation, read_journal
from build_tools.making.extension.workspace import Workspace
from build_tools.support.console import log
from build_tools.support.files import walk

_TRIALS = 10
# The likeliest first.
_RANKS = (
    "FORCE_BUILD|SOURCE|PREBUILT|PRECOMPILED|WHEEL|DOWNLOAD",
    "_(OPS|EXT|EXTENSIONS?|KERNELS)$",
    "CUDA|GPU",
    "BUILD",
    "",
)
_NO_SWITCH = re.compile(r"(HOME|PATH|DIR|ROOT|VERSION|FLAGS|ARGS|STRING|JOBS|THREADS|ARCHS?|LIST)$|ROCM|HIP_|[a-z]")
_TURNS_OFF = re.compile(r"(^|_)(NO|SKIP|DISABLE|WITHOUT|CPU|USE_PRE[A-Z]+)(_|$)")
_OFF = ("", "0", "false", "no", "off", "n", "none", "cpu")


def has_begun(compiled: Sequence[Compilation], needs_cuda: bool) -> bool:
    """Whether the project came to compile its own code."""
    return any(each.is_the_projects and (each.program == "nvcc" or not needs_cuda) for each in compiled)


def find_switch(workspace: Workspace, source: Path, choices: Choices, needs_cuda: bool) -> Option | None:
    """It starts the workspace afresh from `source` for each trial.

    If no trial comes to its end, the first switch that made it compile will do.
    """
    root, second_best = workspace.root, None
    found = dict.fromkeys([*_from_reads(workspace, choices), *_from_text(source, choices)])
    ranked = sorted(
        found,
        key=lambda each: [
            not re.search(rank, f"{each.name}{each.value * (each.value[0] == '-')}".upper()) for rank in _RANKS
        ],
    )
    for switch in ranked[:_TRIALS]:
        log.info("Trying whether %s makes it compile", " ".join(switch.words()))
        shutil.rmtree(root / SOURCE)
        shutil.copytree(source, root / SOURCE, symlinks=True)
        (root / JOURNAL).write_bytes(b"")
        settings, variables = dict(choices.config_settings), dict(workspace.variables)
        if switch.key == "config-settings":
            settings[switch.name] = [*settings.get(switch.name, []), switch.value]
        else:
            variables[switch.name] = switch.value
        has_ended = run_trial(replace(workspace, variables=variables), settings)
        if has_begun(read_journal(root), needs_cuda):
            if has_ended:
                return switch
            second_best = second_best or switch
    return second_best


def _from_reads(workspace: Workspace, choices: Choices) -> Iterator[Option]:
    """The variables that its Python code read, with the values that it compares them with."""
    reads = workspace.root / (SOURCE + startup.READS)
    for name, places in map(json.loads, reads.read_bytes().splitlines() if reads.exists() else ()):
        if _NO_SWITCH.search(name) or (name in workspace.variables and name not in choices.variables):
            continue
        compared = [value for file, line in places[:3] for value in _compared_values(Path(file), line)]
        wanted = [value for value in compared if (value.lower() in _OFF) == bool(_TURNS_OFF.search(name)) and value]
        wanted.sort(key=lambda value: not re.search(r"(?i)cuda|gpu|nvidia", value))
        for value in wanted[:1] or ["0" if _TURNS_OFF.search(name) else "1"]:
            if choices.variables.get(name) != value:
                yield Option("env", value, name)


def _compared_values(file: Path, line: int) -> Iterator[str]:
    """In that line, or wherever a name that it assigns is compared."""
    try:
        nodes = list(ast.walk(ast.parse(file.read_bytes())))
    except (OSError, SyntaxError, ValueError):
        return

    def is_here(node: ast.Assign | ast.Compare) -> bool:
        return node.lineno <= line <= (node.end_lineno or 0)

    assigned = {ast.unparse(node.targets[0]) for node in nodes if isinstance(node, ast.Assign) and is_here(node)}
    for node in (node for node in nodes if isinstance(node, ast.Compare)):
        if is_here(node) or assigned & {each.id for each in ast.walk(node.left) if isinstance(each, ast.Name)}:
            operands = (each for right in node.comparators for each in getattr(right, "elts", [right]))
            yield from (
                each.value for each in operands if isinstance(each, ast.Constant) and isinstance(each.value, str)
            )


def _from_text(source: Path, choices: Choices) -> Iterator[Option]:
    """CMake's variables and options, and the options that setup.py looks for."""
    for path in walk(source):
        if (path.name in ("CMakeLists.txt", "setup.py") or path.suffix == ".cmake") and path.is_file():
            text = path.read_text(errors="replace")
            for name, value in re.findall(r"""ENV\{(\w*(?:CUDA|GPU|BUILD)\w*)\}"?(?:\s+STREQUAL\s+"?(\w+))?""", text):
                yield from [] if _NO_SWITCH.search(name) else [Option("env", value or "1", name)]
            for name in re.findall(r"""(?i)option\s*\(\s*(\w*(?:CUDA|GPU)\w*)\s+"[^"]*"\s*(?:OFF\s*)?\)""", text):
                yield Option("env", f"{choices.variables.get('CMAKE_ARGS', '')} -D{name}=ON".strip(), "CMAKE_ARGS")
            for option in re.findall(r"""["'](--[\w-]*(?:cuda|gpu)[\w-]*)["']\s+in\s+sys\.argv""", text):
                yield Option("config-settings", option, "--build-option")
