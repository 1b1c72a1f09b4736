"""Cutting C++ into declarations, by its braces and semicolons."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

from build_tools.making.extension.shim.pruning import shapes
from build_tools.making.extension.shim.pruning.shapes import Kind, Shape

_BRACE, _STOP = re.compile(r"[{}]"), re.compile(r"[;{]")
_SEMICOLON = re.compile(r"\s*;")
_START = re.compile(r"\s*((?:public|protected|private)\s*:)?")


class UnprunableError(Exception):
    """It is not certain what the file needs, so it must be compiled whole."""


@dataclass(slots=True, eq=False)
class Declaration:
    before: int  # where the one before it ended
    start: int
    end: int
    shape: Shape
    namespaces: tuple[str, ...]  # around it
    owners: tuple[str, ...]  # what qualifies its name, and those of the classes around it
    body: tuple[int, int] | None = None  # of a namespace, class or function, with its braces
    members: list["Declaration"] | None = None

    @property
    def head_end(self) -> int:
        return self.body[0] if self.body else self.end


class Reader:
    """`code` has blanks in place of directives, and a `"` in place of each literal."""

    def __init__(self, code: str) -> None:
        self._code, self._closing, opened = code, dict[int, int](), []
        for match in _BRACE.finditer(code):
            if match[0] == "{":
                opened.append(match.start())
            elif opened:
                self._closing[opened.pop()] = match.end()
            else:
                raise UnprunableError
        if opened:
            raise UnprunableError
        self.outermost = list(self._declarations(0, len(code), (), None))

    def members(self, outer: Declaration) -> list[Declaration]:
        """Of a namespace or a class. They are read only when asked for."""
        if outer.members is None:
            is_class = outer.shape.kind is Kind.CLASS
            inside = outer.namespaces + outer.shape.names * (not is_class)
            start, end = outer.body if outer.body and outer.shape.kind is not Kind.FUNCTION else (0, 0)
            outer.members = (
                list(self._declarations(start + 1, end - 1, inside, outer.owners if is_class else None)) if end else []
            )
        return outer.members

    def _declarations(
        self, before: int, end: int, namespaces: tuple[str, ...], owners: tuple[str, ...] | None
    ) -> Iterator[Declaration]:
        """Only members of a class have `owners`."""
        while (first := _START.match(self._code, before, end)) and (first[1] or first.end() < end):
            if first[1]:
                found = Declaration(before, first.start(1), first.end(), shapes.MUST_STAY, namespaces, ())
            else:
                stop, shape, body = self._next(first.end(), end, owners is not None)
                found = Declaration(before, first.end(), stop, shape, namespaces, (owners or ()) + shape.owners, body)
            before = found.end
            yield found

    def _next(self, start: int, end: int, is_member: bool) -> tuple[int, Shape, tuple[int, int] | None]:
        code, place, first = self._code, start, None
        while stop := _STOP.search(code, place, end):
            place = stop.start()
            if stop[0] == ";":
                if not first:
                    return place + 1, shapes.ended_by_semicolon(code[start:place], "", "", is_member), None
                head, body, tail = code[start : first[0]], code[slice(*first)], code[first[1] : place]
                shape = shapes.ended_by_semicolon(head, body, tail, is_member)
                return place + 1, shape, first if shape.kind is Kind.CLASS else None
            head, braces = code[start:place], (place, self._closing[place])
            place = braces[1]
            if head.count("(") == head.count(")"):
                if opened := shapes.opened_by(head, is_member):
                    # After other braces than a constructor's, the head may hold several declarations.
                    is_clear = not first or shapes.is_before_an_initialiser(code[start : first[0]])
                    if is_clear and opened is not shapes.MUST_STAY:
                        return place, opened, braces
                    semicolon = _SEMICOLON.match(code, place, end)
                    return semicolon.end() if semicolon else place, shapes.MUST_STAY, None
                first = first or braces
        raise UnprunableError
