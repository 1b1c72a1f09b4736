"""The native operators, for float32, float16 and bfloat16 on the CPU and CUDA. All compute in float32.

Row tensors may have any stride in their first dimension and are dense in the others. Caches are
`[blocks, block_size, kv_heads, head_size]`, and index tensors are int32. Bad arguments raise RuntimeError,
but on CUDA nothing checks the values in an index tensor. Call `loader.load("cuda")` before passing CUDA tensors.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from engine.native import loader

Activation = Literal["silu", "gelu", "gelu_tanh"]
Function = Activation | Literal["sigmoid", "tanh"]

# In the order of `Activation` in csrc/common/arguments.h.
ACTIVATIONS: tuple[Activation, ...] = ("silu", "gelu", "gelu_tanh")
FUNCTIONS: dict[Function, Callable[[Tensor], Tensor]] = {
    "silu": F.silu,
    "gelu": F.gelu,
    "gelu_tanh": partial(F.gelu, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
}

Coding = Literal["bfloat16", "fp8", "int8", "int4", "fp4"]

# In the order of `Coding` in csrc/cpu/runtime.h.
CODINGS: tuple[Coding, ...] = ("bfloat16", "fp8", "int8", "int4", "fp4")

# Outputs in one panel of a packed matrix: `kPanel` in csrc/cpu/runtime.h.
PANEL = 16

# `Sampling` and `Penalties` in csrc/common/arguments.h.
SAMPLING = np.dtype([("seed", "u8"), ("temperature", "f4"), ("top_p", "f4"), ("min_p", "f4"), ("top_k", "i4")])
PENALTIES = np.dtype([("slot", "i4"), ("repetition", "f4"), ("frequency", "f4"), ("presence", "f4")])

NORMED_HEADS = (64, 128, 256)

# `kMaxSkinnyRows` in csrc/cuda/kernels.h.
_SKINNY_ROWS = 16


class _Overloads:
    """Resolves each operator at its first use, so that importing this module loads no library."""

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("_"):
            raise AttributeError(name)
        loader.load("cpu")
        overload: Callable[..., Any] = getattr(torch.ops.pinion, name).default
        setattr(self, name, overload)
        return overload


_native = _Overloads()


def paged_attention(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    block_table: Tensor,
    query_start: Tensor,
    seq_lens: Tensor,
    *,
    num_decodes: int,
    max_query_len: int,
    scale: float,
    window: int = 0,
    soft_cap: float = 0.0,
    sinks: Tensor | None = None,
    prefixes: Tensor | None = None,
    coding: Tensor | None = None,
    invariant: bool = False,
    out: Tensor | None = None,
) -> Tensor:
    """Causal attention of `q[tokens, heads, head_size]` over the cache, which already holds these tokens.

    Sequence `s` owns rows `query_start[s]` to `query_start[s + 1]`, which are its last positions. The first
    `num_decodes` sequences have one query each, and the others at most `max_query_len`. With a window, the query at
    `p` sees the keys in `(p - window, p]`, and earlier table entries are not read. A sequence of length 0 is padding
    and gets zeros. Rows from `query_start[-1]` on are not written.

    `sinks` is float32 `[heads]`: one more logit for each head, neither scaled nor capped, that has no value.
    `coding` is that of an FP8 cache, as for `write_kv`.

    `prefixes` is a plan from `engine.attention.prefixes` for these decodes. With it, the tensor cores' kernels read the
    blocks that they share once. It changes only the last bits of the result, and the other kernels have no use for it.

    With `invariant`, and always on the CPU, a query's result has the same bits in any call that shows it the same keys.

    The launch depends on shapes and scalars alone, so a CUDA graph can replay it with other lengths.
    """
    if out is None:
        out = torch.empty_like(q, memory_format=torch.contiguous_format)
    _native.paged_attention(
        q, k_cache, v_cache, block_table, query_start, seq_lens,
        num_decodes, max_query_len, scale, window, soft_cap, sinks, prefixes, coding, invariant, out,
    )  # fmt: skip
    return out


def write_kv(
    k: Tensor, v: Tensor, k_cache: Tensor, v_cache: Tensor, slots: Tensor, coding: Tensor | None = None
) -> None:
    """Store each token's k and v at its slot, `block * block_size + offset`. Negative slots are skipped.

    Caches of float8_e4m3fn need a `coding`, `[3, kv_heads, head_size]` in the type of `k`: the scales of keys and of
    values, and the keys' offsets. They then store `(k - offset) / scale` and `v / scale`, and whatever that leaves out
    of range, NaN included, saturates. Scales must be positive and under 256. Attention never adds the offsets back:
    they move all of a query's logits alike, which changes nothing unless there is a soft cap or a sink.
    """
    _native.write_kv(k, v, k_cache, v_cache, slots, coding)


def rope(x: Tensor, positions: Tensor, cos_sin: Tensor) -> None:
    """Rotate `x[tokens, heads, head_size]` in place, pairing element `i` with `i + head_size / 2`.

    `cos_sin` is float32 `[max_positions, head_size]`, with cosines in the first half of a row and sines in the second.
    """
    _native.rope(x, positions, cos_sin)


def rope_write_kv(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    positions: Tensor,
    cos_sin: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    slots: Tensor,
    coding: Tensor | None = None,
    norms: tuple[Tensor, Tensor, float, float] | None = None,
) -> None:
    """Rotate `q` in place, and store the rotated `k` and `v` in the cache. `k` itself is left as it was.

    On CUDA, with the `NORMED_HEADS`, both first pass `rms_norm` if `norms` has their two weights, eps and the offset.
    """
    _native.rope_write_kv(q, k, v, positions, cos_sin, k_cache, v_cache, slots, coding, *(norms or (None, None, 0, 0)))


def copy_blocks(pool: Tensor, pairs: Tensor) -> None:
    """In every slab of `pool[slabs, blocks, elements]`, copy each (source, destination) row of `pairs`.

    The copies run at once, so a destination may appear nowhere else in `pairs`.
    """
    _native.copy_blocks(pool, pairs)


def rms_norm(
    x: Tensor,
    weight: Tensor | None,
    eps: float,
    *,
    offset: float = 0.0,
    residual: Tensor | None = None,
    first: Tensor | None = None,
) -> Tensor:
    """Normalise the last dimension of a 2-D or 3-D `x` and scale it by `offset + weight`.

    With `residual`, add `x` to it in place, and normalise that rounded sum instead. With `first` too, `x` passes a
    norm with that weight before it is added.
    """
    out: Tensor = _native.rms_norm(x, weight, eps, offset, residual, first)
    return out


def layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, eps: float, *, residual: Tensor | None = None
) -> Tensor:
    """Like `rms_norm`, but subtracts the mean first and adds `bias` last."""
    out: Tensor = _native.layer_norm(x, weight, bias, eps, residual)
    return out


def gated_activation(x: Tensor, kind: Activation) -> Tensor:
    """Return `activation(x[:, :n]) * x[:, n:]` for `x[tokens, 2 * n]`."""
    out: Tensor = _native.gated_activation(x, _activation_number(kind))
    return out


def activation(x: Tensor, kind: Function) -> Tensor:
    """The function of each element. Torch's own for the CPU round by where in a tensor the element lies."""
    if not x.is_cpu:
        return FUNCTIONS[kind](x)
    out: Tensor = _native.activation(x.flatten(1), list(FUNCTIONS).index(kind))
    return out.view(x.shape)


def _activation_number(kind: Activation) -> int:
    if kind not in ACTIVATIONS:
        raise RuntimeError(f"The activation must be one of {', '.join(ACTIVATIONS)}, not {kind!r}.")
    return ACTIVATIONS.index(kind)


def skinny_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, gated: Activation | None = None) -> Tensor:
    """On CUDA, `x @ weight.T + bias` for a few 16-bit rows; with `gated`, `gated_activation` of that, rounded once.

    Takes at most 16 rows, inputs in multiples of 8, and rows that begin on 16-byte boundaries.
    """
    out: Tensor = _native.skinny_linear(x, weight, bias, -1 if gated is None else _activation_number(gated))
    return out


def ordered_linear(x: Tensor, weight: Tensor, bias: Tensor | None, *, gated: Activation | None = None) -> Tensor:
    """Like `skinny_linear` for any rows and type, but a row's result does not depend on the other rows.

    The weight is dense, and a gated one has no bias. In float32, or off the 16-byte grid, it is many times slower.
    """
    out: Tensor = _native.ordered_linear(x, weight, bias, -1 if gated is None else _activation_number(gated))
    return out


def prefers_skinny(x: Tensor, weight: Tensor) -> bool:
    """Whether `skinny_linear` takes these, and is the faster choice."""
    return (
        x.is_cuda
        and x.dim() == 2
        and x.shape[0] <= _SKINNY_ROWS
        and x.shape[1] % 8 == 0
        and x.dtype != torch.float32
        and all(t.stride(1) == 1 and (t.data_ptr() | 2 * t.stride(0)) % 16 == 0 for t in (x, weight))
    )


def sample(logits: Tensor, settings: Tensor | None) -> Tensor:
    """An int32 token for each row, or -1 where the row holds NaN or an infinity.

    `settings` is an array of SAMPLING, one a row, viewed as int32 `[rows, 6]`. Without it, or at a temperature of 0,
    the first of the largest logits wins. Otherwise top_k (unless it is under 1), top_p and min_p apply in turn, and
    each keeps tokens that tie together. A draw depends only on the row's values and settings.
    """
    out: Tensor = _native.sample(logits, settings)
    return out


def penalise(logits: Tensor, counts: Tensor, penalties: Tensor) -> None:
    """Change float32 `logits` in place. `penalties` is an array of PENALTIES, one a row, viewed as int32 `[rows, 4]`.

    `counts[slot, token]` is twice the times that the token was drawn, plus 1 if it is in the prompt. A row with a
    negative slot is left alone.
    """
    _native.penalise(logits, counts, penalties)


def score(logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Float32 log-probabilities and int32 places, both `[rows, 1 + top]`.

    Column 0 is of the row's given token, whose place is its rank from 1. The others are of the likeliest tokens in
    order, the first of equals first, and their places are their ids. A row that holds NaN or an infinity, or whose
    token is outside it, gets NaN and 0.
    """
    logprobs = logits.new_empty((len(logits), 1 + top), dtype=torch.float32)
    places = torch.empty_like(logprobs, dtype=torch.int32)
    _native.score(logits, tokens, logprobs, places)
    return logprobs, places


def cpu_isa() -> str:
    """The CPU path in use, such as "amx", "avx512", "avx2", "neon" or "portable". docs/cpu.md lists them."""
    return str(_native.cpu_isa())


def has_bfloat16_dots() -> bool:
    """Whether the CPU path in use multiplies bfloat16 in pairs."""
    return cpu_isa() in ("amx", "avx512_bf16")


def packed_linear(x: Tensor, panels: Tensor, bias: Tensor | None, out: Tensor) -> Tensor:
    """On the CPU, fill `out` with `x @ weight.T + bias`. `out` has the type of `x`, and the bias is float32.

    `panels[p, k, j]` is `weight[p * PANEL + j, k]`, and what lies past the width of `out` is ignored. A row's result
    does not depend on the other rows or on the number of threads.
    """
    _native.packed_linear(x, panels, bias, out)
    return out


class Narrow(NamedTuple):
    """A matrix whose tables are in panels, as for `packed_linear`. Inputs and groups are multiples of 32."""

    words: Tensor
    """int32, each with consecutive codes of one output. With 4 bits, byte `i` has codes `i` and, above it, `i + 4`."""
    coding: Coding
    scales: Tensor | None = None
    """One for each group of inputs, in any of the three types. Every coding but bfloat16 has them."""
    zeros: Tensor | None = None
    """Bfloat16, like the scales in shape. Without them, integers are centred on half their range."""


def narrow_linear(x: Tensor, matrix: Narrow, bias: Tensor | None, out: Tensor, *, rounds_inputs: bool) -> Tensor:
    """Like `packed_linear`. Where `x` is bfloat16, the weights may be rounded to that too.

    With `rounds_inputs`, which needs integers without zeros, `x` is rounded to 8 bits in blocks of 32 or 64.
    """
    words, coding, scales, zeros = matrix
    _native.narrow_linear(x, words, CODINGS.index(coding), scales, zeros, rounds_inputs, bias, out)
    return out


def narrow_lookup(indices: Tensor, matrix: Narrow, out: Tensor) -> Tensor:
    """On the CPU, fill `out` with these rows of the matrix."""
    words, coding, scales, zeros = matrix
    _native.narrow_lookup(indices, words, CODINGS.index(coding), scales, zeros, out)
    return out


def gate_into(x: Tensor, kind: Activation, out: Tensor) -> Tensor:
    """On the CPU, fill `out` with `gated_activation(x, kind)`."""
    _native.gate_into(x, _activation_number(kind), out)
    return out


def shared_all_reduce(x: Tensor, mailboxes: Tensor, rank: int) -> None:
    """Sum dense `x` in place over processes that all map `mailboxes`, uint8 `[ranks, bytes]`, which start as zeros."""
    _native.shared_all_reduce(x, mailboxes, rank)


def shared_all_gather(x: Tensor, mailboxes: Tensor, rank: int) -> Tensor:
    """Like `shared_all_reduce`, but stacks the ranks' tensors, which may be of any type."""
    out = x.new_empty((len(mailboxes), *x.shape))
    _native.shared_all_gather(x, mailboxes, rank, out)
    return out
