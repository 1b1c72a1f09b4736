"""Gated DeltaNet: linear attention with a recurrent state, split over ranks by head."""

from dataclasses import replace
from functools import partial
from itertools import chain
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.attention.batch import Batch
from engine.attention.states import RecurrentState
from engine.distributed.sharding import check_ranks, scaled, share_heads
from engine.layers import linear
from engine.layers.formats.loading import Projection
from engine.layers.weights import Weights
from engine.native.columns import pick_columns
from engine.native.recurrent import TAPS, DeltaWeights, Projected, Sequences, causal_convolution, delta_rule

MIXED = "mixed"
"""In `Batch.memo`, the result of a layer at which the model is split."""
_ROW_UNIT = 8  # The fast kernels need rows that begin on 16-byte boundaries.


class GatedDeltaNet:
    caches = ()

    def __init__(self, config: Any, weights: Weights, *, by_key_head: bool) -> None:
        """With `by_key_head`, the projections are stored as in Qwen3-Next: all of one key head's, then the next's."""
        self._backend, group = weights.runtime.backend, weights.runtime.group
        heads, key_heads = config.linear_num_value_heads, config.linear_num_key_heads
        key_size, size = config.linear_key_head_dim, config.linear_value_head_dim
        check_ranks(heads, group.size)
        ours, our_keys = share_heads(heads, key_heads, group.rank, group.size)
        keys, values = key_heads * key_size, heads * size
        # This rank's queries, keys and values, among all of them.
        spans = [scaled(our_keys, key_size), scaled(our_keys, key_size, keys), scaled(ours, size, 2 * keys)]
        channels = sum(map(len, spans))
        self._inputs = (_ByKeyHead if by_key_head else _Separate)(config, weights, ours, our_keys, spans)
        self._out = linear.split_by_input(
            weights / "out_proj", values, config.hidden_size, scaled(ours, size), bias=False
        )
        self.matrices = [*self._inputs.matrices, self._out]

        wide, taps = replace(weights, dtype=torch.float32), config.linear_conv_kernel_dim
        kernel = wide.empty(2 * keys + values, 1, taps)
        weights.checkpoint.read(weights.prefix + "conv1d.weight", tuple(kernel.shape), (), kernel)
        self._kernel = F.pad(kernel[list(chain(*spans)), 0], (TAPS - taps, 0)).T.contiguous()
        rates, bias = wide.read("A_log", heads, rows=ours).exp(), wide.read("dt_bias", heads, rows=ours)
        self._weights = DeltaWeights(rates, bias, (wide / "norm").read("weight", size), config.rms_norm_eps)
        self._state = RecurrentState([(TAPS - 1, channels), (len(ours), key_size, size)])
        self.states, self._in_order = [self._state], weights.runtime.invariant

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if batch.trimmed:
            mixed: Tensor = batch.memo[MIXED]
            return mixed.clone()
        inputs = Projected(*self._inputs(x))
        out = x.new_empty(inputs.gates.shape)
        self._backend.by_sequence(self._recur, batch, out, *inputs)
        return self._out(out)

    def write_kv(self, x: Tensor, batch: Batch) -> None:
        """A row's result cannot be worked out later, as the state has moved on by then."""
        batch.memo[MIXED] = self(x, batch)

    def _recur(self, batch: Batch, out: Tensor, qkv: Tensor, *others: Tensor) -> None:
        assert batch.states is not None
        recent, memory = self._state.tensors
        sequences = Sequences(batch.query_start, batch.states, batch.max_query_len)
        inputs = Projected(causal_convolution(qkv, self._kernel, recent, sequences), *others)
        delta_rule(inputs, self._weights, memory, sequences, out, in_order=self._in_order)


class _Separate:
    def __init__(self, config: Any, weights: Weights, ours: range, our_keys: range, spans: list[range]) -> None:
        heads, size = config.linear_num_value_heads, config.linear_value_head_dim
        channels = 2 * config.linear_num_key_heads * config.linear_key_head_dim + heads * size
        qkv = [Projection(weights / "in_proj_qkv", channels, span) for span in spans]
        rest = [Projection(weights / "in_proj_z", heads * size, scaled(ours, size))]
        rest += [Projection(weights / name, heads, ours) for name in ("in_proj_b", "in_proj_a")]
        product = partial(linear.split_by_output, inputs=config.hidden_size, bias=False)
        padding = -2 * len(ours) % _ROW_UNIT
        if weights.adapters:  # Their term has at most three parts.
            self.matrices = [product(qkv), product(rest, padding=padding)]
        else:
            self.matrices = [product(qkv + rest, padding=padding)]
        self._sizes = [sum(map(len, spans)), *(len(part.share) for part in rest), padding]

    def __call__(self, x: Tensor) -> list[Tensor]:
        *qkv, rest = (matrix(x) for matrix in self.matrices)
        return [*qkv, *rest.split_with_sizes(self._sizes[len(qkv) :], 1)[:-1]]


class _ByKeyHead:
    def __init__(self, config: Any, weights: Weights, ours: range, our_keys: range, spans: list[range]) -> None:
        key_heads, key_size, size = (
            config.linear_num_key_heads,
            config.linear_key_head_dim,
            config.linear_value_head_dim,
        )
        each = config.linear_num_value_heads // key_heads
        widths = {"in_proj_qkvz": 2 * (key_size + each * size), "in_proj_ba": 2 * each}
        parts = [
            Projection(weights / name, key_heads * width, scaled(our_keys, width)) for name, width in widths.items()
        ]
        self.matrices = [linear.split_by_output(parts, config.hidden_size, bias=False)]
        # The product's columns, sorted by what they are. A rank may need only some of a key head's value heads.
        lengths = [len(part.share) for part in parts]
        qkvz, ba = (columns.view(len(our_keys), -1) for columns in torch.arange(sum(lengths)).split_with_sizes(lengths))
        query, key, *by_head = (
            *qkvz.split_with_sizes([key_size, key_size, each * size, each * size], 1),
            *ba.chunk(2, 1),
        )
        first = ours.start - our_keys.start * each
        by_head = [columns.reshape(len(our_keys) * each, -1)[first : first + len(ours)] for columns in by_head]
        order, padding = torch.cat([each.flatten() for each in (query, key, *by_head)]), -2 * len(ours) % _ROW_UNIT
        self._order = F.pad(order, (0, padding)).to(weights.device, torch.int32)
        self._sizes = [sum(map(len, spans)), len(ours) * size, len(ours), len(ours), padding]

    def __call__(self, x: Tensor) -> list[Tensor]:
        return list(pick_columns(self.matrices[0](x), self._order).split_with_sizes(self._sizes, 1)[:-1])
