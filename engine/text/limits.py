"""Bounds on what one text can cost. A tokenizer cannot be interrupted, and aborts the process when memory runs out."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Any

from engine.errors import ContextLengthError

TEMPLATE_SECONDS = 5
TEMPLATE_CHARACTERS = 2**25
# A text past the context may still be counted or truncated, up to here.
_COUNTED_TOKENS = 2**19
_PIECE_CHARACTERS = 2**16


class TextLimit:
    """For a model of this context."""

    def __init__(self, context: int) -> None:
        # Tokenising takes about 100 bytes of memory for each byte. Real text has under 8 characters a token.
        self.characters = min(256 * context, max(2**21, 16 * context))
        self.tokens = max(_COUNTED_TOKENS, 2 * context)

    def check(self, text: str, encode: Callable[[str], list[int]], parameter: str) -> None:
        """A long text is first counted in pieces, which take little memory."""
        if len(text) > self.characters:
            message = f"The prompt has {len(text)} characters, and the limit is {self.characters}. Shorten it."
            raise ContextLengthError(message, parameter)
        if len(text) * (1 if text.isascii() else 4) <= _COUNTED_TOKENS:
            return
        count = 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            if (count := count + len(encode(text[start : start + _PIECE_CHARACTERS]))) > self.tokens:
                raise ContextLengthError(f"The prompt has more than {self.tokens} tokens. Shorten it.", parameter)


@contextmanager
def bounded_templates() -> Iterator[None]:
    """Raises inside a Jinja template of this thread that runs too long or writes too much. Jinja has no such limit."""
    soonest, deadline, written = time.monotonic() + TEMPLATE_SECONDS, time.thread_time() + TEMPLATE_SECONDS, 0

    def follow(_: FrameType, event: str, value: object) -> Any:
        nonlocal written
        # The thread's own clock is the dearer one to read.
        if time.monotonic() > soonest and time.thread_time() > deadline:
            raise TimeoutError(f"it took over {TEMPLATE_SECONDS} s. Send fewer.")
        if event == "return" and isinstance(value, str) and (written := written + len(value)) > TEMPLATE_CHARACTERS:
            raise OverflowError(f"it wrote over {TEMPLATE_CHARACTERS} characters. Send fewer.")
        return follow

    before = sys.gettrace()
    sys.settrace(lambda frame, *_: follow if frame.f_code.co_filename == "<template>" else None)
    try:
        yield
    finally:
        sys.settrace(before)
