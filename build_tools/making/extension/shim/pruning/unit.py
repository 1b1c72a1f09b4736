"""Reading a preprocessed file, and writing it again without what it does not need.

The preprocessor has run on the file as it was written, so its macros and `#if` mean what they did.
"""

import re
from bisect import bisect
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import cache

from build_tools.making.extension.shim.files import MARK
from build_tools.making.extension.shim.pruning.declarations import Declaration, UnreadableError
from build_tools.making.extension.shim.pruning.needs import Needs
from build_tools.making.extension.shim.pruning.shapes import Kind

_PREAMBLE = f'\nextern "C" void {MARK}() throw() __attribute__((noreturn));\n'
_OPAQUE_OBJECT = "typedef struct _object PyObject;\n"
_NOT_CODE = re.compile(
    r"""\n\#.*|"(?<=R")([^(\s"]*)\((?s:.*?)\)\1"|"[^"\\\n]*(?:\\.[^"\\\n]*)*"|'(?:[^'\\\n]|\\.[^'\n]*)'"""
)
_MARKER = re.compile(r'\n# (\d+) "(.*)"(?: [12])?((?: \d)*)')
_DIRECTIVE = re.compile(r"\n#.*")
# Other pragmas belong to the statement or function that follows, and go with it.
_LASTING_PRAGMA = re.compile(r"\n#pragma (?:GCC (?!unroll|ivdep|novector)|pack\b|(?:nv_)?diag|redefine_extname).*")
_IDLE_PRAGMAS = re.compile(
    r"\n#pragma (?:GCC diagnostic push(?:\n#pragma GCC diagnostic (?:ignored|warning).*)*\n#pragma GCC diagnostic pop"
    r"|GCC visibility push.*\n#pragma GCC visibility pop"
    r"|GCC push_options(?:\n#pragma GCC target.*)*\n#pragma GCC pop_options)"
)

_Cut = tuple[int, int, str]  # what goes, and what takes its place


class Origin(Enum):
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
    origin: Origin

    @property
    def is_library(self) -> bool:
        return self.origin in (Origin.LIBRARY, Origin.PYTHON)


def pruned(text: str, origin_of: Callable[[str], Origin]) -> str:
    """`origin_of` is asked of each file's path. Raises UnreadableError."""
    first = text.find('\n# 0 "<built-in>"')  # What comes before names the file.
    if first < 0:
        raise UnreadableError
    unit = _Unit(text[first:], cache(origin_of))
    return text[:first] + _PREAMBLE + _OPAQUE_OBJECT * unit.has_python + unit.written()


class _Unit:
    def __init__(self, text: str, origin_of: Callable[[str], Origin]) -> None:
        markers = []

        def blank(match: re.Match[str]) -> str:
            if marker := _MARKER.fullmatch(text, *match.span()):
                markers.append(marker)
            return ("" if match[0][0] == "\n" else '"').ljust(len(match[0]))

        self._text, self._code, self._runs = text, _NOT_CODE.sub(blank, text), list[_Run]()
        for marker, end in zip(markers, [*(marker.start() for marker in markers[1:]), len(text)], strict=True):
            origin = origin_of(marker[2])
            # A library's text counts as a system header's, or the compiler would warn of what now lies unused in it.
            flags = marker[3] or " 3" * (origin in (Origin.LIBRARY, Origin.PYTHON))
            self._runs.append(_Run(marker.end(), end, int(marker[1]) - 1, f'"{marker[2]}"{flags}', origin))
        self.has_python = any(run.origin is Origin.PYTHON for run in self._runs)

        theirs, others = [], {Origin.OWN: list[str](), Origin.SYSTEM: list[str]()}
        self._foreign, end = list[int](), 0  # where text starts that is no library's
        for run in (run for run in self._runs if not run.is_library):
            if (piece := self._code[run.start : run.end]).strip():
                theirs += [self._code[end : run.start], " " * len(piece)]
                others[run.origin].append(piece)
                self._foreign.append(run.start)
                end = run.end
        starts = [run.start for run in self._runs]
        self._needs = Needs(
            "".join([*theirs, self._code[end:]]),
            own=" ".join(others[Origin.OWN]),
            system=" ".join(others[Origin.SYSTEM]),
            is_python=lambda each: self._runs[bisect(starts, each.start) - 1].origin is Origin.PYTHON,
        )
        if any(map(self._holds_foreign_text, self._needs.declarations)):
            raise UnreadableError

    def written(self) -> str:
        """Every token that stays keeps its file and its line."""
        parts, text = [], self._text
        ahead = [(len(text), len(text), ""), *reversed(list(self._cuts(self._needs.reader.outermost)))]
        for run in self._runs:
            place, line = run.start, run.line
            while place < run.end:
                while ahead[-1][1] <= place:
                    ahead.pop()
                start, end, stand_in = ahead[-1] if run.is_library else (run.end, run.end, "")
                piece = text[place : (stop := min(end if start <= place else start, run.end))]
                if start <= place:
                    parts += [stand_in * (start == place), *_LASTING_PRAGMA.findall(piece)]
                elif self._code[place:stop].strip() or (run.origin is Origin.OWN and piece.strip()):
                    first = piece.rfind("\n", 0, len(piece) - len(piece.lstrip())) + 1
                    number = line + piece.count("\n", 0, first)
                    parts.append(f"\n# {number} {run.place}\n{piece[first:].rstrip()}\n")
                else:
                    parts += _DIRECTIVE.findall(piece)
                place, line = stop, line + piece.count("\n")
        text, count = "".join([*parts, "\n"]), 1
        while count:
            text, count = _IDLE_PRAGMAS.subn("", text)
        return text

    def _cuts(self, declarations: Iterable[Declaration]) -> Iterator[_Cut]:
        for each in declarations:
            if not self._stays(each):
                yield each.before, each.end, ""
            elif each.body and self._needs.is_idle(each):
                yield *each.body, f"{{ {MARK}(); }}"
            else:
                yield from self._cuts(self._needs.reader.members(each))

    def _stays(self, each: Declaration) -> bool:
        if each.shape.kind is not Kind.SCOPE or not each.body:
            return self._needs.is_kept(each)
        members: Sequence[Declaration] = self._needs.reader.members(each)
        return self._needs.is_named(each) or self._holds_foreign_text(each) or any(map(self._stays, members))

    def _holds_foreign_text(self, each: Declaration) -> bool:
        return bisect(self._foreign, each.start) != bisect(self._foreign, each.end - 1)
