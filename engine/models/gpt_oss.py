"""gpt-oss: attention with sinks, a window on alternate layers, and experts with biases and a gate of their own."""

import math
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.checkpoints.config_file import check
from engine.distributed.sharding import share_heads
from engine.layers.attention import Attention, Projections
from engine.layers.expert_places import fused_experts
from engine.layers.experts import Experts, Mixture, Router
from engine.layers.mlp import FeedForward
from engine.layers.weights import Weights
from engine.models.llama import Llama, Windows
from engine.native.experts import PairedGate, Routes, Routing

_ALPHA, _LIMIT = 1.702, 7.0  # The config class of an older transformers has neither.


class GptOssExperts(Experts):
    """An expert's gates and their partners alternate. Unless they are MXFP4, its matrices are stored inputs first."""

    def __init__(self, config: Any, weights: Weights) -> None:
        count, size, inner = config.num_local_experts, config.hidden_size, config.intermediate_size
        stored = replace(weights, transposed=True)
        super().__init__(fused_experts(stored / "gate_up_proj", stored / "down_proj", count), size, inner, "silu")
        self._up_bias = weights.read("gate_up_proj_bias", count, 2 * inner, rows=self.held)
        self._down_bias = weights.read("down_proj_bias", count, size, rows=self.held)
        self._paired = PairedGate(getattr(config, "swiglu_alpha", _ALPHA), getattr(config, "swiglu_limit", _LIMIT))

    def results(self, x: Tensor, routes: Routes) -> Tensor:
        up, down = self.matrices
        y = up.grouped_with_bias(x, routes.groups, self._up_bias, self._paired)
        return down.grouped_with_bias(y, routes.groups._replace(sources=None), self._down_bias, None)


class GptOss(Llama):
    not_applied = ()
    windows = Windows.BY_LAYER_TYPE
    sizes = ("num_local_experts", "intermediate_size")

    @classmethod
    def check(cls, whole: Any) -> None:
        super().check(whole)
        for name, default in (("swiglu_alpha", _ALPHA), ("swiglu_limit", _LIMIT)):
            check.number(name, getattr(whole, name, default), 0, math.inf, above=True)

    def attention(self, weights: Weights, index: int) -> Attention:
        spec, group, bias = self.spec(index), weights.runtime.group, self.config.attention_bias
        ours = share_heads(spec.heads, spec.kv_heads, group.rank, group.size).query
        spec = replace(spec, sinks=replace(weights, dtype=torch.float32).read("sinks", spec.heads, rows=ours))
        size, rope = self.config.hidden_size, self.ropes[index]
        return Attention(Projections.under(weights), size, spec, bias=bias, out_bias=bias, rope=rope)

    def feed_forward(self, layer: Weights, index: int) -> FeedForward:
        config = self.config
        routing = Routing(config.num_local_experts, config.num_experts_per_tok)
        router = Router(layer / "mlp.router", config.hidden_size, routing, biased_logits=True)
        return Mixture(router, GptOssExperts(config, layer / "mlp.experts"))
