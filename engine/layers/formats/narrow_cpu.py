"""Lays quantised matrices out for the CPU."""

import torch
from torch import Tensor

from engine.layers.arena import Arena
from engine.layers.formats.matrix import Matrix
from engine.layers.formats.packed import NarrowLinear, pack
from engine.layers.formats.quantised import Quantised
from engine.native import ops


def cpu_matrix(quantised: Quantised, dtype: torch.dtype, arena: Arena, *, transient: bool) -> Matrix:
    """A `transient` product's result lasts until the next one."""
    codes, scales, zeros = quantised.codes.view(torch.uint8), quantised.scales, quantised.zeros
    if quantised.bits == 4:
        low, high = codes.unflatten(1, (-1, 2, 4)).unbind(2)
        codes = low.add(high, alpha=16).flatten(1)
    scale_type = scales.dtype if scales.dtype in (torch.float16, torch.bfloat16) else torch.float32
    narrow = ops.Narrow(
        pack(_padded(codes, torch.uint8, arena).view(torch.int32)),
        quantised.code,
        pack(_padded(scales, scale_type, arena)),
        None if zeros is None else pack(_padded(zeros, torch.bfloat16, arena)),
    )
    # Elsewhere it would gain nothing.
    rounds_inputs = quantised.rounds_inputs and quantised.code in ("int8", "int4") and zeros is None
    matrix = NarrowLinear(narrow, range(len(codes)), dtype, rounds_inputs=rounds_inputs)
    matrix.arena = arena if transient else None
    return matrix


def _padded(table: Tensor, dtype: torch.dtype, arena: Arena) -> Tensor:
    rows, columns = table.shape
    padded = arena.empty(rows + -rows % ops.PANEL, columns, dtype)
    padded[:rows], padded[rows:] = table, 0
    return padded
