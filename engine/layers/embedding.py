"""Tables with one row for each token or position."""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.layers.linear import Linear, Projection
from engine.layers.weights import Weights


class Table:
    """Part of a stored table, of which every rank holds the same."""

    def __init__(self, weights: Weights, *shape: int, rows: range | None = None, columns: range | None = None) -> None:
        self._table = replace(weights, dtype=weights.matrix_dtype).read("weight", *shape, rows=rows, columns=columns)
        self._dtype = weights.dtype

    def __call__(self, indices: Tensor) -> Tensor:
        return F.embedding(indices, self._table).to(self._dtype)


class Embedding:
    """Looks tokens up, and as an output head turns hidden states into logits. It is split over ranks by token."""

    def __init__(self, weights: Weights, vocab_size: int, size: int, *, scale: float = 1.0) -> None:
        self.vocab_size = vocab_size
        self._group = weights.group
        # Ranks hold equally many rows, as a gather needs; the last are padding.
        count = -(-vocab_size // self._group.size)
        self._rows = range(vocab_size)[self._group.rank * count : (self._group.rank + 1) * count]
        share = Projection(weights, vocab_size, self._rows)
        self._head = Linear.split_by_output([share], size, bias=False, padding=count - len(self._rows))
        self.matrices = [self._head]
        # Gemma was trained with its scale rounded to the weights' type.
        self._scale = torch.tensor(scale, dtype=weights.dtype).item()

    def __call__(self, token_ids: Tensor) -> Tensor:
        if self._group.size == 1:
            embedded = self._head.lookup(token_ids)
        else:
            local = token_ids - self._rows.start
            ours = (local >= 0) & (local < len(self._rows))
            embedded = self._group.all_reduce(self._head.lookup(local * ours) * ours[:, None])
        return embedded if self._scale == 1 else embedded * self._scale

    def logits(self, hidden: Tensor) -> Tensor:
        if self._group.size == 1:
            return self._head(hidden)
        return self._group.all_gather(self._head(hidden)).transpose(0, 1).flatten(1)[:, : self.vocab_size]
