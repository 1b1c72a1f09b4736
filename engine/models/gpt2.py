"""GPT-2."""

from dataclasses import replace
from typing import Any

from torch import Tensor

from engine.attention.backend import AttentionSpec
from engine.attention.batch import Batch
from engine.layers.attention import Attention, Projections
from engine.layers.decoder import Layer
from engine.layers.embedding import Table, embedding_and_head
from engine.layers.mlp import MLP
from engine.layers.norm import LayerNorm
from engine.layers.weights import Weights
from engine.models.family import WINDOWS, Native


class GPT2(Native):
    not_applied = (*WINDOWS, "rope_parameters")
    not_negative = ("n_inner", "layer_norm_epsilon")

    def __init__(self, config: Any, weights: Weights, max_length: int) -> None:
        body, shape = weights.first_of("transformer", ""), (config.vocab_size, config.n_embd)
        tied = config.tie_word_embeddings
        self._tokens, self.head = embedding_and_head(body / "wte", weights / "lm_head", *shape, tied=tied)
        self._positions = Table(body / "wpe", config.n_positions, config.n_embd, rows=range(max_length))
        blocks = replace(body, transposed=True)
        self.layers = [_layer(config, blocks / f"h.{index}", index) for index in range(config.n_layer)]
        self._final_norm = LayerNorm(body / "ln_f", config.n_embd, config.layer_norm_epsilon)

    def embed(self, batch: Batch) -> Tensor:
        return self._tokens(batch.token_ids) + self._positions(batch.positions)

    def finish(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        return self._final_norm(hidden, residual)


def _layer(config: Any, weights: Weights, index: int) -> Layer:
    size, head_size = config.n_embd, config.n_embd // config.n_head
    scale = head_size**-0.5 if config.scale_attn_weights else 1.0
    if config.scale_attn_by_inverse_layer_idx:
        scale /= index + 1
    projections = Projections._make([*(weights / "attn.c_attn").split(3), weights / "attn.c_proj"])
    spec = AttentionSpec(config.n_head, config.n_head, head_size, scale)
    inner = config.n_inner or 4 * size
    return Layer(
        LayerNorm(weights / "ln_1", size, config.layer_norm_epsilon),
        Attention(projections, size, spec, bias=True, out_bias=True),
        LayerNorm(weights / "ln_2", size, config.layer_norm_epsilon),
        MLP([weights / "mlp.c_fc"], weights / "mlp.c_proj", size, inner, config.activation_function, bias=True),
    )
