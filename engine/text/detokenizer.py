"""Text from tokens, a piece at a time."""

import functools
from collections.abc import Sequence
from itertools import filterfalse, islice

from engine.common.sampling_params import SamplingParams
from engine.text.tokenizer import Tokenizer

# What decoding makes of the first bytes of a character whose other bytes are still to come.
_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 4
# A run of tokens that never ends on a whole character is cut down to its two ends. Its first four bytes decide whether
# a byte-fallback decoder takes it all for invalid, and its last three may yet become a character.
_LONG_RUN, _RUN_START, _RUN_END, _UNDECIDED = 32, 4, 16, 3


class Detokenizer:
    """A token's text depends on its neighbours, so each is decoded in a short window of those before it."""

    def __init__(
        self, tokenizer: Tokenizer, prompt: Sequence[int], params: SamplingParams, *, whole_prompt: bool = False
    ) -> None:
        """Without `whole_prompt`, the prompt may end inside a character, which the output then completes."""
        self._tokenizer, self._params = tokenizer, params
        self._stops = list(params.stop or ())
        self._text = ""
        self._clear = 0
        self._finished = False
        # Start on a whole character, of which UTF-8 has at most three more bytes.
        last = list(islice(filterfalse(functools.cache(self._is_blank), reversed(prompt)), _CONTEXT_TOKENS + 3))[::-1]
        for size in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + 4):
            self._look_at(last[-size:])
            if not self._decoded.startswith(_INCOMPLETE):
                break
        self._context = len(self._window)
        self._seen = len(self._decoded if whole_prompt else self._decoded.rstrip(_INCOMPLETE))

    @property
    def text(self) -> str:
        """It only ever grows: an end that may turn into a stop string is held back."""
        if self._finished or self._params.include_stop_str_in_output:
            return self._text
        # What was ruled out as the start of a stop string stays so, and is not looked at again.
        while self._clear < len(self._text) and self._stops:
            tail = self._text[self._clear :]
            if any(stop.startswith(tail) for stop in self._stops):
                return self._text[: self._clear]
            self._clear += 1
        return self._text

    def add(self, token: int, *, may_stop: bool = True) -> str | None:
        """Returns the stop string that this token completes, if any, and then cuts the text there."""
        piece, known = self._piece(token), len(self._text)
        self._text += piece
        return self._cut_at_stop(known) if may_stop and piece and self._stops else None

    def finish(self) -> None:
        if not self._finished:
            self._text += self._decoded[self._seen :]
            self._finished = True

    def _piece(self, token: int) -> str:
        """The text that this token settles. The window stays short whatever the tokens are."""
        before = self._decoded
        self._look_at([*self._window, token])
        decoded = self._decoded
        if decoded == before and self._is_blank(token):
            self._window.pop()
            return ""
        # The text shrinks only when bytes join into a character, which may be a real U+FFFD.
        whole = decoded if len(decoded) < len(before) else decoded.rstrip(_INCOMPLETE)
        piece = whole[self._seen :]
        self._seen += len(piece)
        if piece and whole == decoded:
            self._look_at(self._window[self._context :])
            self._context, self._seen = len(self._window), len(self._decoded)
        elif len(self._window) > self._context + _LONG_RUN:
            rest = decoded[self._seen :]
            piece += rest[:-_UNDECIDED]
            self._look_at(self._window[: self._context + _RUN_START] + self._window[-_RUN_END:])
            self._seen = len(self._decoded) - len(rest[-_UNDECIDED:])
        return piece

    def _cut_at_stop(self, known: int) -> str | None:
        found = [
            (at, stop) for stop in self._stops if (at := self._text.find(stop, max(0, known - len(stop) + 1))) >= 0
        ]
        if not found:
            return None
        # The one that ends first, so that the result does not depend on how the text was cut into tokens.
        at, stop = min(found, key=lambda match: (match[0] + len(match[1]), match[0]))
        self._text = self._text[: at + len(stop) * self._params.include_stop_str_in_output]
        self._finished = True
        return stop

    def _look_at(self, window: list[int]) -> None:
        self._window, self._decoded = window, self._decode(window)

    def _is_blank(self, token: int) -> bool:
        """A skipped special token, or an id that the tokenizer lacks. It goes in twice, as a first space may vanish."""
        return not self._decode([token, token])

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=self._params.skip_special_tokens)
