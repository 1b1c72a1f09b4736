"""DeepSeek-V4.1's text model."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from engine.attention.batch import Batch
from engine.attention.kv_cache import Cache
from engine.errors import ConfigError, option
from engine.layers.compressed_attention import CANDIDATES, CompressedAttention, Rotary
from engine.layers.decoder import Layer
from engine.layers.embedding import embedding_and_head
from engine.layers.engram import Engram, History
from engine.layers.expert_places import stored_experts
from engine.layers.experts import Experts, Mixture, Router
from engine.layers.mlp import MLP
from engine.layers.norm import RMSNorm
from engine.layers.rope import rope_frequencies
from engine.layers.streams import HyperConnection
from engine.layers.weights import Weights
from engine.models.deepseek_config import DeepseekConfig, DeepseekTextConfig
from engine.models.family import Native
from engine.models.token_classes import token_classes
from engine.native.experts import Routing
from engine.native.streams import collapse

# Only images go through these, but for the last: the draft layers of speculative decoding.
_SKIPPED = ("vision.", "aligner.", "image_start", "image_end", "image_newline", "mtp.")
_SHARES = "shares"


class DeepseekLayer(Layer):
    """Between layers, `residual` holds the streams, and `hidden` what they collapse to."""

    def __init__(self, config: Any, weights: Weights, attention: CompressedAttention, engram: Engram | None) -> None:
        norms = [RMSNorm(weights / name, config.hidden_size, config.rms_norm_eps) for name in ("attn_norm", "ffn_norm")]
        super().__init__(norms[0], attention, norms[1], _experts(config, weights / "ffn"))
        self._connections = [HyperConnection(config, weights, name) for name in ("hc_attn", "hc_ffn")]
        self._engram, self._streams = engram, config.hc_mult

    def before_attention(self, hidden: Tensor, residual: Tensor | None, batch: Batch) -> tuple[Tensor, Tensor]:
        streams = hidden[:, None].repeat(1, self._streams, 1) if residual is None else residual
        if self._engram:
            self._engram.add(streams, batch)
            hidden = streams[:, 0] if residual is None else collapse(streams, batch.memo[_SHARES])
        return self.attention_norm(hidden), streams

    def after_attention(self, attended: Tensor, residual: Tensor, batch: Batch) -> tuple[Tensor, Tensor | None]:
        hidden, _ = self._connections[0](residual, attended)
        hidden, batch.memo[_SHARES] = self._connections[1](residual, self.mlp(self.mlp_norm(hidden)))
        return hidden, residual


def _experts(config: Any, weights: Weights) -> Mixture:
    count, shared, limit = config.n_routed_experts, weights / "shared_experts", config.swiglu_limit
    shape = config.hidden_size, config.moe_intermediate_size, config.hidden_act
    routing = Routing(
        count, config.num_experts_per_tok, "sqrt_softplus", config.norm_topk_prob, config.routed_scaling_factor
    )
    weights.checkpoint.skip(weights.prefix + "gate.bias_vl")  # For the tokens of images.
    return Mixture(
        Router(weights / "gate", config.hidden_size, routing, bias="bias", wide=True),
        Experts(stored_experts(weights / "experts", count), *shape, limit=limit),
        MLP([shared / "w1", shared / "w3"], shared / "w2", *shape, bias=False, limit=limit),
    )


class Deepseek(Native):
    config_class: ClassVar[Any] = DeepseekTextConfig
    cpu_replays = False
    varies_with_batch = "its indexer, compressor and hyper-connections add in an order that follows a step's shape"

    @classmethod
    def reads_tokenizer(cls, config: Any) -> bool:
        """Engram hashes the texts of tokens."""
        return bool(config.engram_layer_ids)

    def __init__(self, config: Any, weights: Weights, max_length: int) -> None:
        if (backend := weights.runtime.backend.name) != "native":
            raise ConfigError(
                f"This model needs sparse attention, which the {backend} backend lacks. "
                f"Use {option('attention_backend', 'native')}."
            )
        for prefix in _SKIPPED:
            weights.checkpoint.skip(prefix)
        engrams = [index for index in config.engram_layer_ids if index < config.num_hidden_layers]
        self._history = History(config, weights, token_classes(config, weights)) if engrams else None
        shape = config.vocab_size, config.hidden_size
        self._tokens, self.head = embedding_and_head(weights / "embed", weights / "head", *shape, tied=False)
        plain = _rotary(config, {"rope_type": "default", "rope_theta": config.rope_theta}, weights.device)
        stretched = _rotary(config, config.rope_parameters | {"rope_theta": config.compress_rope_theta}, weights.device)
        layers, compressor = [], None
        for index in range(config.num_hidden_layers):
            layer, rotary = weights / f"layers.{index}", stretched if config.compress_ratios[index] else plain
            attention = CompressedAttention(config, layer / "attn", index, rotary, compressor)
            compressor = attention.compressor or compressor
            engram = (
                Engram(config, layer / "engram", index, self._history) if self._history and index in engrams else None
            )
            layers.append(DeepseekLayer(config, layer, attention, engram))
        self.layers = layers
        self._final_norm = RMSNorm(weights / "norm", config.hidden_size, config.rms_norm_eps)
        if 0 <= config.candidate_source_layer_id < self.split:
            self.carried = (CANDIDATES,)

    @property
    def caches(self) -> list[Cache]:
        return super().caches + ([self._history.cache] if self._history else [])

    def embed(self, batch: Batch) -> Tensor:
        if self._history:
            self._history.write(batch)
        return self._tokens(batch.token_ids)

    def finish(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        return self._final_norm(hidden)


class DeepseekWithVision(Deepseek):
    config_class = DeepseekConfig


def _rotary(config: Any, rope: dict[str, Any], device: torch.device) -> Rotary:
    """This model's YaRN slows pairs down, and leaves their length alone."""
    frequencies, _ = rope_frequencies(rope, config.qk_rope_head_dim)
    return Rotary(frequencies.to(device), config.kv_rounding)
