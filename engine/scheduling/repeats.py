"""Drafts from a sequence's own text: what followed the last time that it ended as it does now."""

from itertools import cycle, islice

from engine.common.speculative import MAX_DRAFTS, MAX_LOOKUP
from engine.scheduling.sequence import Sequence
from engine.scheduling.speculation import DraftSource

# That a repeat goes on, by its length so far.
_CHANCES = [0, 0.3, *[0.45] * 2, *[0.65] * 4, *[0.8] * 8, *[0.9] * (MAX_LOOKUP + MAX_DRAFTS)]


class Repeats(DraftSource):
    """Tokens are held as characters, since a search of a string is fast and needs no index."""

    def __init__(self, shortest: int, longest: int) -> None:
        self._lengths = range(shortest, longest + 1)
        self._texts: dict[Sequence, str] = {}
        self._places: dict[Sequence, int] = {}

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        text = self._texts.get(sequence, "")
        text = self._texts[sequence] = text + "".join([chr(token & 0xFFFFF) for token in sequence.tokens[len(text) :]])
        end, matched = len(text) - 1, 0
        for length in self._lengths:
            # A longer match ends no later than the latest shorter one.
            if (start := text.rfind(text[-length:], 0, end)) < 0:
                break
            end, matched = start + length, length
        self._places[sequence] = end
        return _CHANCES[matched : matched + most] if matched and most > 0 else []

    def draft(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        """A repeat that runs into the sequence's end starts over."""
        return {
            each: list(islice(cycle(each.tokens[self._places[each] : self._places[each] + count]), count))
            for each, count in wanted.items()
        }

    def forget(self, sequence: Sequence) -> None:
        self._texts.pop(sequence, None)
        self._places.pop(sequence, None)
