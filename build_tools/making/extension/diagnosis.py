"""Saying why a project's build failed, from its log."""

import re
from pathlib import Path

from build_tools.audit.report import printable

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_COMPILER_ERROR = re.compile(
    r"(?m)^(?!error:|FAILED)\S.*(?:: (?:fatal |catastrophic )?error|nvcc (?:fatal|error)|: cannot find -l).*"
)
_PYTHON_ERROR = re.compile(r"(?m)^(?:[\w.]*(?:Error|Exception|Unavailable)|error): .*")
_VARIABLE = re.compile(r"""(?:getenv|environ(?:\.get)?)[(\[]\s*["'](\w*(?:FORCE|BUILD|SOURCE)\w*)""")
_LINE_WIDTH = 300

_MEMORY = "The compiler was killed, most likely for want of memory. Set MAX_JOBS=1, or ask for fewer architectures."
_NO_NETWORK = "The project tries to download something, and its build has no network."
_CAUSES = {
    r"Killed signal terminated|out of memory|virtual memory exhausted|died due to signal 9|^Killed": _MEMORY,
    r"No module named '(\w+)": "The project does not declare that its build imports {0}. Add it with --requires.",
    r"'(?:[^']*/)?([^'/]+)', needed by .* missing|([^\s/:]+\.(?:cpp|cc|cu|c)): No such file|submodule": (
        "Some of the project's sources are missing, as from many an sdist. Build from its repository: git+URL@TAG."
    ),
    r"fatal error: (\S+): No such file": (
        "Neither the project, torch nor CUDA's wheels have {0}. If it is the project's own, build from its repository: "
        "git+URL@TAG. If a wheel has it, add that with --requires."
    ),
    r"URLError|ConnectionError|Network is unreachable|name resolution|Could not resolve host": _NO_NETWORK,
    r"No space left on device": "The disk is full. Free some space, or point TMPDIR at another.",
}


def explain(log: str, project: Path, killed: bool) -> str:
    """The first error of a compiler, or else the last of Python, and the cause if it is a known one."""
    log = _COLOUR.sub("", log)
    errors = (
        _COMPILER_ERROR.findall(log)[:1] or re.findall(r"(?m)^ninja: error.*", log) or _PYTHON_ERROR.findall(log)[-1:]
    )
    lines = [f"  {printable(line[:_LINE_WIDTH])}" for line in errors or log.splitlines()[-5:]]
    found = (
        cause.format(*match.groups())
        for sign, cause in _CAUSES.items()
        if (match := re.search(sign, "\n".join(errors)))
    )
    cause = _MEMORY if killed or re.search(next(iter(_CAUSES)), log, re.MULTILINE) else next(found, "")
    if cause == _NO_NETWORK:
        cause += f" Many projects have a variable that forces a build from source.{variables_hint(project)}"
    return "\n".join(filter(None, [*lines, cause]))


def variables_hint(project: Path) -> str:
    setup = project / "setup.py"
    names = sorted(set(_VARIABLE.findall(setup.read_text(errors="replace")))) if setup.is_file() else []
    return f" Its setup.py reads {', '.join(names)}; --env NAME=VALUE sets one." if names else ""
