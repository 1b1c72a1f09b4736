"""Gemma 4's text model, whose last layers read earlier layers' KV."""

from dataclasses import replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

from engine.attention.backend import AttentionSpec
from engine.attention.batch import Batch
from engine.checkpoints.config_file import check
from engine.errors import ModelError
from engine.layers import linear
from engine.layers.attention import Attention, HeadNorms, Projections
from engine.layers.decoder import Layer
from engine.layers.embedding import SplitTable
from engine.layers.formats.loading import Projection
from engine.layers.mlp import MLP, activation
from engine.layers.norm import RMSNorm
from engine.layers.rope import rope_table
from engine.layers.weights import Weights
from engine.models.family import Native
from engine.models.gemma3 import check_rope_by_layer_type
from engine.models.gemma4_moe import MLPAndExperts
from engine.models.llama import text_model, token_tables, window_by_layer_type


class PerLayerInput:
    """What a layer adds from its own embedding of the token. Each works out its slice, so trimmed rows cost nothing."""

    def __init__(self, config: Any, body: Weights, index: int) -> None:
        hidden, size, layer = config.hidden_size, config.hidden_size_per_layer_input, body / f"layers.{index}"
        ours, total = range(index * size, (index + 1) * size), config.num_hidden_layers * size
        if config.vocab_size_per_layer_input < config.vocab_size:
            raise ModelError("config.json has a vocab_size_per_layer_input below vocab_size, which is not supported.")
        self._table = SplitTable(body / "embed_tokens_per_layer", config.vocab_size_per_layer_input, total, ours)
        self._table_scale = torch.tensor(size**0.5, dtype=body.dtype).item()
        context = Projection(body / "per_layer_model_projection", total, ours)
        self._context = linear.split_by_output([context], hidden, bias=False)
        self._context_scale = hidden**-0.5
        self._context_norm = RMSNorm(body / "per_layer_projection_norm", size, config.rms_norm_eps)
        self._gate = linear.whole(layer / "per_layer_input_gate", hidden, size)
        self._activation = activation(config.hidden_activation)
        self._out = linear.whole(layer / "per_layer_projection", size, hidden)
        self._out_norm = RMSNorm(layer / "post_per_layer_input_norm", hidden, config.rms_norm_eps)

    def __call__(self, hidden: Tensor, batch: Batch) -> Tensor:
        context = self._context_norm(self._context(batch.embedded) * self._context_scale)
        mixed = (context + self._table(batch.token_ids) * self._table_scale) * 0.5**0.5
        return self._out_norm(self._out(self._activation(self._gate(hidden)) * mixed))


class Gemma4Layer(Layer):
    def __init__(self, config: Any, body: Weights, index: int, attention: Attention, *, own_input: bool) -> None:
        weights, size = body / f"layers.{index}", config.hidden_size
        inner = config.intermediate_size * (2 if config.use_double_wide_mlp and not attention.owns_cache else 1)
        mlp = MLP.gated(weights / "mlp", size, inner, config.hidden_activation)
        names = ("input", "post_attention", "pre_feedforward", "post_feedforward")
        first, attended, second, last = (RMSNorm(weights / f"{n}_layernorm", size, config.rms_norm_eps) for n in names)
        super().__init__(first, attention, second.after(attended), mlp)
        self._output_norm = last
        if getattr(config, "enable_moe_block", False):
            self.mlp_norm = RMSNorm(None, size, config.rms_norm_eps).after(attended)
            self.mlp = MLPAndExperts(config, weights, mlp)
        self._per_layer = PerLayerInput(config, body, index) if own_input else None
        self._scalar = weights.read("layer_scalar", 1)

    def after_attention(self, attended: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        # The first layer's residual is `batch.embedded`, which later layers must find unchanged.
        residual = residual.clone() if residual is batch.embedded else residual
        hidden = self._output_norm(self.mlp(self.mlp_norm(attended, residual))).add_(residual)
        if self._per_layer:
            hidden += self._per_layer(hidden, batch)
        return hidden.mul_(self._scalar), None


class Gemma4(Native):
    not_negative = ("num_kv_shared_layers",)
    may_vary = frozenset({"head_dim", "num_key_value_heads"})
    may_have_layer_inputs = True

    @classmethod
    def check(cls, whole: Any) -> None:
        super().check(whole)
        check_rope_by_layer_type(config := whole.get_text_config())
        if getattr(config, "enable_moe_block", False):
            for name in ("num_experts", "top_k_experts", "moe_intermediate_size"):
                check.integer(name, getattr(config, name), 1)

    def __init__(self, config: Any, weights: Weights, max_length: int) -> None:
        body, own_input = text_model(weights), bool(self.may_have_layer_inputs and config.hidden_size_per_layer_input)
        self._tokens, self.head = token_tables(config, weights, config.hidden_size**0.5)
        self._final_norm = RMSNorm(body / "norm", config.hidden_size, config.rms_norm_eps)
        self.logit_cap = config.final_logit_softcapping

        rope = cache(lambda kind, size: rope_table(config.rope_parameters[kind], size, max_length, weights.device))
        owners: dict[str, tuple[AttentionSpec, Attention]] = {}
        layers = []
        for index, kind in enumerate(config.layer_types):
            spec = _spec(config, index)
            shares = index >= config.num_hidden_layers - config.num_kv_shared_layers
            owned, owner = owners.get(kind, (None, None))
            if shares and owned != spec:
                raise ModelError(
                    f"config.json has layer {index} share KV, but no earlier {kind} layer owns any of that shape."
                )
            place = body / f"layers.{index}.self_attn"
            attention = _attention(config, place, spec, rope(kind, spec.head_size), owner if shares else None)
            if not shares:
                owners[kind] = spec, attention
            layers.append(Gemma4Layer(config, body, index, attention, own_input=own_input))
        self.layers = layers

    def embed(self, batch: Batch) -> Tensor:
        return self._tokens(batch.token_ids)

    def finish(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        return self._final_norm(hidden, residual)


class Gemma4Unified(Gemma4):
    may_have_layer_inputs = False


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
    # Published models store these for the layers that share KV too.
    for name in ("k_proj", "v_proj", "k_norm") if owner else ():
        (weights / name).skip()
    places = [weights / "q_norm"] if owner else [weights / "q_norm", weights / "k_norm", None]
    norms = HeadNorms(*(RMSNorm(place, spec.head_size, config.rms_norm_eps) for place in places))
    projections = Projections.under(
        weights, value="k_proj" if config.attention_k_eq_v and not spec.window else "v_proj"
    )
    bias = config.attention_bias
    return Attention(
        projections, config.hidden_size, spec, bias=bias, out_bias=bias, rope=rope, norms=norms, kv_from=owner
    )
