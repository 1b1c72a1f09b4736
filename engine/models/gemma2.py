"""Gemma 2: soft caps, a window on alternate layers, and a norm on both sides of each block."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, ClassVar

from torch import Tensor

from engine.attention.backend import AttentionSpec
from engine.attention.batch import Batch
from engine.layers.attention import Attention
from engine.layers.decoder import Layer
from engine.layers.mlp import MLP
from engine.layers.norm import Norm
from engine.layers.weights import Weights
from engine.models.llama import Llama, window_by_layer_type


class GemmaLayer(Layer):
    def __init__(self, weights: Weights, norm: Callable[[Weights], Norm], attention: Attention, mlp: MLP) -> None:
        super().__init__(norm(weights / "input_layernorm"), attention, norm(weights / "pre_feedforward_layernorm"), mlp)
        self._attended_norm = norm(weights / "post_attention_layernorm")
        self._mlp_output_norm = norm(weights / "post_feedforward_layernorm")

    def after_attention(self, attended: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        hidden, summed = super().after_attention(self._attended_norm(attended), residual, batch)
        return self._mlp_output_norm(hidden), summed


class Gemma2(Llama):
    not_applied: ClassVar[tuple[str, ...]] = ()
    overflows_float16 = True
    sizes = ("query_pre_attn_scalar",)
    not_negative = ("attn_logit_softcapping",)
    norm_offset = 1.0
    scales_embedding = True

    def __init__(self, config: Any, weights: Weights, max_length: int) -> None:
        super().__init__(config, weights, max_length)
        self.logit_cap = config.final_logit_softcapping

    def layer(self, weights: Weights, index: int) -> Layer:
        config = self.config
        mlp = MLP.gated(weights / "mlp", config.hidden_size, config.intermediate_size, config.hidden_activation)
        return GemmaLayer(weights, self.norm, self.attention(weights / "self_attn", index), mlp)

    def spec(self, index: int) -> AttentionSpec:
        scale, cap = self.config.query_pre_attn_scalar**-0.5, self.config.attn_logit_softcapping or 0.0
        return replace(super().spec(index), scale=scale, soft_cap=cap)

    def window(self, index: int) -> int:
        return window_by_layer_type(self.config, index)
