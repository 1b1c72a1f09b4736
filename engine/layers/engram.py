"""Engram: embeddings of hashed n-grams, which a gate adds to the residual streams."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, count, islice
from operator import xor
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.attention.batch import Batch
from engine.attention.entries import EntryCache
from engine.errors import ModelError
from engine.layers import linear
from engine.layers.embedding import Table, look_up
from engine.layers.formats.quantised import BLOCK
from engine.layers.weights import Weights
from engine.native import ops
from engine.native.sparse import read_slots

# Times a layer's number, it seeds that layer's hash.
_SEED = 10007


class History:
    """The last few tokens of each row. They are cached like KV, so prefix hits, forks and draws in flight just work."""

    def __init__(self, config: Any, weights: Weights, classes: Sequence[int]) -> None:
        """Tokens of one class hash alike."""
        self._classes = torch.tensor(classes, dtype=torch.float32, device=weights.device)
        self._padding, self._backend = classes[config.engram_pad_token_id], weights.runtime.backend
        self.cache = EntryCache(1, config.engram_max_ngram_size, dtype=torch.float32)

    def write(self, batch: Batch) -> None:
        self.cache.write(self._classes[batch.token_ids], batch)

    def read(self, batch: Batch) -> Tensor:
        """Each row's own class, and then those before it."""
        slots = self.cache.recent(batch, self._backend).flip(1)
        return read_slots(self.cache.entries, slots)[..., 0].long().masked_fill_(slots < 0, self._padding)


class Engram:
    def __init__(self, config: Any, weights: Weights, index: int, history: History) -> None:
        number, longest, device = config.engram_layer_ids.index(index), config.engram_max_ngram_size, weights.device
        heads, entries = (longest - 1) * config.engram_n_heads, config.engram_num_embeddings[number]
        # Each head has a stretch of the table, and the stretches' lengths are successive primes, layer after layer.
        lengths = list(islice(_primes(config.engram_vocab_size), number * heads, (number + 1) * heads))
        if sum(lengths) > entries:
            raise ModelError(
                f"config.json's engram_num_embeddings gives layer {index} {entries} rows, and its hashes need "
                f"{sum(lengths)}. Use the weights' own config.json."
            )
        self._lengths = torch.tensor(lengths, device=device).view(longest - 1, -1)
        self._starts = torch.tensor([0, *accumulate(lengths[:-1])], device=device).view(longest - 1, -1)
        bound = (2**63 - 1) // config.engram_compressed_vocab_size // 2
        halves = np.random.default_rng(_SEED * index).integers(bound, size=longest, dtype=np.int64)
        self._multipliers = torch.tensor(2 * halves + 1, device=device)

        self._history, self._group, self._eps = history, weights.runtime.group, config.rms_norm_eps
        self._rows = weights.runtime.share(entries)
        self._table = _table(replace(weights / "embed", adapters=None), entries, config.engram_head_dim, self._rows)
        shape, wide = (config.hc_mult, config.hidden_size), replace(weights, dtype=torch.float32)
        self._kv = linear.whole(weights / "wkv", heads * config.engram_head_dim, (shape[0] + 1) * shape[1])
        self._gains = wide.read("q_weight", *shape) * wide.read("k_weight", *shape) * config.hidden_size**-0.5

    def add(self, streams: Tensor, batch: Batch) -> None:
        hashes = list(accumulate((self._history.read(batch) * self._multipliers).unbind(1), xor))
        rows = torch.stack(hashes[1:], 1)[..., None] % self._lengths + self._starts
        found = look_up(self._table, self._rows, self._group, rows.flatten())
        kv = self._kv(found.view(len(streams), -1)).unflatten(1, (-1, streams.shape[2]))
        keys, queries = (ops.rms_norm(each, None, self._eps) for each in (kv[:, :-1], streams))
        match = (keys * self._gains).mul_(queries).sum(2, keepdim=True)
        gates = match.abs().clamp_(min=1e-6).sqrt_().copysign_(match).sigmoid_()
        streams.addcmul_(gates.to(streams.dtype), kv[:, -1:])


def _table(weights: Weights, entries: int, size: int, rows: range) -> Callable[[Tensor], Tensor]:
    """A released table is FP8 with a scale for each block of a row. It takes 100 GB, so it stays as it is stored."""
    stored = [weights.checkpoint.describe(weights.prefix + name) for name in ("weight", "scale")]
    if stored[0] is None or stored[1] is None or stored[0].dtype != torch.float8_e4m3fn:
        return Table(weights, entries, size, rows=rows)
    codes = replace(weights, dtype=stored[0].dtype).read("weight", entries, size, rows=rows)
    scales = replace(weights, dtype=stored[1].dtype).read("scale", entries, -(-size // BLOCK), rows=rows)

    def widened(indices: Tensor) -> Tensor:
        found, factors = (table.view(torch.uint8)[indices].view(table.dtype).float() for table in (codes, scales))
        return (found * factors.repeat_interleave(BLOCK, 1)[:, :size]).to(weights.dtype)

    return widened


def _primes(least: int) -> Iterator[int]:
    return (number for number in count(least) if all(number % each for each in range(2, math.isqrt(number) + 1)))
