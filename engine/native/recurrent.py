"""The operators of Gated DeltaNet. They follow the rules of `ops`, and their launches depend on shapes alone.

Each sequence keeps a float32 state in a slot of `states`. `moves` is `[2, sequences]`: the slot that a sequence's state
comes from, or -1 for zeros, and the slot that it goes to, or -1 for padding, whose rows are not written. A slot that
one sequence writes may be read by no other.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from engine.native.ops import _native

# `kTaps` and `kMaxStateSize` in csrc/common/recurrent.h.
TAPS, MAX_HEAD_SIZE = 4, 128


class Sequences(NamedTuple):
    query_start: Tensor
    moves: Tensor
    max_query_len: int


class Projected(NamedTuple):
    """With a row for each token. Heads may share their queries and keys."""

    qkv: Tensor
    gates: Tensor
    strengths: Tensor
    decays: Tensor


class DeltaWeights(NamedTuple):
    """In float32. For an input `x`, a head's state shrinks to `exp(-rates * softplus(x + decay_bias))` of itself."""

    rates: Tensor
    decay_bias: Tensor
    norm_weight: Tensor
    eps: float


def causal_convolution(x: Tensor, weight: Tensor, states: Tensor, sequences: Sequences) -> Tensor:
    """SiLU of each channel's last TAPS inputs times float32 `weight[TAPS, channels]`. States hold earlier ones."""
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    _native.causal_convolution(x, weight, states, *sequences, out)
    return out


def delta_rule(
    inputs: Projected, weights: DeltaWeights, states: Tensor, sequences: Sequences, out: Tensor, *, in_order: bool
) -> None:
    """Fill `out[rows, heads * value_size]`. A state is `[heads, key_size, value_size]`.

    A key `k` is scaled to a length of 1, and a query to `key_size ** -0.5`. For each token the state `S` decays, then
    gains `outer(k, v - k @ S) * sigmoid(strength)`, and the result is `rms_norm(q @ S) * silu(gate)`.

    A GPU takes prompts in chunks with 16-bit operands. `in_order` forbids that, so that no bit of a result depends on
    how its sequence was cut into steps, as on the CPU.
    """
    _native.delta_rule(*inputs, *weights, states, *sequences, in_order, out)
