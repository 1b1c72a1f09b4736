"""Reading a preprocessed file, and writing it again without what it does not need.

The preprocessor has run on the file as it was written, so its macros and `#if` mean what they did.
"""

import re
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from itertools import groupby

from build_tools.making.extension.shim.files import MARK
from build_tools.making.extension.shim.pruning.declarations import Declaration, UnprunableError
from build_tools.making.extension.shim.pruning.needs import Needs
from build_tools.making.extension.shim.pruning.shapes import Kind

_PREAMBLE = f'\nextern "C" void {MARK}() throw() __attribute__((noreturn));\n'
# A function may be the GPU's by an earlier declaration alone. A call of the mark there then fails to assemble.
_CUDA_PREAMBLE = _PREAMBLE.replace("void", "__attribute__((host)) __attribute__((device)) void")
_OPAQUE_OBJECT = "typedef struct _object PyObject;\n"
_NOT_CODE = re.compile(
    r"""\n\#.*|"(?<=R")([^(\s"]*)\((?s:.*?)\)\1"|"[^"\\\n]*(?:\\.[^"\\\n]*)*"|'(?:[^'\\\n]|\\.[^'\n]*)'"""
)
_MARKER = re.compile(r'\n# (\d+) "(.*)"(?: [12])?((?: \d)*)')
# These belong to the statement or function that follows, and go with it.
_PASSING_PRAGMA = re.compile(
    r"\n#pragma (?:(?:GCC )?(?:(?:no)?unroll|ivdep|novector)|nv_exec_check_disable|hd_warning_disable"
    r"|omp(?! (?:threadprivate|declare (?!simd|variant)|begin|end|requires)))\b"
)
_IDLE_PRAGMAS = re.compile(
    r"\n#pragma (?:GCC diagnostic push(?:\n#pragma GCC diagnostic (?:ignored|warning).*)*\n#pragma GCC diagnostic pop"
    r"|GCC visibility push.*\n#pragma GCC visibility pop"
    r"|GCC push_options(?:\n#pragma GCC target.*)*\n#pragma GCC pop_options)"
)
_BRACE = re.compile(r"[{}]")
_OPENS_A_SCOPE = re.compile(r'(?:\bnamespace\b[^;{}]*|\bextern\s*"\s*)\Z')

_Cut = tuple[int, int, str]  # what goes, and what takes its place


class TextOrigin(Enum):
    OWN = auto()
    SYSTEM = auto()  # the compilers' headers, and CUDA's
    LIBRARY = auto()
    PYTHON = auto()


@dataclass(frozen=True, slots=True)
class _Run:
    """Text that came from one place."""

    start: int
    end: int
    line: int
    place: str  # as in a line marker: the file in quotes, and whether it is a system header
    origin: TextOrigin

    @property
    def is_library(self) -> bool:
        return self.origin in (TextOrigin.LIBRARY, TextOrigin.PYTHON)


def pruned(texts: Sequence[str], origin_of: Callable[[str], TextOrigin], is_cuda: bool = False) -> list[str]:
    """Each pass of the preprocessor over one file. `origin_of` is asked of each path. Raises UnprunableError.

    The host's pass comes first, and the others keep all that it does: a kernel is compiled only where its launch is.
    """
    results, host = [], None
    for text in texts:
        if (first := text.find('\n# 0 "<built-in>"')) < 0:  # What comes before names the file.
            raise UnprunableError
        unit = _Unit(text[first:], origin_of, host)
        preamble = (_CUDA_PREAMBLE if is_cuda else _PREAMBLE) + _OPAQUE_OBJECT * unit.has_python
        results.append(text[:first] + preamble + unit.written())
        host = host or unit.needs
    return results


class _Unit:
    def __init__(self, text: str, origin_of: Callable[[str], TextOrigin], earlier: Needs | None) -> None:
        markers, self._directives = [], list[tuple[int, str]]()

        def blank(match: re.Match[str]) -> str:
            if marker := _MARKER.fullmatch(text, *match.span()):
                markers.append(marker)
            elif match[0][0] == "\n":
                self._directives.append((match.start(), match[0]))
            return ("" if match[0][0] == "\n" else '"').ljust(len(match[0]))

        self._text, self._code, self._runs = text, _NOT_CODE.sub(blank, text), list[_Run]()
        for marker, end in zip(markers, [*(marker.start() for marker in markers[1:]), len(text)], strict=True):
            origin = origin_of(marker[2])
            # A library's text counts as a system header's, or the compiler would warn of what now lies unused in it.
            flags = marker[3] or " 3" * (origin in (TextOrigin.LIBRARY, TextOrigin.PYTHON))
            self._runs.append(_Run(marker.end(), end, int(marker[1]) - 1, f'"{marker[2]}"{flags}', origin))
        self.has_python = any(run.origin is TextOrigin.PYTHON for run in self._runs)

        theirs, others = [], {TextOrigin.OWN: list[str](), TextOrigin.SYSTEM: list[str]()}
        self._foreign, end = list[int](), 0  # where text starts that is no library's
        for run in (run for run in self._runs if not run.is_library):
            if (piece := self._code[run.start : run.end]).strip():
                theirs += [self._code[end : run.start], " " * len(piece)]
                others[run.origin].append(piece)
                self._foreign.append(run.start)
                end = run.end
        starts = [run.start for run in self._runs]
        self.needs = Needs(
            "".join([*theirs, self._code[end:]]),
            own=" ".join(others[TextOrigin.OWN]),
            system=" ".join(others[TextOrigin.SYSTEM]),
            is_python=lambda each: self._runs[bisect(starts, each.start) - 1].origin is TextOrigin.PYTHON,
            earlier=earlier,
        )
        if self._is_included_midway() or any(map(self._holds_foreign_text, self.needs.declarations)):
            raise UnprunableError

    def written(self) -> str:
        """Every token that stays keeps its file and its line."""
        parts = []
        for is_directive, group in groupby(self._pieces(), key=lambda piece: piece[0]):
            text, count = "".join(piece for _, piece in group), int(is_directive)
            while count:
                text, count = _IDLE_PRAGMAS.subn("", text)
            parts.append(text)
        return "".join([*parts, "\n"])

    def _pieces(self) -> Iterator[tuple[bool, str]]:
        """Each with whether it is a directive that stands among no code."""
        text = self._text
        ahead = [(len(text), len(text), ""), *reversed(list(self._cuts(self.needs.reader.outermost)))]
        for run in self._runs:
            place, line = run.start, run.line
            while place < run.end:
                while ahead[-1][1] <= place:
                    ahead.pop()
                start, end, stand_in = ahead[-1] if run.is_library else (run.end, run.end, "")
                piece = text[place : (stop := min(end if start <= place else start, run.end))]
                if start > place and (
                    self._code[place:stop].strip() or (run.origin is TextOrigin.OWN and piece.strip())
                ):
                    first = piece.rfind("\n", 0, len(piece) - len(piece.lstrip())) + 1
                    number = line + piece.count("\n", 0, first)
                    yield False, f"\n# {number} {run.place}\n{piece[first:].rstrip()}\n"
                else:
                    if start == place and stand_in:
                        yield False, stand_in
                    within = self._directives[bisect(self._directives, (place,)) : bisect(self._directives, (stop,))]
                    yield from ((True, each) for _, each in within if start > place or not _PASSING_PRAGMA.match(each))
                place, line = stop, line + piece.count("\n")

    def _cuts(self, declarations: Iterable[Declaration]) -> Iterator[_Cut]:
        for each in declarations:
            if not self._stays(each):
                yield each.before, each.end, ""
            elif each.body and self.needs.is_idle(each):
                yield *each.body, f"{{ {MARK}(); }}"
            else:
                yield from self._cuts(self.needs.reader.members(each))

    def _stays(self, each: Declaration) -> bool:
        if each.shape.kind is not Kind.SCOPE or not each.body:
            return self.needs.is_kept(each)
        members: Sequence[Declaration] = self.needs.reader.members(each)
        return self.needs.is_named(each) or self._holds_foreign_text(each) or any(map(self._stays, members))

    def _is_included_midway(self) -> bool:
        """Whether a library's text stands inside a class, a function or a declaration that is not its own."""
        code, opened, is_between = self._code, list[int](), True
        for run in self._runs:
            if not (piece := code[run.start : run.end].rstrip()):
                continue
            if not run.is_library:
                for brace in _BRACE.finditer(code, run.start, run.end):
                    opened = [*opened, brace.start()] if brace[0] == "{" else opened[:-1]
                is_between = piece[-1] in ";{}"
            elif not (is_between and all(_OPENS_A_SCOPE.search(code, max(0, at - 500), at) for at in opened)):
                return True
        return False

    def _holds_foreign_text(self, each: Declaration) -> bool:
        return bisect(self._foreign, each.start) != bisect(self._foreign, each.end - 1)
