"""Made-up steps, to measure memory with and to capture graphs from. They touch only the first block and state."""

from array import array
from collections.abc import Iterator
from itertools import product

import numpy as np

from engine.attention.prefixes import PrefixPlanner
from engine.common.sampling_params import MAX_LOGPROBS, SamplingParams
from engine.distributed.sharding import share
from engine.runner.graphs import COARSE_ROWS, DECODE_ROWS, DRAFT_ROWS
from engine.scheduling.block_manager import blocks_for
from engine.scheduling.plan import NO_ADAPTER, NO_STATE, Chunk, Draw, Limits, Masks, Plan


def _chunks(rows: int, sequences: int, limits: Limits, adapter: int, floor: int = 0) -> list[Chunk]:
    """With windows in the tail, the longest has this floor."""
    sequences = max(sequences, -(-rows // limits.max_model_len))
    counts = sorted(len(share(rows, index, sequences)) for index in range(sequences))
    groups = len(limits.windows)
    floors = [0] * (sequences - 1) + [min(floor, counts[-1] - 1)] if limits.tail else [None] * sequences
    states = (NO_STATE, 0) if limits.num_states else None
    return [
        Chunk([0] * count, 0, [array("i", [0] * blocks_for(count))] * groups, 1, adapter, first, states)
        for count, first in zip(counts, floors, strict=True)
    ]


def heaviest(limits: Limits) -> Plan:
    """The most rows, and the most draws with the options that take the most memory."""
    rows = min(limits.max_num_batched_tokens, limits.max_num_seqs * limits.max_model_len)
    chunks = _chunks(rows, min(rows, limits.max_num_seqs), limits, 0 if limits.adapters else NO_ADAPTER)
    params = SamplingParams(top_p=0.5, repetition_penalty=2, logprobs=MAX_LOGPROBS)
    # Penalties on drafts are counted beyond the slots of a full batch.
    slots = [*range(limits.max_num_seqs), *[-1] * limits.drafted_rows]
    return Plan(
        chunks,
        [Draw(params, history=(array("i", [0, 0]), 1), penalty_slot=slot) for slot in slots],
        [index % len(chunks) for index in range(len(slots))],
    )


def heaviest_masks(limits: Limits) -> Masks:
    """For all draws but one, which takes more memory than for all."""
    draws = list(range(1, limits.max_num_seqs + limits.drafted_rows))
    return Masks(draws, np.full((len(draws), -(-limits.vocab_size // 8)), 255, np.uint8))


def graph_steps(limits: Limits, planner: PrefixPlanner | None = None) -> Iterator[list[Chunk]]:
    """A step for each size of graph that these limits can call for. Steps with no adapter have graphs of their own."""
    adapters = (0, NO_ADAPTER) if limits.adapters else (NO_ADAPTER,)
    for (rows, sequences, floor), adapter in product(_shapes(limits), adapters):
        yield _chunks(rows, sequences, limits, adapter, floor)
    if planner:
        for rows, adapter in product(_sizes(COARSE_ROWS, _most_decodes(limits)), adapters):
            start = min(planner.length_to_share(rows), limits.max_model_len - 1)
            tables = [array("i", [0] * blocks_for(start + 1))] * len(limits.windows)
            yield [chunk._replace(start=start, tables=tables) for chunk in _chunks(rows, rows, limits, adapter)]


def _most_decodes(limits: Limits) -> int:
    return min(max(limits.max_num_seqs, limits.drafted_rows), limits.max_num_batched_tokens)


def _shapes(limits: Limits) -> Iterator[tuple[int, int, int]]:
    """Rows, sequences and a floor."""
    for rows in _sizes(COARSE_ROWS, limits.max_num_batched_tokens):
        yield rows, 1, 1
        if limits.tail:  # With which a short prompt is not trimmed.
            yield rows, 1, 0
    for rows in _sizes(DRAFT_ROWS if limits.drafted_rows else DECODE_ROWS, _most_decodes(limits)):
        yield rows, rows, 0
        # A prompt that ends among decodes, of which a trim leaves this many rows.
        yield rows + 1, rows, 1


def _sizes(sizes: tuple[int, ...], limit: int) -> list[int]:
    return sorted({min(size, limit) for size in sizes}, reverse=True)
