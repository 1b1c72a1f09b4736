"""Tables with one row a token, split over ranks by token."""

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.layers.linear import Linear
from engine.layers.weights import Weights


class Embedding:
    """Looks tokens up, and as an output head turns hidden states into logits."""

    def __init__(self, weights: Weights, vocab_size: int, size: int, *, scale: float = 1.0) -> None:
        self.vocab_size = vocab_size
        self._group = weights.group
        # Ranks hold equally many rows, as a gather needs; the last are padding.
        count = -(-vocab_size // self._group.size)
        self._rows = range(vocab_size)[self._group.rank * count : (self._group.rank + 1) * count]
        table = weights.empty(count, size)
        table[len(self._rows) :] = 0
        weights.read("weight", vocab_size, size, rows=self._rows, out=table[: len(self._rows)])
        self._head = Linear(table)
        self.matrices = [self._head]
        # Gemma was trained with its scale rounded to the weights' type.
        self._scale = torch.tensor(scale, dtype=weights.dtype).item()

    def __call__(self, token_ids: Tensor) -> Tensor:
        if self._group.size == 1:
            embedded = F.embedding(token_ids, self._head.weight)
        else:
            local = token_ids - self._rows.start
            ours = (local >= 0) & (local < len(self._rows))
            embedded = self._group.all_reduce(F.embedding(local * ours, self._head.weight) * ours[:, None])
        return embedded if self._scale == 1 else embedded * self._scale

    def logits(self, hidden: Tensor) -> Tensor:
        return self._group.all_gather(self._head(hidden)).transpose(0, 1).flatten(1)[:, : self.vocab_size]
