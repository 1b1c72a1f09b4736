"""Log-probabilities of given tokens."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.native import ops
from engine.scheduling.plan import Score


class Scores:
    """Starts their copy to the host at once. Read them only after the device has caught up."""

    def __init__(self, logits: Tensor, tokens: Tensor, tops: Sequence[int]) -> None:
        if logits.is_cuda and logits.stride(0) != logits.shape[1]:
            # The order of a GPU's sum follows the rows' alignment, and several ranks' padding would make that vary.
            logits = logits.clone(memory_format=torch.contiguous_format)
        parts = ops.score(logits, tokens.int(), min(max(tops), logits.shape[1]))
        self._parts = [part.to("cpu", non_blocking=True) for part in parts]
        self._tops = tops

    def read(self) -> list[Score]:
        rows = zip(*(part.tolist() for part in self._parts), self._tops, strict=True)
        return [
            Score(logprobs[0], places[0], list(zip(places[1 : top + 1], logprobs[1:], strict=False)))
            for logprobs, places, top in rows
        ]
