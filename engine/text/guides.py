"""Which tokens may come next, under a grammar, `allowed_token_ids` and `bad_words`."""

import functools
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from engine.errors import RequestError
from engine.scheduling.plan import Masks
from engine.text.grammars import Grammars, Source, explain

if TYPE_CHECKING:
    from llguidance import LLExecutor, LLMatcher

Bits = NDArray[np.uint8]
_MOST_THREADS = 8


@dataclass(eq=False)
class Constraint:
    """What a request's completions have in common."""

    size: int
    end_tokens: frozenset[int]
    allowed: Sequence[int] | None = None
    bad_words: Sequence[list[int]] = ()
    grammar: tuple[Grammars, Source] | None = None
    parameter: str = "structured_outputs"
    """What a refusal calls the grammar."""
    matcher: "LLMatcher | None" = field(default=None, init=False)

    def __post_init__(self) -> None:
        self.width = -(-self.size // 32) * 4
        self._allowed = None if self.allowed is None else self._bits(self.allowed)
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}
        for *start, last in self.bad_words:
            self._last_tokens.setdefault(tuple(start), []).append(last)
        self._lengths = {len(start) for start in self._last_tokens}
        if self.grammar:
            grammars, source = self.grammar
            self.matcher = grammars.find(source)

    @property
    def compiled(self) -> bool:
        return self.grammar is None or self.matcher is not None

    def compile(self) -> None:
        """This can take seconds, and must come before the engine gets the request."""
        if self.grammar and not self.matcher:
            grammars, source = self.grammar
            try:
                self.matcher = grammars.compile(source)
            except RequestError as error:
                raise RequestError(str(error), self.parameter) from None

    def narrow(self, mask: Bits, output: list[int]) -> None:
        """A list that would leave no token gives way, so that a grammar always holds."""
        barred = [
            token
            for length in self._lengths
            for token in self._last_tokens.get(tuple(output[-length:] if length else ()), ())
        ]
        for other in (self._allowed, ~self._bits(barred) if barred else None):
            if other is not None and (both := mask & other).any():
                mask[:] = both

    def _bits(self, tokens: Iterable[int]) -> Bits:
        flags = np.zeros(8 * self.width, bool)
        flags[list(tokens)] = True
        return np.packbits(flags, bitorder="little")


class Guide:
    """Follows one completion. It lives with the text, so preemption does not touch it."""

    def __init__(self, constraint: Constraint, output: list[int]) -> None:
        assert constraint.compiled
        self.constraint, self._output = constraint, output
        self.matcher = constraint.matcher.deep_copy() if constraint.matcher else None

    def follow(self, token: int) -> str | None:
        """Take a drawn token. Returns why the grammar has failed, if it has."""
        if self.matcher is None:
            return None
        if not (token in self.constraint.end_tokens and self.matcher.is_accepting()):
            self.matcher.consume_token(token)
        if not self.matcher.is_error():
            return None
        assert self.constraint.grammar
        grammars, source = self.constraint.grammar
        grammars.forget(source)
        return f"The schema or grammar could not be followed: {explain(self.matcher.get_error())}. Simplify it."

    def finish_mask(self, mask: Bits) -> None:
        if self.matcher:
            # llguidance knows one end token, and a model may have several.
            may_end = self.matcher.is_accepting()
            for token in self.constraint.end_tokens:
                place, bit = divmod(token, 8)
                mask[place] = int(mask[place]) & ~(1 << bit) | may_end << bit
        self.constraint.narrow(mask, self._output)


def next_masks(guides: Mapping[int, Guide]) -> Masks:
    """From each guided draw's place in its step."""
    width = max((guide.constraint.width for guide in guides.values()), default=0)
    bits = np.full((len(guides), width), 255, np.uint8)
    # A thread takes neighbours, so those that share a lexer are put side by side.
    rows = sorted(enumerate(guides.values()), key=lambda pair: id(pair[1].constraint.matcher))
    if matchers := [(guide.matcher, row) for row, guide in rows if guide.matcher]:
        from llguidance.numpy import fill_next_token_bitmask_par

        fill_next_token_bitmask_par(_threads(os.getpid()), matchers, bits.view(np.int32))
    for guide, mask in zip(guides.values(), bits, strict=True):
        guide.finish_mask(mask)
    return Masks(list(guides), bits)


@functools.cache
def _threads(process: int) -> "LLExecutor":
    """For each process, since a forked child has none of its parent's threads."""
    from llguidance import LLExecutor

    return LLExecutor(min(_MOST_THREADS, len(os.sched_getaffinity(0))))
