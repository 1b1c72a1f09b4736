"""Keeps one caller's many prompts from filling the engine."""

from collections import deque
from collections.abc import Iterable

from engine.config import BLOCK_SIZE
from engine.loop.request import Request
from engine.scheduling.plan import Limits
from engine.scheduling.scheduler import SHARE


class Share:
    """The scheduler serves in order of arrival. So it gets the prompts a few at a time, and others come in between."""

    def __init__(self, requests: Iterable[Request], limits: Limits) -> None:
        self.held = deque(requests)
        self._given: list[Request] = []
        cache = limits.num_blocks * BLOCK_SIZE / len(limits.windows)
        # Of sequences, of the tokens that they may grow to, and of prompt tokens that are still to be read.
        self._most = SHARE * limits.max_num_seqs, SHARE * cache, 3 * limits.max_num_batched_tokens

    def due(self) -> list[Request]:
        """Those that may go in now. One always may."""
        self._given = [request for request in self._given if not request.finished]
        used, before = [sum(load) for load in zip((0, 0, 0), *map(_load, self._given), strict=True)], len(self._given)
        while self.held:
            used = [old + new for old, new in zip(used, _load(self.held[0]), strict=True)]
            # The last prompt may pass its limit, so that a long one is there when the one before it has been read.
            ahead = [*used[:2], used[2] - len(self.held[0].prompt_token_ids)]
            if self._given and any(amount > most for amount, most in zip(ahead, self._most, strict=True)):
                break
            self._given.append(self.held.popleft())
        return self._given[before:]


def _load(request: Request) -> tuple[int, int, int]:
    first, n = request.completions[0], len(request.completions)
    prompt = first.sequence.prompt_length
    return n, prompt + n * (first.sequence.max_length - prompt), 0 if first.tokens else prompt
