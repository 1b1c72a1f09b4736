"""DeepSeek-V4.1's attention: a window of the layer's own, and entries chosen from a cache that several layers share."""

from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.attention.batch import Batch
from engine.attention.entries import EntryCache
from engine.attention.indexing import Search
from engine.distributed.sharding import scaled
from engine.layers import linear
from engine.layers.formats.loading import Projection, load_matrix
from engine.layers.formats.matrix import Matrix
from engine.layers.norm import RMSNorm
from engine.layers.weights import Weights
from engine.native.sparse import Rounding, read_slots, rotate_and_round, sparse_attention

# What an indexer leaves in `Batch.memo` for the layers after it.
CHOSEN, CANDIDATES = "chosen", "candidates"


@dataclass(frozen=True, eq=False)
class Rotary:
    """RoPE, followed by the rounding that the model was trained with."""

    frequencies: Tensor
    rounds: bool

    def __call__(
        self, x: Tensor, batch: Batch, rounding: Rounding = "none", *, back: int = 0, undo: bool = False
    ) -> Tensor:
        """In place, for the positions `back` before the rows' own. A table for a million of them would be large."""
        if (self, back) not in batch.memo:
            angles = (batch.positions - back)[:, None] * self.frequencies
            batch.memo[self, back] = torch.complex(angles.cos(), angles.sin())
        heads = x if x.dim() == 3 else x[:, None]
        rotate_and_round(heads, batch.memo[self, back], rounding if self.rounds else "none", undo=undo)
        return x


class Compressor:
    """Pools every `ratio` tokens into an entry: a vector that is both key and value, and then the indexers' key."""

    def __init__(self, config: Any, weights: Weights, ratio: int, rotary: Rotary) -> None:
        size, eps = config.head_dim, config.rms_norm_eps
        own, indexer = weights / "compressor", weights / "indexer"
        self._ratio, self._rotary, self._backend, self._size = ratio, rotary, weights.runtime.backend, size
        self._norm = RMSNorm(own / "norm", size, eps)
        self._key = linear.whole(indexer / "wk", size, config.index_head_dim)
        self._key_norm = RMSNorm(indexer / "k_norm", config.index_head_dim, eps)
        self.cache = EntryCache(size + config.index_head_dim, 0, ratio)
        # Tokens wait here until the last of their entry comes, which may be in a later step.
        self._waiting = EntryCache(2 * size, ratio, dtype=torch.float32)
        self.caches = [self.cache, self._waiting] if ratio > 1 else [self.cache]
        own, names = (replace(own, dtype=torch.float32), ("wkv", "wgate")) if ratio > 1 else (own, ("wkv",))
        self._weight = torch.cat([(own / name).read("weight", size, config.hidden_size) for name in names])

    def write(self, x: Tensor, batch: Batch) -> None:
        pooled = F.linear(x.to(self._weight.dtype), self._weight)
        if self._ratio > 1:
            self._waiting.write(pooled, batch)
            values, gates = read_slots(self._waiting.entries, self._waiting.recent(batch, self._backend)).chunk(2, 2)
            pooled = (values * gates.softmax(1)).sum(1).to(x.dtype)
        value, back = self._norm(pooled), self._ratio - 1
        key = self._rotary(self._key_norm(self._key(value)), batch, "mxfp4", back=back)
        self.cache.write(torch.cat([self._rotary(value, batch, "nvfp4", back=back), key], 1), batch)


class Indexer:
    """Chooses entries for its layer and those that follow. Every rank does all of it, so all choose alike."""

    def __init__(self, config: Any, weights: Weights, index: int, cache: EntryCache, rotary: Rotary) -> None:
        self._heads, self._count = config.index_n_heads, config.index_topk
        self._query = linear.whole(weights / "wq_b", config.q_lora_rank, self._heads * config.index_head_dim)
        # The architecture scales these by a constant, which cannot change a ranking.
        self._weights = linear.whole(weights / "weights_proj", config.hidden_size, self._heads)
        self.matrices = [self._query, self._weights]
        self._rotary, self._backend = rotary, weights.runtime.backend
        source = config.candidate_source_layer_id
        self._candidates = config.candidate_topk_blocks if 0 <= source <= index else 0
        self._search = (
            Search(cache, config.candidate_block_size, index == source) if self._candidates else Search(cache)
        )

    def choose(self, x: Tensor, latent: Tensor, batch: Batch) -> None:
        queries = self._rotary(self._query(latent).unflatten(1, (self._heads, -1)), batch, "mxfp4")
        batch.memo[CHOSEN] = batch.positions.new_empty((len(x), self._count))
        if self._search.nominates:
            batch.memo[CANDIDATES] = batch.positions.new_empty((len(x), self._candidates))
        choices = (batch.memo[name] for name in ((CHOSEN, CANDIDATES) if self._candidates else (CHOSEN,)))
        self._backend.by_sequence(self._search, batch, queries, self._weights(x), *choices, by_length=True)


class CompressedAttention:
    """All heads share one vector for each token, so the ranks split the heads and each holds the whole caches."""

    states = ()

    def __init__(self, config: Any, weights: Weights, index: int, rotary: Rotary, earlier: Compressor | None) -> None:
        """`earlier` is the compressor of the last layer that has one."""
        size, rank, heads = config.head_dim, config.q_lora_rank, config.num_attention_heads
        self._size, self._rank, self._rotary, self._backend = size, rank, rotary, weights.runtime.backend
        ours = weights.runtime.share(heads)
        parts = [Projection(weights / "wq_a", rank, range(rank)), Projection(weights / "wkv", size, range(size))]
        self._both = linear.split_by_output(parts, config.hidden_size, bias=False)
        self._latent, self._kv = self._both.outputs(slice(rank)), self._both.outputs(slice(rank, None))
        self._latent_norm = RMSNorm(weights / "q_norm", rank, config.rms_norm_eps)
        self._kv_norm = RMSNorm(weights / "kv_norm", size, config.rms_norm_eps)
        query = Projection(weights / "wq_b", heads * size, scaled(ours, size))
        self._query = linear.split_by_output([query], rank, bias=False)
        self._sinks = replace(weights, dtype=torch.float32).read("attn_sink", heads, rows=ours)
        self._groups, self._widths, self._out = _output_matrices(config, weights, ours)
        self.matrices = [self._both, self._query, *self._groups, self._out]

        ratio, is_source = config.compress_ratios[index], index in config.kv_source_layer_ids
        self._window = EntryCache(size, config.sliding_window, may_start_late=True)
        self.compressor = Compressor(config, weights, ratio, rotary) if is_source else None
        self.caches = [self._window, *(self.compressor.caches if self.compressor else ())]
        source = self.compressor or earlier
        self._shared, self._indexer = source.cache if source and ratio else None, None
        if self._shared and index in config.index_source_layer_ids:
            self._indexer = Indexer(config, weights / "indexer", index, self._shared, rotary)
            self.matrices += self._indexer.matrices

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if batch.trimmed and not self._window.in_tail:
            latent = self._latent(x)
        else:
            latent, kv = self._both(x).split_with_sizes([self._rank, self._size], 1)
            self._write(x, kv, batch)
        # This and the indexer may each cut a graph, and torch warns of an empty piece, so the norm goes between them.
        near = self._window.entries, self._window.recent(batch, self._backend)
        latent = self._latent_norm(latent)
        if self._indexer:
            self._indexer.choose(x, latent, batch)
        far = (near[0], near[1][:, :0])
        if self._shared:
            far = self._shared.entries[..., : self._size], batch.memo[CHOSEN]
        queries = self._rotary(self._query(latent).unflatten(1, (-1, self._size)), batch)
        attended = self._rotary(sparse_attention(queries, self._sinks, near, far), batch, undo=True)
        parts = attended.flatten(1).split_with_sizes(self._widths, 1)
        return self._out(torch.cat([group(part) for group, part in zip(self._groups, parts, strict=True)], 1))

    def write_kv(self, x: Tensor, batch: Batch) -> None:
        self._write(x, self._kv(x), batch)

    def _write(self, x: Tensor, kv: Tensor, batch: Batch) -> None:
        self._window.write(self._rotary(self._kv_norm(kv), batch, "fp8"), batch)
        if self.compressor:
            self.compressor.write(x, batch)


def _output_matrices(config: Any, weights: Weights, ours: range) -> tuple[list[Matrix], list[int], Matrix]:
    """A matrix for each group that our heads are in, the number of its inputs, and the matrix that joins the groups.

    Both steps are linear, so where ranks share a group, the sum over ranks still comes out right.
    """
    size, rank, members = config.head_dim, config.o_lora_rank, config.num_attention_heads // config.o_groups
    groups, outputs = range(ours.start // members, -(-ours.stop // members)), config.o_groups * rank
    matrices, widths = [], []
    for group in groups:
        heads = range(members)[max(0, ours.start - group * members) : ours.stop - group * members]
        part = Projection(weights / "wo_a", outputs, scaled(range(group, group + 1), rank))
        matrices.append(load_matrix([part], members * size, scaled(heads, size), bias=False))
        widths.append(len(heads) * size)
    out = linear.split_by_input(weights / "wo_b", outputs, config.hidden_size, scaled(groups, rank), bias=False)
    return matrices, widths, out
