"""Turns a call's arguments, however a model wrote them, into JSON of the types that the tool's schema gives."""

import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from engine.common.schemas import Shape
from engine.text.transcript import Reading, Scanner, Transcript

GEMMA_QUOTE = '<|"|>'
PARAMETER, PARAMETER_END, FUNCTION, FUNCTION_END = "<parameter=", "</parameter>", "<function=", "</function>"
TOOL_CALL, TOOL_CALL_END = "<tool_call>", "</tool_call>"

Out = Callable[[str], object]

_DEEPEST = 64
_QUOTES = ('"', "'", GEMMA_QUOTE)
_WORDS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_NUMBER = re.compile(r"-?(0|[1-9][0-9]*)(\.[0-9]+)?([eE][-+]?[0-9]+)?")
# Where Python's .5 and 5. lack a digit.
_BARE_POINT = re.compile(r"(?<![0-9])(?=\.[0-9])|(?<=[0-9]\.)(?![0-9])")
_WORD, _KEY, _TAG_KEY = re.compile(r"[\w.+-]*"), re.compile(r"[^:,{}<\n]*"), re.compile(r"[^>\n]*")
_UNESCAPED = {quote: re.compile(rf"[^{quote}\\]*") for quote in "\"'"}
_HEX = tuple("0123456789abcdefABCDEF")
_TAGS = (PARAMETER_END, f"\n{PARAMETER}", FUNCTION_END, TOOL_CALL_END, FUNCTION)


class MalformedError(Exception):
    """What began like a call is none."""


def expect(scanner: Scanner, *words: str) -> Reading[str]:
    yield from scanner.run()
    if not (word := (yield from scanner.take(*words))):
        raise MalformedError
    return word


def string(scanner: Scanner) -> Reading[str]:
    """The value of a quoted string."""
    parts: list[str] = []
    yield from _string(scanner, parts.append)
    return str(json.loads("".join(parts)))


def key(scanner: Scanner) -> Reading[str]:
    """And the colon after it. Gemma's have no quotes."""
    quoted = yield from scanner.sees(*_QUOTES)
    name = (yield from string(scanner)) if quoted else (yield from scanner.run(_KEY)).strip()
    yield from expect(scanner, ":")
    return name


def value(scanner: Scanner, shape: Shape, out: Out, depth: int = 0) -> Reading[None]:
    """JSON, Python's literals or Gemma's."""
    yield from scanner.run()
    if depth > _DEEPEST:
        raise MalformedError
    if opening := (yield from scanner.take("{", "[", "(")):
        closing, count = {"{": "}", "[": "]", "(": ")"}[opening], 0
        out("{" if opening == "{" else "[")
        while True:
            yield from scanner.run()
            if (yield from scanner.take(closing)):
                break
            place: str | int = (yield from key(scanner)) if opening == "{" else count
            out(", " * bool(count) + (f"{_quoted(place)}: " if isinstance(place, str) else ""))
            yield from value(scanner, shape.at(place), out, depth + 1)
            count += 1
            if (yield from expect(scanner, ",", closing)) == closing:
                break
        out("}" if opening == "{" else "]")
    elif not (yield from scanner.sees(*_QUOTES)):
        word = yield from scanner.run(_WORD)
        number = _BARE_POINT.sub("0", word)
        if not (scalar := number if _NUMBER.fullmatch(number) else _WORDS.get(word.lower())):
            raise MalformedError
        out(_quoted(word) if scalar != "null" and shape.types - {"null"} == {"string"} else scalar)
    elif "string" in shape.types:
        yield from _string(scanner, out)
    else:
        out(typed((yield from string(scanner)), shape, depth))


def tagged(scanner: Scanner, shape: Shape, out: Out, *, strict: bool) -> Reading[None]:
    """Qwen's `<parameter=KEY>` tags, whose values have no quotes."""
    seen: set[str] = set()
    out("{")
    while True:
        yield from scanner.run()
        if not (yield from scanner.take(PARAMETER)):
            break
        name = (yield from scanner.run(_TAG_KEY)).strip(" \"'")
        yield from expect(scanner, ">")
        yield from scanner.take("\n")
        out(", " * bool(seen) + f"{_quoted(name)}: ")
        seen.add(name)
        text = _BareValue(shape.at(name), out, strict=strict)
        yield from _until_end_of_value(scanner, text.add, lambda other: other not in seen and shape.may_have(other))
        text.close()
    out("}")


class _BareValue:
    """One that can only be a string is passed on as it comes."""

    def __init__(self, shape: Shape, out: Out, *, strict: bool) -> None:
        self._shape, self._out, self._text, self._begun = shape, out, "", False
        self._is_json = strict and shape.bare_text() is None

    def add(self, text: str) -> None:
        self._text += text
        if not self._is_json and self._shape.types - {"null"} == {"string"} and (self._begun or self._text.strip()[4:]):
            ready = self._text.removesuffix("\n")
            self._out(_quoted(ready)[self._begun : -1])
            self._text, self._begun = self._text[len(ready) :], True

    def close(self) -> None:
        text = self._text.removesuffix("\n")
        self._out('"' if self._begun else text if self._is_json else typed(text, self._shape))


def _until_end_of_value(scanner: Scanner, out: Out, is_next_key: Callable[[str], bool]) -> Reading[None]:
    """A tag may be missing, or be part of the value. What follows it tells which."""
    quoted_until = searched_until = 0
    while tag := (yield from scanner.until(_TAGS, out)):
        start = scanner.at
        scanner.at += len(tag)
        if tag == PARAMETER_END:
            yield from scanner.run()
            if (yield from scanner.sees(PARAMETER, FUNCTION_END, TOOL_CALL_END, TOOL_CALL)):
                return
            if not (yield from scanner.peek()):
                return
        elif tag == f"\n{PARAMETER}":
            if is_next_key((yield from scanner.run(_TAG_KEY))):
                scanner.at = start
                out("\n")
                return
        elif tag == FUNCTION:
            if start >= searched_until:  # A whole call is quoted if this value's end comes after it.
                yield from scanner.until((FUNCTION_END,), len)
                searched_until = scanner.at
                if (yield from scanner.until((PARAMETER_END, FUNCTION), len)) == PARAMETER_END:
                    out(scanner.source.text[start : scanner.at])
                    continue
        elif start >= quoted_until and (
            scanner.source.text[start - 1] == "\n" or (yield from scanner.sees(TOOL_CALL_END, f"\n{TOOL_CALL_END}"))
        ):
            if (yield from scanner.until((PARAMETER_END, FUNCTION), len)) != PARAMETER_END:
                scanner.at = start
                return
            quoted_until = scanner.at
        scanner.at = start + len(tag)
        out(tag)
    raise MalformedError


def _string(scanner: Scanner, out: Out) -> Reading[None]:
    def text(piece: str) -> None:
        out(_quoted(piece)[1:-1])

    special = scanner.at in scanner.source.special
    quote = yield from expect(scanner, *_QUOTES)
    out('"')
    if quote == GEMMA_QUOTE:
        while (yield from scanner.until((quote,), text)) and special and scanner.at not in scanner.source.special:
            text((yield from scanner.take(quote)))
    else:
        while (yield from scanner.run(_UNESCAPED[quote], text)) is not None and (yield from scanner.take("\\")):
            out((yield from _escape(scanner)))
    yield from expect(scanner, quote)
    out('"')


def _escape(scanner: Scanner) -> Reading[str]:
    """One that neither JSON nor Python knows, as in a regular expression, keeps its backslash."""
    letter = yield from scanner.take(*"\"\\/bfnrt'ux")
    if letter not in ("u", "x"):
        return "'" if letter == "'" else "\\" + (letter or "\\")
    count = 4 if letter == "u" else 2
    if len(digits := (yield from _digits(scanner, count))) < count:
        return f"\\\\{letter}{digits}"
    if not 0xD800 <= (code := int(digits, 16)) < 0xE000:
        return f"\\u{digits:0>4}"
    start = scanner.at
    if code < 0xDC00 and (yield from scanner.take("\\u")):
        low = yield from _digits(scanner, 4)
        if 0xDC00 <= int(low or "0", 16) < 0xE000:
            return f"\\u{digits}\\u{low}"
    scanner.at = start
    return "\\ufffd"  # Half of a surrogate pair is no text, and no client could send it back.


def _digits(scanner: Scanner, most: int) -> Reading[str]:
    digits = ""
    while len(digits) < most and (digit := (yield from scanner.take(*_HEX))):
        digits += digit
    return digits


def typed(text: str, shape: Shape, depth: int = 0) -> str:
    """A string, unless it spells a value of another type that the schema allows."""
    source, parts = Transcript(), list[str]()
    source.append(text.strip())
    source.finished = True
    scanner = Scanner(source)
    with suppress(MalformedError, ValueError):
        list(value(scanner, shape, parts.append, depth + 1))
        if scanner.at == len(source.text) and shape.prefers(json.loads("".join(parts)), text):
            return "".join(parts)
    return _quoted(text)


def _quoted(text: Any) -> str:
    return json.dumps(text, ensure_ascii=False)
