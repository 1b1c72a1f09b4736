"""Gemma 2: soft caps, a window on alternate layers, and a norm on both sides of each block."""

from dataclasses import replace
from typing import Any, ClassVar

from engine.attention.backend import AttentionSpec
from engine.layers.decoder import Layer
from engine.layers.mlp import MLP
from engine.layers.norm import RMSNorm
from engine.layers.weights import Weights
from engine.models.llama import Llama, Windows


class Gemma2(Llama):
    not_applied: ClassVar[tuple[str, ...]] = ()
    overflows_float16 = True
    sizes = ("query_pre_attn_scalar",)
    not_negative = ("attn_logit_softcapping",)
    norm_offset = 1.0
    scales_embedding = True
    windows = Windows.BY_LAYER_TYPE

    def __init__(self, config: Any, weights: Weights, max_length: int) -> None:
        # The norm on a block's output runs in one kernel with the next norm, which may be the next layer's.
        self._output_norm: RMSNorm | None = None
        super().__init__(config, weights, max_length)
        self._final_norm.after(self._output_norm)
        self.logit_cap = config.final_logit_softcapping

    def layer(self, weights: Weights, index: int) -> Layer:
        config = self.config
        mlp = MLP.gated(weights / "mlp", config.hidden_size, config.intermediate_size, config.hidden_activation)
        first = self.norm(weights / "input_layernorm").after(self._output_norm)
        second = self.norm(weights / "pre_feedforward_layernorm").after(self.norm(weights / "post_attention_layernorm"))
        self._output_norm = self.norm(weights / "post_feedforward_layernorm")
        return Layer(first, self.attention(weights / "self_attn", index), second, mlp)

    def spec(self, index: int) -> AttentionSpec:
        scale, cap = self.config.query_pre_attn_scalar**-0.5, self.config.attn_logit_softcapping or 0.0
        return replace(super().spec(index), scale=scale, soft_cap=cap)
