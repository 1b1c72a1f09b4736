"""Tables with one row for each token or position."""

import logging
from collections.abc import Callable
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.distributed.group import Group
from engine.layers import linear
from engine.layers.formats.loading import Projection
from engine.layers.weights import Weights

logger = logging.getLogger(__name__)


class Table:
    """Part of a stored table, of which every rank holds the same."""

    def __init__(self, weights: Weights, *shape: int, rows: range | None = None, columns: range | None = None) -> None:
        self._table = replace(weights, dtype=weights.matrix_dtype).read("weight", *shape, rows=rows, columns=columns)
        self._dtype = weights.dtype
        # A table whose indices are shifted has a forward of its own in transformers, which PEFT does not follow.
        self._adapt = _unadapted if rows and rows.start else _table_term(weights, shape[0], shape[1], columns)

    def __call__(self, indices: Tensor) -> Tensor:
        return self._adapt(F.embedding(indices, self._table).to(self._dtype), indices)


class SplitTable:
    """Some columns of a table that is too large to repeat, so it is split over ranks by token."""

    def __init__(self, weights: Weights, vocab_size: int, size: int, columns: range) -> None:
        self._group = weights.runtime.group
        self._rows = weights.runtime.share(vocab_size)
        self._table = Table(replace(weights, adapters=None), vocab_size, size, rows=self._rows, columns=columns)
        self._adapt = _table_term(weights, vocab_size, size, columns)

    def __call__(self, token_ids: Tensor) -> Tensor:
        return self._adapt(look_up(self._table, self._rows, self._group, token_ids), token_ids)


class Embedding:
    """Looks tokens up, and as an output head turns hidden states into logits. It is split over ranks by token."""

    def __init__(self, weights: Weights, vocab_size: int, size: int, *, scale: float = 1.0) -> None:
        self.vocab_size = vocab_size
        self._group = weights.runtime.group
        # Ranks hold equally many rows, as a gather needs; the last are padding.
        count = -(-vocab_size // self._group.size)
        self._rows = range(vocab_size)[self._group.rank * count : (self._group.rank + 1) * count]
        ours = Projection(replace(weights, adapters=None), vocab_size, self._rows)
        self._head = linear.split_by_output([ours], size, bias=False, padding=count - len(self._rows), transient=True)
        self.matrices = [self._head]
        # Gemma was trained with its scale rounded to the weights' type.
        self._scale = torch.tensor(scale, dtype=weights.dtype).item()
        self._weights, self._size, self._adapt = weights, size, _unadapted

    def adapt_lookups(self, place: Weights) -> None:
        """Tied or not, an embedding and a head each have their own place in an adapter."""
        self._adapt = _table_term(place, self.vocab_size, self._size, stored=self._weights)

    def adapt_logits(self, place: Weights) -> None:
        if place.adapters:
            ours = place.target("head", self._size, self.vocab_size, self._rows, self._weights)
            self._head = place.adapters.around(self._head, [ours], range(self._size))

    def __call__(self, token_ids: Tensor) -> Tensor:
        embedded = self._adapt(look_up(self._head.lookup, self._rows, self._group, token_ids), token_ids)
        return embedded if self._scale == 1 else embedded * self._scale

    def logits(self, hidden: Tensor) -> Tensor:
        """Valid until the model next runs, or is next asked for logits."""
        if self._group.size == 1:
            return self._head(hidden)
        return self._group.all_gather(self._head(hidden)).transpose(0, 1).flatten(1)[:, : self.vocab_size]


def embedding_and_head(
    tokens: Weights, head: Weights, vocab_size: int, size: int, *, tied: bool, scale: float = 1.0
) -> tuple[Embedding, Embedding]:
    """As in transformers, a tied pair may be stored under either name, and is not tied if the two differ."""
    checkpoint, head_name, stored = head.checkpoint, head.prefix + "weight", tokens
    if tied and any(checkpoint.has_prefix(head.prefix + name) for name in ("weight", "qweight")):
        if not tokens.stored:
            stored = head
        elif checkpoint.equal(tokens.prefix + "weight", head_name):
            checkpoint.skip(head_name)
        else:
            tied = False
            if head.runtime.group.rank == 0:
                logger.warning("config.json sets tie_word_embeddings, but lm_head has weights of its own. Using those.")
    embedding = Embedding(stored, vocab_size, size, scale=scale)
    output = embedding if tied else Embedding(head, vocab_size, size)
    embedding.adapt_lookups(tokens)
    output.adapt_logits(head)
    return embedding, output


def _table_term(
    place: Weights, entries: int, size: int, columns: range | None = None, stored: Weights | None = None
) -> Callable[[Tensor, Tensor], Tensor]:
    """What adds an adapter's term to rows that were looked up at these indices. Every rank holds all of it."""
    if place.adapters is None:
        return _unadapted
    return place.adapters.for_table(place.target("table", entries, size, columns or range(size), stored)).add


def _unadapted(rows: Tensor, indices: Tensor, /) -> Tensor:
    return rows


def look_up(table: Callable[[Tensor], Tensor], rows: range, group: Group, token_ids: Tensor) -> Tensor:
    """In a table of which this rank holds these `rows`."""
    if group.size == 1:
        return table(token_ids)
    local = token_ids - rows.start
    ours = (local >= 0) & (local < len(rows))
    return group.all_reduce(table(local * ours).where(ours[:, None], 0))
