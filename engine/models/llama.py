"""Llama, and the models that differ from it in a detail."""

from enum import Enum, auto
from typing import Any, ClassVar

import torch
from torch import Tensor

from engine.attention.backend import AttentionSpec
from engine.attention.batch import Batch
from engine.layers.attention import Attention, HeadNorms, Projections
from engine.layers.decoder import Layer
from engine.layers.embedding import Embedding, embedding_and_head
from engine.layers.mlp import MLP, FeedForward
from engine.layers.norm import RMSNorm
from engine.layers.rope import rope_table
from engine.layers.weights import Weights
from engine.models.family import WINDOWS, Native


class Windows(Enum):
    """Which layers have the config's sliding_window."""

    NONE = auto()
    ALL = auto()
    BY_LAYER_TYPE = auto()


def window_by_layer_type(config: Any, index: int) -> int:
    return (config.sliding_window or 0) if config.layer_types[index] == "sliding_attention" else 0


def text_model(weights: Weights) -> Weights:
    """Where the layers are. Releases of transformers have put those of a model that also sees in several places."""
    nested = (
        "model.language_model.model",
        "model.language_model",
        "language_model.model.model",
        "language_model.model",
    )
    return weights.first_of(*nested, "language_model", "model", "")


def token_tables(config: Any, weights: Weights, scale: float) -> tuple[Embedding, Embedding]:
    """The embedding and the head."""
    places = text_model(weights) / "embed_tokens", weights.first_of("lm_head", "language_model.lm_head")
    shape = config.vocab_size, config.hidden_size
    return embedding_and_head(*places, *shape, tied=config.tie_word_embeddings, scale=scale)


class Llama(Native):
    not_applied: ClassVar[tuple[str, ...]] = WINDOWS
    norm_offset = 0.0
    scales_embedding = False
    may_bias_mlp = True
    normalises_heads = False
    windows = Windows.NONE

    def __init__(self, config: Any, weights: Weights, max_length: int) -> None:
        self.config = config
        self.head_size: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.ropes = self.rope_tables(max_length, weights.device)
        body = text_model(weights)
        self._tokens, self.head = token_tables(config, weights, self.embedding_scale())
        self.layers = [self.layer(body / f"layers.{index}", index) for index in range(config.num_hidden_layers)]
        self._final_norm = self.norm(body / "norm")

    def embed(self, batch: Batch) -> Tensor:
        return self._tokens(batch.token_ids)

    def finish(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        return self._final_norm(hidden, residual)

    def layer(self, weights: Weights, index: int) -> Layer:
        return Layer(
            self.norm(weights / "input_layernorm"),
            self.attention(weights / "self_attn", index),
            self.norm(weights / "post_attention_layernorm"),
            self.feed_forward(weights, index),
        )

    def feed_forward(self, layer: Weights, index: int) -> FeedForward:
        config = self.config
        bias = self.may_bias_mlp and config.mlp_bias
        return MLP.gated(layer / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act, bias=bias)

    def attention(self, weights: Weights, index: int) -> Attention:
        bias, out_bias = self.biases()
        return Attention(
            Projections.under(weights),
            self.config.hidden_size,
            self.spec(index),
            bias=bias,
            out_bias=out_bias,
            rope=self.ropes[index],
            norms=self.head_norms(weights),
        )

    def embedding_scale(self) -> float:
        return self.config.hidden_size**0.5 if self.scales_embedding else 1

    def rope_tables(self, length: int, device: torch.device) -> list[Tensor]:
        """Each layer's."""
        return [rope_table(self.config.rope_parameters, self.head_size, length, device)] * self.config.num_hidden_layers

    def norm(self, weights: Weights, size: int | None = None) -> RMSNorm:
        return RMSNorm(weights, size or self.config.hidden_size, self.config.rms_norm_eps, offset=self.norm_offset)

    def spec(self, index: int) -> AttentionSpec:
        heads = self.config.num_attention_heads, self.config.num_key_value_heads
        return AttentionSpec(*heads, self.head_size, self.head_size**-0.5, self.window(index))

    def window(self, index: int) -> int:
        if self.windows is Windows.BY_LAYER_TYPE:
            return window_by_layer_type(self.config, index)
        return (self.config.sliding_window or 0) if self.windows is Windows.ALL else 0

    def biases(self) -> tuple[bool, bool]:
        """Of the query, key and value projections, and of the output projection."""
        return self.config.attention_bias, self.config.attention_bias

    def head_norms(self, weights: Weights) -> HeadNorms:
        names = ("q_norm", "k_norm") if self.normalises_heads else ()
        return HeadNorms(*(self.norm(weights / name, self.head_size) for name in names))


class Mistral(Llama):
    not_applied: ClassVar[tuple[str, ...]] = ("attention_chunk_size",)
    may_bias_mlp = False
    windows = Windows.ALL

    def biases(self) -> tuple[bool, bool]:
        return False, False


class Ministral(Mistral):
    not_applied = ()
    windows = Windows.BY_LAYER_TYPE


class Qwen2(Llama):
    not_applied = ()
    may_bias_mlp = False
    windows = Windows.BY_LAYER_TYPE

    def biases(self) -> tuple[bool, bool]:
        return True, False


class Qwen3(Llama):
    not_applied = ()
    may_bias_mlp = False
    normalises_heads = True
    windows = Windows.BY_LAYER_TYPE
