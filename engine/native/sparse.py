"""The operators of attention over chosen cache entries, as in DeepSeek-V4.1.

Each has a CUDA kernel for 16-bit types, and a plain form in torch's operators for the CPU, float32 and other shapes.
Entries are `[blocks, entries in a block, size]`. A slot counts through the first two axes, and a negative one is none.
"""

import math
from typing import Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.native.ops import _native

Rounding = Literal["none", "fp8", "mxfp4", "nvfp4"]

# In the order of `Rounding` in csrc/cuda/sparse/kernels.h, which also has these limits.
ROUNDINGS: tuple[Rounding, ...] = ("none", "fp8", "mxfp4", "nvfp4")
_SIZE_STEP, _MAX_SIZE, _MAX_INDEX_HEADS, _MAX_INDEX_SIZE = 32, 512, 32, 128

# The elements of the largest temporary tensor.
_ROOM = {"cpu": 2**22, "cuda": 2**25}
_EXPONENT = 0x7F800000


def read_slots(entries: Tensor, slots: Tensor) -> Tensor:
    """A negative slot gives zeros."""
    found = entries[slots // entries.shape[1], slots % entries.shape[1]]
    return found.masked_fill_(slots[..., None] < 0, 0)


def rotate_and_round(x: Tensor, turns: Tensor, rounding: Rounding = "none", *, undo: bool = False) -> Tensor:
    """In place, turn the last adjacent pairs of `x[rows, heads, size]` by complex `turns[rows, pairs]`. Then round.

    FP8 and MXFP4 scale each 32 elements by a power of two, and NVFP4 each 16 by an FP8 number.
    """
    if _has_kernel(x):
        _native.rotate_and_round(x, torch.view_as_real(turns), undo, ROUNDINGS.index(rounding))
        return x
    pairs = x[..., -2 * turns.shape[1] :].unflatten(2, (-1, 2))
    turned = torch.complex(*pairs.float().unbind(3)) * (turns.conj() if undo else turns)[:, None]
    pairs.copy_(torch.view_as_real(turned))
    if rounding == "none":
        return x
    size, group = x.shape[2], 16 if rounding == "nvfp4" else 32
    groups = F.pad(x.float(), (0, -size % group)).unflatten(2, (-1, group))
    peaks = groups.abs().amax(3, keepdim=True)
    if rounding == "nvfp4":
        scales = _to_e4m3(peaks / 6).clamp_(min=2**-9)
    else:
        scales = peaks.clamp_(min=1e-4) * (1 / 448) if rounding == "fp8" else (peaks * (1 / 6)).clamp_(min=2**-126)
        scales = ((scales.view(torch.int32) + (2**23 - 1)) & _EXPONENT).view(torch.float32)
    codes = (_to_e4m3 if rounding == "fp8" else _to_e2m1)(groups / scales)
    return x.copy_((codes * scales).flatten(2)[..., :size])


def _to_e4m3(x: Tensor) -> Tensor:
    return _to_float(x, mantissa_bits=3, least_normal=2**-6, largest=448)


def _to_e2m1(x: Tensor) -> Tensor:
    return _to_float(x, mantissa_bits=1, least_normal=1, largest=6)


def _to_float(x: Tensor, *, mantissa_bits: int, least_normal: float, largest: float) -> Tensor:
    step = (x.view(torch.int32) & _EXPONENT).view(torch.float32).clamp_(min=least_normal) / (1 << mantissa_bits)
    return ((x / step).round_() * step).clamp_(-largest, largest)


def sparse_attention(queries: Tensor, sinks: Tensor, near: tuple[Tensor, Tensor], far: tuple[Tensor, Tensor]) -> Tensor:
    """Overwrite `queries[rows, heads, size]` with attention over entries that are both key and value.

    `near` and `far` each give entries, and `[rows, count]` slots in them. One softmax covers both and each head's
    float32 sink, which is a logit with a value of zero.
    """
    _, heads, size = queries.shape
    if _has_kernel(queries):
        _native.sparse_attention(queries, sinks, *near, *far)
        return queries
    step = max(1, _ROOM[queries.device.type] // ((near[1].shape[1] + far[1].shape[1]) * max(size, heads)))
    for rows in (slice(start, start + step) for start in range(0, len(queries), step)):
        values = torch.cat([read_slots(entries, slots[rows]) for entries, slots in (near, far)], 1).float()
        missing = torch.cat([near[1][rows], far[1][rows]], 1)[:, None] < 0
        logits = (queries[rows].float() @ values.mT * size**-0.5).masked_fill_(missing, -math.inf)
        weights = torch.cat([logits, sinks[:, None].expand(len(logits), -1, 1)], 2).softmax(2)
        queries[rows] = weights[..., :-1] @ values
    return queries


def scores_at_once(queries: Tensor) -> int:
    """How many `index_scores` to ask for in one call."""
    return _ROOM[queries.device.type] // (1 if _has_index_kernel(queries) else max(queries.shape[1:]))


def index_scores(
    queries: Tensor,
    weights: Tensor,
    keys: Tensor,
    table: Tensor,
    sequences: Tensor,
    visible: Tensor,
    candidates: Tensor | None,
    block: int,
    columns: int,
) -> Tensor:
    """Float32 `[rows, columns]`: over a row's heads, the weighted sum of the positive products with an entry's key.

    `sequences` gives each row its line of the block `table`, or all rows one. Column `c` is of its entry `c`,
    or with `candidates` of entry `candidates[row, c // block] * block + c % block`. Outside of 0 to `visible[row]`, an
    entry scores minus infinity.
    """
    if _has_index_kernel(queries):
        out = queries.new_empty((len(queries), columns), dtype=torch.float32)
        _native.index_scores(queries, weights, keys, table, sequences, visible, candidates, block, out)
        return out
    entries, per_block = torch.arange(columns, device=queries.device)[None], keys.shape[1]
    if candidates is not None:
        entries = candidates[:, entries[0] // block] * block + entries % block
    blocks = table[sequences[:, None], (entries // per_block).clamp_(0, table.shape[1] - 1)]
    products = queries.float() @ keys[blocks, entries % per_block].float().squeeze(0).mT
    scores = (weights.float()[:, None] @ products.relu_())[:, 0]
    return scores.masked_fill_((entries < 0) | (entries >= visible[:, None]), -math.inf)


def _has_kernel(x: Tensor) -> bool:
    return x.is_cuda and x.itemsize == 2 and x.shape[2] % _SIZE_STEP == 0 and x.shape[2] <= _MAX_SIZE


def _has_index_kernel(queries: Tensor) -> bool:
    return _has_kernel(queries) and queries.shape[1] <= _MAX_INDEX_HEADS and queries.shape[2] <= _MAX_INDEX_SIZE
