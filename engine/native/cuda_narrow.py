"""The CUDA operators for quantised weights. csrc/cuda/narrow/kernels.h has the layout of a matrix."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from engine.native.experts import Gate, Groups, PairedGate
from engine.native.ops import ACTIVATIONS, Activation, _native

# `Code` and `kScaleRows` in csrc/cuda/narrow/kernels.h.
CODES = ("int4", "int8", "fp8", "fp4")
SCALE_ROWS = 8


class NarrowWeights(NamedTuple):
    """Products read these without waiting for earlier kernels, so let the device finish writing them first."""

    code: int
    """A place in CODES."""
    codes: Tensor
    """uint8 [outputs, bytes]."""
    scales: Tensor
    """[groups, outputs rounded up to SCALE_ROWS]. Their type is that of the products."""
    zeros: Tensor | None
    row_scales: Tensor


def arrange(codes: Tensor, bits: int) -> Tensor:
    """Codes of a byte each, [outputs, inputs], as the kernels read them."""
    outputs, inputs = codes.shape
    if bits == 8:
        return codes.view(outputs, inputs // 16, 2, 4, 2).transpose(2, 3).flatten(1)
    low, high = codes.view(outputs, inputs // 32, 2, 2, 8).unbind(3)
    return (low | high << 4).transpose(2, 3).flatten(1)


def widening_linear(
    x: Tensor, weights: NarrowWeights, bias: Tensor | None, gated: Activation | None = None, *, invariant: bool = False
) -> Tensor:
    """Like `ops.skinny_linear`, for any number of rows. A gated half has a multiple of SCALE_ROWS outputs.

    With `invariant`, a row's result does not depend on the other rows.
    """
    out: Tensor = _native.widening_linear(x, *weights, bias, ACTIVATIONS.index(gated) if gated else -1, invariant)
    return out


def grouped_widening_linear(
    x: Tensor,
    groups: Groups,
    weights: NarrowWeights,
    bias: Tensor | None,
    gate: Gate | PairedGate | None,
    *,
    invariant: bool = False,
) -> Tensor:
    """Its grouped form. Each expert, or each gated half of one, has a multiple of SCALE_ROWS outputs."""
    if isinstance(gate, PairedGate):
        gating = ACTIVATIONS.index("silu"), gate.limit, gate.alpha
    else:
        gating = (ACTIVATIONS.index(gate.activation), gate.limit, 0.0) if gate else (-1, math.inf, 0.0)
    out: Tensor = _native.grouped_widening_linear(x, *groups, *weights, bias, *gating, invariant)
    return out


def widen_matrix(weights: NarrowWeights) -> Tensor:
    """The plain [outputs, inputs] matrix."""
    out: Tensor = _native.widen_matrix(*weights)
    return out


def round_to_fp8(x: Tensor) -> tuple[Tensor, Tensor]:
    """16-bit rows as FP8 codes in a matrix's order, and float32 scales, [rows, 1]. A row with NaN has that scale."""
    codes, scales = x.new_empty(x.shape, dtype=torch.float8_e4m3fn), x.new_empty((len(x), 1), dtype=torch.float32)
    _native.round_to_fp8(x, codes, scales)
    return codes, scales
