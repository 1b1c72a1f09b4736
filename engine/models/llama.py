"""Llama, and the models that differ from it in a detail."""

from typing import Any

from torch import Tensor

from engine.attention.backend import AttentionSpec
from engine.attention.batch import Batch
from engine.layers.attention import Attention, HeadNorms, Projections
from engine.layers.decoder import Decoder, Layer
from engine.layers.embedding import Embedding
from engine.layers.mlp import MLP
from engine.layers.norm import RMSNorm
from engine.layers.rope import rope_table
from engine.layers.weights import Weights


def window_by_layer_type(config: Any, index: int) -> int:
    return (config.sliding_window or 0) if config.layer_types[index] == "sliding_attention" else 0


class Llama(Decoder):
    norm_offset = 0.0
    scales_embedding = False

    def __init__(self, config: Any, weights: Weights, max_length: int) -> None:
        self.config = config
        self.head_size: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
        self.rope = rope_table(config.rope_parameters, self.head_size, max_length, weights.device)
        body, shape = weights.first_of("model", ""), (config.vocab_size, config.hidden_size)
        scale = config.hidden_size**0.5 if self.scales_embedding else 1.0
        self._tokens = Embedding(body / "embed_tokens", *shape, scale=scale)
        self.layers = [self.layer(body / f"layers.{index}", index) for index in range(config.num_hidden_layers)]
        self._final_norm = self.norm(body / "norm")
        self.head = self._tokens if config.tie_word_embeddings else Embedding(weights / "lm_head", *shape)

    def embed(self, batch: Batch) -> Tensor:
        return self._tokens(batch.token_ids)

    def finish(self, hidden: Tensor, residual: Tensor | None) -> Tensor:
        return self._final_norm(hidden, residual)

    def layer(self, weights: Weights, index: int) -> Layer:
        config = self.config
        bias = getattr(config, "mlp_bias", False)
        return Layer(
            self.norm(weights / "input_layernorm"),
            self.attention(weights / "self_attn", index),
            self.norm(weights / "post_attention_layernorm"),
            MLP.gated(weights / "mlp", config.hidden_size, config.intermediate_size, config.hidden_act, bias=bias),
        )

    def attention(self, weights: Weights, index: int) -> Attention:
        bias, out_bias = self.biases()
        return Attention(
            Projections.under(weights),
            self.config.hidden_size,
            self.spec(index),
            bias=bias,
            out_bias=out_bias,
            rope=self.rope,
            norms=self.head_norms(weights),
        )

    def norm(self, weights: Weights, size: int | None = None) -> RMSNorm:
        return RMSNorm(weights, size or self.config.hidden_size, self.config.rms_norm_eps, offset=self.norm_offset)

    def spec(self, index: int) -> AttentionSpec:
        heads = self.config.num_attention_heads, self.config.num_key_value_heads
        return AttentionSpec(*heads, self.head_size, self.head_size**-0.5, self.window(index))

    def window(self, index: int) -> int:
        return 0

    def biases(self) -> tuple[bool, bool]:
        """Of the query, key and value projections, and of the output projection."""
        return self.config.attention_bias, self.config.attention_bias

    def head_norms(self, weights: Weights) -> HeadNorms:
        return HeadNorms()


class Mistral(Llama):
    def window(self, index: int) -> int:
        by_type = getattr(self.config, "layer_types", None)
        return window_by_layer_type(self.config, index) if by_type else self.config.sliding_window or 0

    def biases(self) -> tuple[bool, bool]:
        return False, False


class Qwen2(Llama):
    def window(self, index: int) -> int:
        return window_by_layer_type(self.config, index)

    def biases(self) -> tuple[bool, bool]:
        return True, False


class Qwen3(Llama):
    def window(self, index: int) -> int:
        return window_by_layer_type(self.config, index)

    def head_norms(self, weights: Weights) -> HeadNorms:
        return HeadNorms(self.norm(weights / "q_norm", self.head_size), self.norm(weights / "k_norm", self.head_size))
