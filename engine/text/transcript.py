"""An output's text so far, and a way to read it while it still grows."""

import functools
import re
from collections.abc import Callable, Collection, Generator, Sequence
from typing import TypeVar

_T = TypeVar("_T")
Reading = Generator[None, None, _T]
"""It yields when it needs more text."""

_SPACE = re.compile(r"\s*")


class Transcript:
    def __init__(self, stops: Sequence[str] = (), *, keep_stop: bool = False, hide_special: bool = True) -> None:
        self._stops, self._keep_stop, self._hide = stops, keep_stop, hide_special
        self._text = ""
        self._clear, self._may_stop = 0, True
        self.stops_from: int | None = 0
        """Where stop strings begin to count, once that is known."""
        self.stop: str | None = None
        """The stop string at which the text was cut."""
        self.finished = False
        self.special: dict[int, str] = {}
        """For each character that came from a special token, that token's text."""

    @property
    def text(self) -> str:
        """It only ever grows: an end that may turn into a stop string is held back."""
        if self.finished or self._keep_stop or not self._stops or self.stops_from is None:
            return self._text
        # What was ruled out as the start of a stop string stays so, and is not looked at again.
        while self._clear < len(self._text):
            tail = self._text[self._clear :]
            if any(stop.startswith(tail) for stop in self._stops):
                return self._text[: self._clear]
            self._clear += 1
        return self._text

    def shown(self, start: int, end: int, keep: Collection[str] = ()) -> str:
        """A part of the text, without the special tokens that are there only for the parser."""
        text, special = self._text[start:end], self.special
        if not (self._hide and special):
            return text
        return "".join(each for at, each in enumerate(text, start) if at not in special or special[at] in keep)

    def append(self, piece: str, special: str = "", *, may_stop: bool = True) -> None:
        """`special` is the text of the special token that ends the piece."""
        known = len(self._text)
        self._text += piece
        if special:
            self.special |= dict.fromkeys(range(len(self._text) - len(special), len(self._text)), special)
        self._may_stop = may_stop
        if piece and self._stops:
            self._cut_at_stop(known)

    def count_stops_from(self, start: int) -> None:
        if self.stops_from is None:
            self.stops_from = self._clear = start
            if start < len(self._text):
                self._cut_at_stop(start)

    def _cut_at_stop(self, known: int) -> None:
        if (first := self.stops_from) is None or not self._may_stop:
            return
        places = ((self._text.find(stop, max(first, known - len(stop) + 1)), stop) for stop in self._stops)
        if found := [(at + len(stop), at, stop) for at, stop in places if at >= 0]:
            # The one that ends first, so that the result does not depend on how the text was cut into tokens.
            end, at, self.stop = min(found)
            self._text, self.finished = self._text[: end if self._keep_stop else at], True


class Scanner:
    """Each method waits until more text could not change its result."""

    def __init__(self, source: Transcript) -> None:
        self.source, self.at = source, 0

    def peek(self) -> Reading[str]:
        """The next character, or nothing at the end."""
        while self.at >= len(text := self.source.text) and not self.source.finished:
            yield
        return text[self.at : self.at + 1]

    def sees(self, *words: str) -> Reading[str]:
        """The first of these that comes next, or nothing."""
        for word in filter(None, words):
            while word.startswith(found := self.source.text[self.at : self.at + len(word)]):
                if found == word:
                    return word
                if self.source.finished:
                    break
                yield
        return ""

    def take(self, *words: str) -> Reading[str]:
        word = yield from self.sees(*words)
        self.at += len(word)
        return word

    def run(self, characters: re.Pattern[str] = _SPACE, out: Callable[[str], object] | None = None) -> Reading[str]:
        """Take all that a pattern of the form `[...]*` matches. `out` gets it as it comes."""
        start = self.at
        while True:
            match = characters.match(text := self.source.text, self.at)
            assert match is not None
            self.at = match.end()
            if out and match[0]:
                out(match[0])
            if self.at < len(text) or self.source.finished:
                return text[start : self.at]
            yield

    def until(self, words: tuple[str, ...], out: Callable[[str], object]) -> Reading[str]:
        """Pass on the text before the first of these words. Returns that word, which is left to take, or nothing."""
        others = _all_but(words)
        while True:
            yield from self.run(others, out)
            if (word := (yield from self.sees(*words))) or not (character := (yield from self.peek())):
                return word
            self.at += 1
            out(character)


@functools.lru_cache(256)
def _all_but(words: tuple[str, ...]) -> re.Pattern[str]:
    firsts = "".join(re.escape(word[:1]) for word in words)
    return re.compile(f"[^{firsts}]*" if firsts else "(?s:.*)")
