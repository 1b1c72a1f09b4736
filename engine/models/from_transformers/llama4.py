"""The two places in which Llama 4 goes around transformers' interfaces."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn


def adopt_experts_interface(model: nn.Module) -> None:
    """Its own block sends every token through every expert."""
    for block in _of_class(model, "Llama4TextMoe"):
        experts = block.experts
        vars(experts).update(is_transposed=True, has_bias=False, _apply_gate=partial(_gate, experts.act_fn))
        block.forward = partial(_mixture, block)


def scale_queries_by(model: nn.Module, positions: Callable[[], Tensor]) -> None:
    """Its layers without RoPE take a token's position from the length of transformers' cache."""
    for attention in _of_class(model, "Llama4TextAttention"):
        if attention.attn_temperature_tuning and not attention.use_rope:
            attention.attn_temperature_tuning = False
            attention.q_proj.register_forward_hook(partial(_scaled, attention, positions))


def _of_class(model: nn.Module, name: str) -> list[Any]:
    return [module for module in model.modules() if type(module).__name__ == name]


def _gate(activation: Callable[[Tensor], Tensor], both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return activation(gate) * up


def _mixture(block: Any, hidden: Tensor) -> tuple[Tensor, Tensor]:
    """A score scales the expert's input, so each choice is a row of its own."""
    x = hidden.flatten(0, -2)
    scores, logits = block.router(x)
    choices = logits.topk(block.top_k).indices
    scores = scores.gather(1, choices)
    routed = block.experts(x[:, None] * scores[..., None], choices, torch.ones_like(scores))
    return block.shared_expert(x) + routed.sum(1), logits


def _scaled(attention: Any, positions: Callable[[], Tensor], _module: nn.Module, _inputs: Any, query: Tensor) -> Tensor:
    steps = (positions() + 1) // attention.floor_scale
    scales: Tensor = 1 + attention.attn_scale * steps.float().log1p()
    return (query * scales[:, None, None]).to(query.dtype)
