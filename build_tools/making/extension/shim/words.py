"""Reading a compiler's command line, and taking the build's place out of it."""

import os
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

_SOURCE = re.compile(r"[^-].*\.(c|cc|cpp|cxx|c\+\+|cu)")
_SEARCH_PATH = re.compile(r"([,=]--?rpath[,=]|,-R,?)([^,]+)")
_TAKES_A_FILE = ("-o", "-MF", "-MT", "-MQ", "-include", "-D", "-I")
_SHORT_NAMES = {
    "--std": "-std",
    "--compiler-options": "-Xcompiler",
    "--compiler-bindir": "-ccbin",
    "--generate-code": "-gencode",
    "--gpu-architecture": "-arch",
    "--gpu-code": "-code",
    "--options-file": "-optf",
    "--threads": "-t",
}


def normalised(words: Iterable[str], is_nvcc: bool) -> Iterator[str]:
    """With the files of further options read, and each option that the shim may change as one word, `-short=VALUE`."""
    rest = iter(words)
    for word in rest:
        name, equals, value = word.partition("=")
        name = _SHORT_NAMES.get(name, name)
        if name == "-std" or (is_nvcc and name in _SHORT_NAMES.values()):
            word = f"{name}={value if equals else next(rest, '')}"
        elif not is_nvcc and re.fullmatch(r"-Wl,--?rpath", word := _for_the_linker(word, rest)):
            word += _for_the_linker(next(rest, ""), rest).removeprefix("-Wl")
        file = re.fullmatch(r"(?:@|-optf=)(.+)", word)
        if file and Path(file[1]).is_file():
            yield from normalised(shlex.split(os.fsdecode(Path(file[1]).read_bytes())), is_nvcc)
        else:
            yield word


def _for_the_linker(word: str, rest: Iterator[str]) -> str:
    return f"-Wl,{next(rest, '')}" if word == "-Xlinker" else word


def sources(words: Sequence[str]) -> list[str]:
    pairs = zip(["", *words], words, strict=False)
    return [word for before, word in pairs if _SOURCE.fullmatch(word) and before not in _TAKES_A_FILE]


def without_search_paths(words: Iterable[str]) -> list[str]:
    """One that does not start from the library itself would lead anywhere or nowhere on a user's machine."""

    def others(match: re.Match[str]) -> str:
        kept = ":".join(path for path in match[2].split(":") if path.startswith(("$ORIGIN", "${ORIGIN}")))
        return kept and match[1] + kept

    kept = (_SEARCH_PATH.sub(others, word) if word.startswith("-Wl,") else word for word in words)
    return [word for word in kept if word != "-Wl"]


def relative(words: Iterable[str], places: dict[str, str]) -> list[str]:
    folders = "|".join(map(re.escape, sorted(places, key=len, reverse=True)))
    # Only where a path starts, since setuptools puts a source's whole path inside that of its object.
    pattern = re.compile(rf"""((?:^|[=,:"' ])(?:-[A-Za-z]+)?)({folders})""")
    return [pattern.sub(lambda match: match[1] + places[match[2]], word) for word in words]
