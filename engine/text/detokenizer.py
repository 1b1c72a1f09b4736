"""Text from tokens, a piece at a time."""

import functools
from collections.abc import Mapping, Sequence
from itertools import filterfalse, islice

from engine.common.sampling_params import SamplingParams
from engine.text.tokenizer import Tokenizer
from engine.text.transcript import Transcript

# What decoding makes of the first bytes of a character whose other bytes are still to come.
_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 4
# A run of tokens that never ends on a whole character is cut down to its two ends. Its first four bytes decide whether
# a byte-fallback decoder takes it all for invalid, and its last three may yet become a character.
_LONG_RUN, _RUN_START, _RUN_END, _UNDECIDED = 32, 4, 16, 3


class Detokenizer(Transcript):
    """A token's text depends on its neighbours, so each is decoded in a short window of those before it."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        prompt: Sequence[int],
        params: SamplingParams,
        *,
        whole_prompt: bool = False,
        tags: Mapping[int, str] | None = None,
    ) -> None:
        """Without `whole_prompt`, the prompt may end inside a character, which the output then completes.

        `tags` are the special tokens that a parser needs, and which are therefore never skipped.
        """
        hide = params.skip_special_tokens
        super().__init__(list(params.stop or ()), keep_stop=params.include_stop_str_in_output, hide_special=hide)
        self._decode, self._tags = functools.partial(tokenizer.decode, skip_special_tokens=hide), tags or {}
        # Start on a whole character, of which UTF-8 has at most three more bytes.
        last = list(islice(filterfalse(functools.cache(self._is_blank), reversed(prompt)), _CONTEXT_TOKENS + 3))[::-1]
        for size in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + 4):
            self._look_at(last[-size:])
            if not self._decoded.startswith(_INCOMPLETE):
                break
        self._context = len(self._window)
        self._seen = len(self._decoded if whole_prompt else self._decoded.rstrip(_INCOMPLETE))

    def add(self, token: int, *, may_stop: bool = True) -> None:
        piece, tag = self._piece(token), self._tags.get(token, "")
        self.append(piece if piece.endswith(tag) else piece + tag, tag, may_stop=may_stop)

    def finish(self) -> None:
        if not self.finished:
            self.append(self._decoded[self._seen :], may_stop=False)
            self.finished = True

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

    def _look_at(self, window: list[int]) -> None:
        self._window, self._decoded = window, self._decode(window)

    def _is_blank(self, token: int) -> bool:
        """A skipped special token, or an id that the tokenizer lacks. It goes in twice, as a first space may vanish."""
        return not self._decode([token, token])
