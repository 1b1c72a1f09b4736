"""Attention in fixed chunks, as in Llama 4: a token sees only the earlier ones of its own chunk."""

import copy
from functools import partial
from itertools import accumulate, pairwise

import torch
from torch import Tensor

from engine.attention.backend import AttentionSpec, Backend
from engine.attention.batch import Batch
from engine.attention.kv_cache import LayerCache
from engine.config import BLOCK_SIZE


def attend_in_chunks(
    backend: Backend, query: Tensor, cache: LayerCache, batch: Batch, spec: AttentionSpec, out: Tensor
) -> None:
    """A chunk is as long as the cache's window. The backend takes each chunk of a sequence for a sequence."""
    backend.by_sequence(partial(_attend, backend, cache, spec), batch, query, out, by_length=True)


def _attend(backend: Backend, cache: LayerCache, spec: AttentionSpec, batch: Batch, query: Tensor, out: Tensor) -> None:
    if (key := (__name__, cache.group)) not in batch.memo:
        batch.memo[key] = _chunks_as_sequences(batch, cache)
    chunks, slots = batch.memo[key]
    if slots is not None:
        cache = copy.copy(cache)
        cache.keys, cache.values = (
            each[slots // BLOCK_SIZE, slots % BLOCK_SIZE] for each in (cache.keys, cache.values)
        )
    backend.attend(query, cache, chunks, spec, out)


def _chunks_as_sequences(batch: Batch, cache: LayerCache) -> tuple[Batch, Tensor | None]:
    """Where chunks do not start with a block, their keys must first be copied from the slots that this returns."""
    size, table = cache.window, batch.tables[cache.group]
    pieces = []
    for sequence, (count, end) in enumerate(zip(batch.query_counts, batch.key_counts, strict=True)):
        first = end - count
        for low, high in pairwise([first, *range(max(first, 0) // size * size + size, end, size), end]):
            start = max(low, 0) // size * size
            pieces.append((sequence, start, high - start, high - low))
    sequences, starts, lengths, counts = map(list, zip(*pieces, strict=True))

    def upload(values: list[int]) -> Tensor:
        return torch.tensor(values, dtype=torch.int32, pin_memory=table.is_cuda).to(table.device, non_blocking=True)

    aligned, blocks, seq_lens = size % BLOCK_SIZE == 0, max(1, -(-max(lengths) // BLOCK_SIZE)), upload(lengths)
    offsets = torch.arange(0, blocks * BLOCK_SIZE, BLOCK_SIZE if aligned else 1, device=table.device)
    positions = upload(starts)[:, None] + offsets.minimum((seq_lens - 1).clamp(min=0)[:, None])
    own, slots = table[upload(sequences)[:, None], positions // BLOCK_SIZE], None
    if not aligned:
        slots = (own * BLOCK_SIZE + positions % BLOCK_SIZE).view(-1, BLOCK_SIZE)
        own = torch.arange(len(slots), dtype=torch.int32, device=table.device).view(-1, blocks)
    chunks = Batch(
        batch.token_ids,
        batch.positions,
        batch.slots,
        tables=[own] * len(batch.tables),
        query_start=upload([0, *accumulate(counts)]),
        seq_lens=seq_lens,
        query_counts=counts,
        key_counts=lengths,
        num_decodes=next((index for index, count in enumerate(counts) if count > 1), len(counts)),
        max_query_len=max(counts),
    )
    return chunks, slots
