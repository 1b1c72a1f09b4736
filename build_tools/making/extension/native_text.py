"""What the text of a project's C++ and CUDA files tells, without a compiler."""

import os
import re
from collections.abc import Mapping
from pathlib import Path

from build_tools.support.files import content_digest, walk, write_text

UNITS = (".c", ".cc", ".cpp", ".cxx", ".cu")
_NATIVE = re.compile(r"\.(c|cc|cpp|cxx|cu|h|hh|hpp|hxx|cuh|inl|inc|ipp|tcc|tpp|def)$")
_INCLUDED = re.compile(rb'#\s*include\s*["<](?:[^">\n]*/)?([^">\n]+)')
_DECLARES_LERP = re.compile(rb"(?<!return)(?<=[\w>&*])\s+lerp\s*\([^()]*,[^()]*,[^()]*\)\s*(?:noexcept\s*)?[{;]")
_HIDING = """\
#pragma GCC system_header
{before}
#pragma push_macro("lerp")
#undef lerp
#define lerp pinion_hidden_lerp
#include_next <{header}>
#pragma pop_macro("lerp")
"""


def native_texts(folder: Path) -> dict[Path, bytes]:
    files = (path for path in walk(folder) if _NATIVE.search(path.name) and path.is_file())
    return {path.relative_to(folder): path.read_bytes() for path in files}


def included_names(texts: Mapping[Path, bytes]) -> set[str]:
    return {os.fsdecode(name) for text in texts.values() for name in _INCLUDED.findall(text)}


def headers_digest(texts: Mapping[Path, bytes]) -> str:
    """Of all that nvcc could include of the project, whatever `#if` stands in the way."""
    included = included_names(texts)
    return content_digest(
        {str(path): texts[path] for path in texts if path.suffix not in UNITS or path.name in included}
    )


def hide_lerp(texts: Mapping[Path, bytes], folder: Path) -> bool:
    """If the project has its own lerp, write headers that keep C++20's out of its way.

    This cannot wait for an error: the new one may as well win over the project's in silence.
    """
    mentions = [text for text in texts.values() if b"lerp" in text]
    if not any(map(_DECLARES_LERP.search, mentions)):
        return False
    before = "#ifdef __cplusplus\n#include <cmath>\nnamespace std { void pinion_hidden_lerp(); }\n#endif"
    write_text(folder / "math.h", _HIDING.format(before=before, header="math.h"))
    if not any(b"std::lerp" in text for text in mentions):  # Then `using namespace std` brings in none either.
        write_text(folder / "cmath", _HIDING.format(before="", header="cmath"))
    return True
