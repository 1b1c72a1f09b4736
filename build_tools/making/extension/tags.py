"""The Python and ABI tags that a wheel's binaries honour, whatever its project claims."""

import re
from collections.abc import Collection, Sequence
from pathlib import Path

from packaging.tags import Tag

from build_tools.fetch.wheelhouse import supported_tags
from build_tools.making.extension.loading import Loading
from build_tools.making.extension.native_text import native_texts
from build_tools.making.extension.shim.files import SOURCE, Compilation, ShimSettings
from build_tools.support.process import run

_PYTHON_SYMBOL = re.compile(r"\b_?Py\w+")
_LIMITED_API = re.compile(r"(?:-D|^|#\s*define\s+)Py_LIMITED_API\b(?:[=\s]+0x03([0-9a-fA-F]{2}))?")


def honoured_tags(
    claimed: Collection[Tag], python: str, loading: Loading, root: Path, compiled: Sequence[Compilation]
) -> tuple[list[tuple[str, str]], list[str]]:
    """Pairs such as ("cp312", "abi3"), and the change if they are not the claimed ones."""
    pairs = sorted({(tag.interpreter, tag.abi) for tag in claimed})
    supported = [(tag.interpreter, tag.abi) for tag in supported_tags(python)]
    if pairs == supported[:1] or not (fault := _fault(pairs, supported, loading, root, compiled)):
        return pairs, []
    return supported[:1], [f"Tagged it {'-'.join(supported[0])} in place of {'-'.join(pairs[0])}, since {fault}"]


def _fault(
    pairs: Sequence[tuple[str, str]],
    supported: Sequence[tuple[str, str]],
    loading: Loading,
    root: Path,
    compiled: Sequence[Compilation],
) -> str | None:
    if not set(pairs).intersection(supported):
        return "it was built for this Python"
    for member, binary in loading.binaries.items():
        if ".cpython-" in member or binary.undefined & loading.torch_python:
            return f"{member} is tied to one Python"
        used = set(filter(_PYTHON_SYMBOL.fullmatch, binary.undefined))
        if used and any(abi != "abi3" for _, abi in pairs):
            return f"{member} uses Python's C API"
        if used:
            oldest = min(int(interpreter.removeprefix("cp3")) for interpreter, _ in pairs)
            if beyond := sorted(used - _stable_symbols(root, oldest)):
                return f"{member} uses {beyond[0]}, which is not in the stable ABI of Python 3.{oldest}"
            if not _keeps_to_limited_api(root, compiled, oldest):
                return f"{member} was not compiled with the Py_LIMITED_API of Python 3.{oldest}"
    return None


def _stable_symbols(root: Path, minor: int) -> set[str]:
    headers = next(root.glob("python/include/python3*"))
    flags = (
        "-E",
        "-dD",
        "-P",
        f"-I{headers}",
        f"-DPy_LIMITED_API=0x03{minor:02x}0000",
        "-DPY_SSIZE_T_CLEAN",
        "-xc",
        "-",
    )
    text = run(
        [root / ShimSettings.read(root).programs["gcc"], *flags],
        stdin="#include <Python.h>\n#include <structmember.h>\n",
    )
    return set(_PYTHON_SYMBOL.findall(text))


def _keeps_to_limited_api(root: Path, compiled: Sequence[Compilation], minor: int) -> bool:
    """Without it, macros reach into objects whose layout changes, and no symbol shows that."""
    texts = [
        text.decode(errors="replace") for text in native_texts(root / SOURCE).values() if b"Py_LIMITED_API" in text
    ]
    found = [match for each in compiled for word in each.words if (match := _LIMITED_API.match(word))]
    found = found or [match for text in texts for match in _LIMITED_API.finditer(text)]
    # Every Python that torch runs on has the limited API of 3.10.
    return bool(found) and all(int(match[1] or "2", 16) <= max(minor, 10) for match in found)
