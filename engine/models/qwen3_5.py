"""Qwen3.5's text model and Qwen3-Next: Gated DeltaNet in most layers, and attention with a gate in the rest."""

from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.checkpoints.config_file import check
from engine.layers import linear
from engine.layers.attention import Attention, AttentionBlock, HeadNorms, Projections
from engine.layers.decoder import Layer
from engine.layers.delta_net import MIXED, GatedDeltaNet
from engine.layers.expert_places import stored_experts
from engine.layers.experts import Experts, Mixture, Router
from engine.layers.mlp import MLP, FeedForward
from engine.layers.norm import RMSNorm
from engine.layers.rope import rope_table
from engine.layers.weights import Weights
from engine.models.llama import Llama
from engine.models.qwen3_moe import has_experts
from engine.native import ops
from engine.native.experts import Routing
from engine.native.recurrent import MAX_HEAD_SIZE, TAPS


class SharedExpert(MLP):
    def __init__(self, block: Weights, size: int, inner: int, act: str) -> None:
        own = block / "shared_expert"
        super().__init__([own / "gate_proj", own / "up_proj"], own / "down_proj", size, inner, act, bias=False)
        self._weight = linear.whole(block / "shared_expert_gate", size, 1)

    def own_part(self, x: Tensor) -> Tensor:
        return super().own_part(x).mul_(ops.activation(self._weight(x), "sigmoid"))


class Qwen35(Llama):
    layer_types = ("full_attention", "linear_attention")
    sizes: ClassVar[tuple[str, ...]] = ("linear_num_key_heads", "linear_num_value_heads")
    norm_offset = 1.0
    may_bias_mlp = False
    by_key_head = False

    @classmethod
    def check(cls, whole: Any) -> None:
        super().check(whole)
        config = whole.get_text_config()
        check.choice("hidden_act", config.hidden_act, ("silu",))
        check.integer("linear_conv_kernel_dim", config.linear_conv_kernel_dim, 1, TAPS)
        for name in ("linear_key_head_dim", "linear_value_head_dim"):
            check.integer(name, getattr(config, name), 1, MAX_HEAD_SIZE)
        if config.linear_num_value_heads % config.linear_num_key_heads:
            check.refuse("linear_num_value_heads", "a multiple of linear_num_key_heads", config.linear_num_value_heads)
        if "full_attention" not in config.layer_types:
            check.refuse("layer_types", "a list with some full_attention", config.layer_types)
        check.number("partial_rotary_factor", _rotary_part(config), 2 / config.head_dim, 1)
        if _turning(config) % 2:
            check.refuse("partial_rotary_factor", "an even part of head_dim", _rotary_part(config))

    def __init__(self, config: Any, weights: Weights, max_length: int) -> None:
        super().__init__(config, weights, max_length)
        if config.layer_types[-1] == "linear_attention":
            self.carried = (MIXED,)

    def layer(self, weights: Weights, index: int) -> Layer:
        block: AttentionBlock
        if self.config.layer_types[index] == "linear_attention":
            block = GatedDeltaNet(self.config, weights / "linear_attn", by_key_head=self.by_key_head)
        else:
            block = self.attention(weights / "self_attn", index)
        norms = [self.norm(weights / name) for name in ("input_layernorm", "post_attention_layernorm")]
        return Layer(norms[0], block, norms[1], self.feed_forward(weights, index))

    def attention(self, weights: Weights, index: int) -> Attention:
        """Only the start of a head turns, and RoPE's kernel pairs each half with the other. So the partners move.

        Queries and keys are reordered alike, which leaves their products as they were.
        """
        config, size, bias = self.config, self.head_size, self.config.attention_bias
        turning, still = torch.arange(size, device=weights.device).tensor_split([_turning(config)])
        order = torch.cat([turning.view(2, -1), still.view(2, len(still) // 2)], 1).flatten()
        norms = [RMSNorm(weights / name, size, config.rms_norm_eps, offset=1.0) for name in ("q_norm", "k_norm")]
        for norm in norms:
            assert norm.weight is not None
            norm.weight = norm.weight[order]
        return Attention(
            Projections.under(weights),
            config.hidden_size,
            self.spec(index),
            bias=bias,
            out_bias=bias,
            rope=self.ropes[index],
            norms=HeadNorms(*norms),
            gated_order=order,
        )

    def rope_tables(self, length: int, device: torch.device) -> list[Tensor]:
        """For text, the three axes of its RoPE all hold the token's position."""
        turning, rope = _turning(self.config), self.config.rope_parameters | {"partial_rotary_factor": 1.0}
        cos, sin = rope_table(rope, turning, length, device).chunk(2, 1)
        still = 0, (self.head_size - turning) // 2
        return [torch.cat([F.pad(cos, still, value=1.0), F.pad(sin, still)], 1)] * self.config.num_hidden_layers


class Qwen35Moe(Qwen35):
    sizes: ClassVar[tuple[str, ...]] = (*Qwen35.sizes, "moe_intermediate_size", "shared_expert_intermediate_size")

    def feed_forward(self, layer: Weights, index: int) -> FeedForward:
        return self.mixture(layer / "mlp", normalise=True)

    def mixture(self, block: Weights, *, normalise: bool) -> Mixture:
        config, size = self.config, self.config.hidden_size
        routing = Routing(config.num_experts, config.num_experts_per_tok, normalise=normalise)
        return Mixture(
            Router(block / "gate", size, routing),
            Experts(stored_experts(block / "experts", routing.experts), size, config.moe_intermediate_size, "silu"),
            SharedExpert(block, size, config.shared_expert_intermediate_size, "silu"),
        )


class Qwen3Next(Qwen35Moe):
    sizes = (*Qwen35Moe.sizes, "decoder_sparse_step")
    by_key_head = True

    def feed_forward(self, layer: Weights, index: int) -> FeedForward:
        if has_experts(self.config, index):
            return self.mixture(layer / "mlp", normalise=self.config.norm_topk_prob)
        return Llama.feed_forward(self, layer, index)


def _rotary_part(config: Any) -> float:
    part: float = config.rope_parameters.get("partial_rotary_factor", 1.0)
    return part


def _turning(config: Any) -> int:
    """How many of a head's numbers RoPE turns."""
    return int(config.head_dim * _rotary_part(config))
