"""OPT. The 350m form has narrower embeddings than layers, and normalises after each block."""

from typing import Any

from torch import Tensor

from engine.attention.backend import AttentionSpec
from engine.attention.batch import Batch
from engine.layers import linear
from engine.layers.attention import Attention, Projections
from engine.layers.decoder import Layer
from engine.layers.embedding import Table, embedding_and_head
from engine.layers.mlp import MLP
from engine.layers.norm import LayerNorm
from engine.layers.weights import Weights
from engine.models.family import WINDOWS, Native

_POSITION_OFFSET = 2


class PostNormLayer(Layer):
    def before_attention(self, hidden: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        return hidden, hidden

    def after_attention(self, attended: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        hidden = self.attention_norm(attended, residual)
        return self.mlp_norm(self.mlp(hidden), hidden), None


class OPT(Native):
    not_applied = (*WINDOWS, "rope_parameters")
    not_negative = ("ffn_dim",)

    def __init__(self, config: Any, weights: Weights, max_length: int) -> None:
        body, size, narrow = (
            weights.first_of("model.decoder", "decoder"),
            config.hidden_size,
            config.word_embed_proj_dim,
        )
        self._tokens, self.head = embedding_and_head(
            body / "embed_tokens", weights / "lm_head", config.vocab_size, narrow, tied=config.tie_word_embeddings
        )
        stored = config.max_position_embeddings + _POSITION_OFFSET
        used = range(_POSITION_OFFSET, _POSITION_OFFSET + max_length)
        self._positions = Table(body / "embed_positions", stored, size, rows=used)
        self._widen = linear.whole(body / "project_in", narrow, size) if narrow != size else None
        self._narrow = linear.whole(body / "project_out", size, narrow) if narrow != size else None
        self.layers = [_layer(config, body / f"layers.{index}") for index in range(config.num_hidden_layers)]
        has_final_norm = config.do_layer_norm_before and not config._remove_final_layer_norm
        if config._remove_final_layer_norm:
            (body / "final_layer_norm").skip()
        self._final_norm = _norm(config, body / "final_layer_norm") if has_final_norm else None

    def embed(self, batch: Batch) -> Tensor:
        tokens = self._tokens(batch.token_ids)
        return (self._widen(tokens) if self._widen else tokens) + self._positions(batch.positions)

    def finish(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        if self._final_norm:
            hidden = self._final_norm(hidden, residual)
        elif residual is not None:
            hidden = hidden + residual
        return self._narrow(hidden) if self._narrow else hidden


def _norm(config: Any, weights: Weights) -> LayerNorm:
    return LayerNorm(weights if config.layer_norm_elementwise_affine else None, config.hidden_size, 1e-5)


def _layer(config: Any, weights: Weights) -> Layer:
    size, heads, bias = config.hidden_size, config.num_attention_heads, config.enable_bias
    spec = AttentionSpec(heads, heads, size // heads, (size // heads) ** -0.5)
    return (Layer if config.do_layer_norm_before else PostNormLayer)(
        _norm(config, weights / "self_attn_layer_norm"),
        Attention(Projections.under(weights / "self_attn", out="out_proj"), size, spec, bias=bias, out_bias=bias),
        _norm(config, weights / "final_layer_norm"),
        MLP([weights / "fc1"], weights / "fc2", size, config.ffn_dim, config.activation_function, bias=bias),
    )
