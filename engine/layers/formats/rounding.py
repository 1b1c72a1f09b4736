"""Rounds ordinary weights to 8 or 4 bits, with no calibration data.

Every device gives the same bits. So sums are exact, whatever their order, and nothing is divided by a constant, which
CUDA alone would turn into a product.
"""

import torch
from torch import Tensor

from engine.layers.checkpoint import Width
from engine.layers.formats.quantised import BLOCK, Quantised

# Weights rounded at once: what stays in a CPU's cache, and what keeps a GPU busy.
_AT_ONCE = {"cpu": 2**18, "cuda": 2**24}
# The steps from zero at which 4 bits try a group's largest weight. Past 8 it is clipped, so that the rest gain.
_INT4_PEAKS = (7.0, 7.5, 8.0, 8.5)


def round_weights(weight: Tensor, scheme: Width) -> Quantised:
    """`weight` is [outputs, inputs], with inputs in multiples of BLOCK. Each row is rounded on its own."""
    outputs, inputs = weight.shape
    rounded, group = {
        "fp8": (_fp8, inputs),
        "int8": (_int8, BLOCK if inputs % (2 * BLOCK) else 2 * BLOCK),
        "int4": (_int4, BLOCK),
    }[scheme]
    fp8 = scheme == "fp8"
    codes = weight.new_empty((outputs, inputs), dtype=torch.float8_e4m3fn if fp8 else torch.uint8)
    scales = weight.new_empty((outputs, inputs // group), dtype=torch.float32 if fp8 else torch.bfloat16)
    step = max(1, _AT_ONCE[weight.device.type] // inputs)
    for start in range(0, outputs, step):
        rows = slice(start, start + step)
        values, factors = rounded(weight[rows].float().unflatten(1, (-1, group)))
        codes[rows], scales[rows] = values.flatten(1), factors.flatten(1)
    return Quantised(codes, scales, None, bits=4 if scheme == "int4" else 8, rounds_inputs=True)


def _fp8(groups: Tensor) -> tuple[Tensor, Tensor]:
    largest = torch.finfo(torch.float8_e4m3fn).max
    scales = groups.abs().amax(-1, keepdim=True) * (1 / largest)
    return (groups / _nonzero(scales)).clamp_(-largest, largest), scales


def _int8(groups: Tensor) -> tuple[Tensor, Tensor]:
    return _integers(groups, groups.abs().amax(-1, keepdim=True) * (1 / 127), centre=128)


def _int4(groups: Tensor) -> tuple[Tensor, Tensor]:
    """Of a few roundings, each with its least-squares scale, a group takes the one with the least error."""
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    peak = torch.where(high > -low, high, low)
    unit = groups / _nonzero(-peak)  # The largest weight goes to the negative side, which has one code more.
    best_fit = best_scale = torch.zeros_like(peak)
    for steps in _INT4_PEAKS:
        codes = (unit * steps).round_().clamp_(-8, 7)
        overlap = (codes * unit).sum(-1, keepdim=True, dtype=torch.float64).float()
        scale = overlap / _nonzero(codes.square_().sum(-1, keepdim=True))
        fit = overlap * scale
        best_scale, best_fit = torch.where(fit > best_fit, scale, best_scale), torch.maximum(fit, best_fit)
    return _integers(groups, best_scale * -peak, centre=8)


def _integers(groups: Tensor, scales: Tensor, *, centre: int) -> tuple[Tensor, Tensor]:
    scales = scales.bfloat16().float()  # First, so that the codes make up for it.
    return (groups / _nonzero(scales)).round_().clamp_(-centre, centre - 1).add_(centre), scales


def _nonzero(divisor: Tensor) -> Tensor:
    return divisor.masked_fill(divisor == 0, 1)
