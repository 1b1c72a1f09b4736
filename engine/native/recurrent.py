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


class Decay(NamedTuple):
    """For an input `x`, a head's state shrinks to `exp(-rates * softplus(x + bias))` of itself. Both are float32."""

    rates: Tensor
    bias: Tensor


def causal_convolution(x: Tensor, weight: Tensor, states: Tensor, sequences: Sequences) -> Tensor:
    """SiLU of each channel's last TAPS inputs times float32 `weight[TAPS, channels]`. States hold earlier ones."""
    out = torch.empty_like(x, memory_format=torch.contiguous_format)
    _native.causal_convolution(x, weight, states, *sequences, out)
    return out


def delta_rule(
    qkv: Tensor, strengths: Tensor, decays: Tensor, decay: Decay, states: Tensor, sequences: Sequences, out: Tensor
) -> None:
    """Fill `out[rows, heads, value_size]`. A state is `[heads, key_size, value_size]`, and heads may share their keys.

    A key `k` is scaled to a length of 1, and a query to `key_size ** -0.5`. For each token the state `S` decays, then
    gains `outer(k, v - k @ S) * sigmoid(strength)`, and the result is `q @ S`.
    """
    _native.delta_rule(qkv, strengths, decays, *decay, states, sequences.query_start, sequences.moves, out)
