"""Gemma 4's dense text model, whose last layers read earlier layers' KV."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from engine.attention.backend import AttentionSpec
from engine.attention.batch import Batch
from engine.errors import ModelError
from engine.layers.attention import Attention, HeadNorms, Projections
from engine.layers.decoder import Decoder
from engine.layers.embedding import Embedding, SplitTable
from engine.layers.linear import Linear, Projection
from engine.layers.mlp import MLP, activation
from engine.layers.norm import RMSNorm
from engine.layers.rope import rope_table
from engine.layers.weights import Weights
from engine.models.gemma2 import GemmaLayer
from engine.models.llama import window_by_layer_type


class PerLayerInput:
    """What a layer adds from its own embedding of the token. Each works out its slice, so trimmed rows cost nothing."""

    def __init__(self, config: Any, body: Weights, index: int) -> None:
        hidden, size, layer = config.hidden_size, config.hidden_size_per_layer_input, body / f"layers.{index}"
        ours, total = range(index * size, (index + 1) * size), config.num_hidden_layers * size
        self._table = SplitTable(body / "embed_tokens_per_layer", config.vocab_size, total, ours)
        self._table_scale = torch.tensor(size**0.5, dtype=body.dtype).item()
        context = Projection(body / "per_layer_model_projection", total, ours)
        self._context = Linear.split_by_output([context], hidden, bias=False)
        self._context_scale = hidden**-0.5
        self._context_norm = RMSNorm(body / "per_layer_projection_norm", size, config.rms_norm_eps)
        self._gate = Linear.whole(layer / "per_layer_input_gate", hidden, size)
        self._activation = activation(config.hidden_activation)
        self._out = Linear.whole(layer / "per_layer_projection", size, hidden)
        self._out_norm = RMSNorm(layer / "post_per_layer_input_norm", hidden, config.rms_norm_eps)

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        context = self._context_norm(self._context(batch.embedded) * self._context_scale)
        mixed = (context + self._table(batch.token_ids) * self._table_scale) * 0.5**0.5
        return self._out_norm(self._out(self._activation(self._gate(hidden)) * mixed))


class Gemma4Layer(GemmaLayer):
    def __init__(self, config: Any, body: Weights, index: int, attention: Attention) -> None:
        weights, size = body / f"layers.{index}", config.hidden_size
        inner = config.intermediate_size * (2 if config.use_double_wide_mlp and not attention.owns_cache else 1)
        mlp = MLP.gated(weights / "mlp", size, inner, config.hidden_activation)
        super().__init__(weights, lambda place: RMSNorm(place, size, config.rms_norm_eps), attention, mlp)
        self._per_layer = PerLayerInput(config, body, index) if config.hidden_size_per_layer_input else None
        self._scalar = weights.read("layer_scalar", 1)

    def after_attention(self, attended: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        # The first layer's residual is `batch.embedded`, which later layers must find unchanged.
        residual = residual.clone() if residual is batch.embedded else residual
        hidden, _ = super().after_attention(attended, residual, batch)
        hidden += residual
        if self._per_layer:
            hidden += self._per_layer(hidden, batch)
        return hidden.mul_(self._scalar), None


class Gemma4(Decoder):
    def __init__(self, config: Any, weights: Weights, max_length: int) -> None:
        if config.enable_moe_block:
            raise ModelError("This Gemma 4 is a mixture of experts. Only the dense models are supported.")
        body, shape = weights.first_of("model.language_model", "model", ""), (config.vocab_size, config.hidden_size)
        self._tokens = Embedding(body / "embed_tokens", *shape, scale=config.hidden_size**0.5)
        self._final_norm = RMSNorm(body / "norm", config.hidden_size, config.rms_norm_eps)
        self.head = self._tokens if config.tie_word_embeddings else Embedding(weights / "lm_head", *shape)
        self.logit_cap = config.final_logit_softcapping

        ropes: dict[str, Tensor] = {}
        owners: dict[str, Attention] = {}
        layers = []
        for index, kind in enumerate(config.layer_types):
            spec = _spec(config, index)
            if kind not in ropes:
                ropes[kind] = rope_table(config.rope_parameters[kind], spec.head_size, max_length, weights.device)
            shares = index >= config.num_hidden_layers - config.num_kv_shared_layers
            if shares and kind not in owners:
                raise ModelError(f"config.json has layer {index} share KV, but no earlier {kind} layer owns any.")
            place = body / f"layers.{index}.self_attn"
            attention = _attention(config, place, spec, ropes[kind], owners[kind] if shares else None)
            if not shares:
                owners[kind] = attention
            layers.append(Gemma4Layer(config, body, index, attention))
        self.layers = layers

    def embed(self, batch: Batch) -> Tensor:
        return self._tokens(batch.token_ids)

    def finish(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        return self._final_norm(hidden, residual)


def _spec(config: Any, index: int) -> AttentionSpec:
    window = window_by_layer_type(config, index)
    # Later releases of transformers 5 replaced the `global_*` settings with overrides by layer.
    by_layer = "global_head_dim" not in vars(config)
    layer = config.per_layer_config[index] if by_layer else config
    spec = AttentionSpec(config.num_attention_heads, layer.num_key_value_heads, layer.head_dim, 1.0, window)
    if by_layer or window:
        return spec
    kv_heads = config.attention_k_eq_v and config.num_global_key_value_heads
    return replace(spec, kv_heads=kv_heads or spec.kv_heads, head_size=config.global_head_dim or spec.head_size)


def _attention(config: Any, weights: Weights, spec: AttentionSpec, rope: Tensor, owner: Attention | None) -> Attention:
    places = [weights / "q_norm"] if owner else [weights / "q_norm", weights / "k_norm", None]
    norms = HeadNorms(*(RMSNorm(place, spec.head_size, config.rms_norm_eps) for place in places))
    projections = Projections.under(
        weights, value="k_proj" if config.attention_k_eq_v and not spec.window else "v_proj"
    )
    bias = config.attention_bias
    return Attention(
        projections, config.hidden_size, spec, bias=bias, out_bias=bias, rope=rope, norms=norms, kv_from=owner
    )
