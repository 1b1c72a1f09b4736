"""Text from tokens, a piece at a time."""

from collections.abc import Sequence

from engine.loop.tokenizer import Tokenizer
from engine.sampling_params import SamplingParams

# What decoding makes of the first bytes of a character whose other bytes are still to come.
_INCOMPLETE = "\ufffd"
_CONTEXT_TOKENS = 4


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
        for size in range(_CONTEXT_TOKENS, _CONTEXT_TOKENS + 4):
            self._window = list(prompt[-size:])
            if not self._decode().startswith(_INCOMPLETE):
                break
        self._context = len(self._window)
        self._seen = len(self._decode() if whole_prompt else self._decode().rstrip(_INCOMPLETE))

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
        self._window.append(token)
        decoded = self._decode()
        whole = decoded.rstrip(_INCOMPLETE)
        piece = whole[self._seen :]
        self._seen += len(piece)
        if piece and whole == decoded:
            del self._window[: self._context]
            self._context, self._seen = len(self._window), len(self._decode())
        known = len(self._text)
        self._text += piece
        return self._cut_at_stop(known) if may_stop and piece and self._stops else None

    def finish(self) -> None:
        if not self._finished:
            self._text += self._decode()[self._seen :]
            self._finished = True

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

    def _decode(self) -> str:
        return self._tokenizer.decode(self._window, skip_special_tokens=self._params.skip_special_tokens)
