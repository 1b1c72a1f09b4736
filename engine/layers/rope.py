"""Tables of rotary position embeddings."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from engine.errors import ModelError

Parameters = Mapping[str, Any]


def _linear(frequencies: Tensor, rope: Parameters) -> tuple[Tensor, float]:
    return frequencies / rope["factor"], 1.0


def _proportional(frequencies: Tensor, rope: Parameters) -> tuple[Tensor, float]:
    """Only the fastest pairs turn."""
    turning = torch.arange(len(frequencies)) < int(rope.get("partial_rotary_factor", 1.0) * len(frequencies))
    return frequencies * turning / rope.get("factor", 1.0), 1.0


def _blend(frequencies: Tensor, factor: float, slowed: Tensor) -> Tensor:
    """Slow each pair down by `factor`, to the degree given."""
    return torch.lerp(frequencies, frequencies / factor, slowed.clamp(0, 1))


def _llama3(frequencies: Tensor, rope: Parameters) -> tuple[Tensor, float]:
    turns = frequencies * rope["original_max_position_embeddings"] / (2 * math.pi)
    low, high = rope["low_freq_factor"], rope["high_freq_factor"]
    return _blend(frequencies, rope["factor"], (high - turns) / max(high - low, 1e-9)), 1.0


def _yarn(frequencies: Tensor, rope: Parameters) -> tuple[Tensor, float]:
    pairs, factor = len(frequencies), rope["factor"]

    def pair_making(turns: float) -> float:
        return pairs * math.log(rope["original_max_position_embeddings"] / (2 * math.pi * turns), rope["rope_theta"])

    def magnitude(weight: float) -> float:
        return 1 + 0.1 * weight * math.log(max(factor, 1))

    first, last = pair_making(rope.get("beta_fast") or 32), pair_making(rope.get("beta_slow") or 1)
    if rope.get("truncate", True):
        first, last = math.floor(first), math.ceil(last)
    first, last = max(first, 0), min(last, 2 * pairs - 1)
    scale = rope.get("attention_factor")
    if scale is None:
        weighted = rope.get("mscale") and rope.get("mscale_all_dim")
        scale = magnitude(rope["mscale"]) / magnitude(rope["mscale_all_dim"]) if weighted else magnitude(1)
    return _blend(frequencies, factor, (torch.arange(pairs) - first) / (last - first or 0.001)), scale


_TYPES: dict[str, Callable[[Tensor, Parameters], tuple[Tensor, float]]] = {
    "default": lambda frequencies, _: (frequencies, 1.0),
    # It departs from the default only past max_position_embeddings, where the context ends.
    "dynamic": lambda frequencies, _: (frequencies, 1.0),
    "linear": _linear,
    "llama3": _llama3,
    "yarn": _yarn,
    "proportional": _proportional,
}


def rope_table(rope: Parameters, head_size: int, length: int, device: torch.device) -> Tensor:
    """[length, head_size] in float32: the cosines of a position, then its sines."""
    frequencies, scale = rope_frequencies(rope, head_size)
    angles = torch.outer(torch.arange(length, dtype=torch.float32, device=device), frequencies.to(device))
    return torch.cat([angles.cos(), angles.sin()], dim=1).mul_(scale)


def rope_frequencies(rope: Parameters, head_size: int) -> tuple[Tensor, float]:
    """How far each pair turns from one position to the next, and the factor on its length."""
    kind = rope["rope_type"]
    if kind not in _TYPES:
        raise ModelError(f"The RoPE type {kind!r} is not supported. These are: {', '.join(_TYPES)}.")
    if kind != "proportional" and rope.get("partial_rotary_factor", 1.0) != 1:
        raise ModelError(f"partial_rotary_factor is supported only with the RoPE type 'proportional', not {kind!r}.")
    try:
        base = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_size, 2, dtype=torch.float32) / head_size)
        return _TYPES[kind](base, rope)
    except (KeyError, TypeError) as error:
        raise ModelError(f"config.json has incomplete {kind} RoPE settings, {dict(rope)}: {error}.") from None
