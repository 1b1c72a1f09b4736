"""Saying why a project's build failed, from its log and the shims' journal."""

import re
from collections.abc import Sequence

from build_tools.audit.report import printable
from build_tools.making.extension import offline
from build_tools.making.extension.shim.files import Compilation

_COLOUR = re.compile(r"\x1b\[[0-9;]*[mK]")
_TOOL_ERROR = re.compile(
    r"(?m)^(?!error:|FAILED)(?:"
    r"\S.*: (?:fatal |catastrophic |internal compiler )?[Ee]rror\b"  # gcc, as and nvcc's front end
    r"|(?:nvcc|ptxas|nvlink|fatbinary)\b.*\b(?:fatal|error) +:"
    r"|.*(?:undefined reference to|multiple definition of|: cannot find |can not be used when making)"
    r").*"
)
_CMAKE_ERROR = re.compile(r"(?m)^CMake Error.*(?:\n+ .*){0,4}")
_PYTHON_ERROR = re.compile(r"(?m)^(?:[\w.]*(?:Error|Exception|Unavailable)|error)(?:: .*)?$")
_A_COMMAND_FAILED = re.compile(r"(?i)command .* (failed|returned)|(Compile|Link)Error|Error compiling|build failed")
_MISSING_MODULE = re.compile(r"No module named '(\w+)")
_LINE_WIDTH = 300

WITH_PKG_RESOURCES = "setuptools<81"
# Where a module is not named as its package is.
_PACKAGES = {
    "attr": "attrs",
    "cpuinfo": "py-cpuinfo",
    "cv2": "opencv-python-headless",
    "distutils": "setuptools",
    "git": "GitPython",
    "google": "protobuf",
    "PIL": "pillow",
    "pkg_resources": WITH_PKG_RESOURCES,
    "pynvml": "nvidia-ml-py",
    "skbuild": "scikit-build",
    "sklearn": "scikit-learn",
    "tvm_ffi": "apache-tvm-ffi",
    "yaml": "pyyaml",
}
_CAUSES = {
    _MISSING_MODULE.pattern: "The project does not declare that its build imports {0}.",
    r"URLError|ConnectionError|Network is unreachable|name resolution|Could(n't| not) resolve host": (
        "The project tries to download something, and its build has no network."
    ),
    r"needed by .* missing|\.(?:cpp|cc|cu|c): No such file|submodule|Cannot find source file": (
        "Some of the project's sources are missing, as from many an sdist. Build from its repository: git+URL@TAG."
    ),
    r"fatal error: (\S+): No such file": (
        "Neither the project, torch nor CUDA's wheels have {0}. If it is the project's own, build from its repository: "
        "git+URL@TAG."
    ),
    r"cannot find -l([^\s:]+)": "Neither the project, torch nor CUDA's wheels have lib{0}, and a build sees no others.",
    r"not supported on \.target '(\w+)": "That code is not for {0}. Leave that architecture out of --cuda-archs.",
    r"target specific option mismatch": (
        "That code needs more than every x86-64 has. --env CXXFLAGS=-march=x86-64-v3 allows AVX2, and v4 AVX-512."
    ),
    offline.REFUSED: "So the build cannot be cut off from the network. Run it on a system that allows either.",
}


def first_error(log: str, compiled: Sequence[Compilation]) -> list[str]:
    """Projects also try compilations that may fail, so an error counts only if the build stopped for it."""
    log = _COLOUR.sub("", log)
    last = _PYTHON_ERROR.findall(log)[-1:]
    stopped_by_a_tool = not last or _A_COMMAND_FAILED.search(last[0])
    failed = [_COLOUR.sub("", each.errors) for each in compiled if each.status] if stopped_by_a_tool else []
    for text in [log.partition("\nFAILED: ")[2], *failed[-1:]]:
        if found := _TOOL_ERROR.search(text):
            return [found[0]]
    if found := _CMAKE_ERROR.search(log) or re.search(r"(?m)^ninja: error.*", log):
        return [line for line in found[0].splitlines() if line.strip()]
    if stopped_by_a_tool and (found := _TOOL_ERROR.search(log)):
        return [found[0]]
    return last if last and ":" in last[0] and not stopped_by_a_tool else log.strip().splitlines()[-5:]


def explain(log: str, compiled: Sequence[Compilation]) -> str:
    """The first real error, and its cause if that is a known one."""
    errors = first_error(log, compiled)
    text = "\n".join(errors)
    causes = (cause.format(*match.groups()) for sign, cause in _CAUSES.items() if (match := re.search(sign, text)))
    return "\n".join(filter(None, [*(f"  {printable(line[:_LINE_WIDTH])}" for line in errors), next(causes, "")]))


def missing_module(explanation: str) -> tuple[str, str]:
    """The one that the build could not import and the requirement that has it, or two empty strings."""
    module = match[1] if (match := _MISSING_MODULE.search(explanation)) else ""
    return module, _PACKAGES.get(module, module)
