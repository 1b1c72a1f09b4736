"""Hyper-connections: several residual streams, which each block's result is mixed into."""

from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.layers.weights import Weights
from engine.native.streams import has_kernel, mix_streams


class HyperConnection:
    """The streams themselves decide how they are mixed, by one small product."""

    def __init__(self, config: Any, weights: Weights, name: str) -> None:
        count, wide = config.hc_mult, replace(weights, dtype=torch.float32)
        parts = count, count, count * count
        scales = wide.read(f"{name}_scale", len(parts)).repeat_interleave(torch.tensor(parts, device=weights.device))
        self._weight = wide.read(f"{name}_fn", sum(parts), count * config.hidden_size) * scales[:, None]
        self._bias = wide.read(f"{name}_base", sum(parts))
        self._settings = config.rms_norm_eps, config.hc_eps, config.hc_sinkhorn_iters
        self._fast = has_kernel(weights.empty(0, count, config.hidden_size))
        if self._fast:
            # Two 16-bit terms keep most of float32's precision, and the streams need not be widened.
            high = self._weight.to(weights.dtype)
            self._weight = torch.cat([high, (self._weight - high).to(weights.dtype)])

    def __call__(self, streams: Tensor, result: Tensor) -> tuple[Tensor, Tensor]:
        """Mix a block's result into the streams, in place. Gives the next input, and each stream's share in it."""
        if self._fast:
            products = torch.mm(streams.flatten(1), self._weight.t(), out_dtype=torch.float32)
        else:
            products = F.linear(streams.flatten(1).float(), self._weight)
        return mix_streams(streams, result, products.unflatten(1, (-1, len(self._bias))), self._bias, *self._settings)
