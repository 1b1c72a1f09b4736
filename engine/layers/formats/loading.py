"""Reads a rank's share of a matrix into the format that suits it and its device."""

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import torch
from torch import Tensor

from engine.layers.formats.dense import DenseMatrix
from engine.layers.formats.matrix import Matrix
from engine.layers.formats.packed import packed_matrix
from engine.layers.weights import Weights
from engine.native.ops import PANEL


class Projection(NamedTuple):
    weights: Weights
    outputs: int
    share: range
    """The outputs that this rank computes."""


def load_matrix(
    parts: Sequence[Projection], inputs: int, columns: range, *, bias: bool, padding: int = 0, transient: bool = False
) -> Matrix:
    weights, sizes = parts[0].weights, [len(part.share) for part in parts]
    outputs, packed = sum(sizes) + padding, weights.device.type == "cpu"
    if packed:
        dtype = reduce(torch.promote_types, (part.weights.matrix_dtype for part in parts))
        matrix = weights.arena.empty(outputs + -outputs % PANEL, len(columns), dtype)
    else:
        matrix = weights.empty(outputs, len(columns))
    *shares, spare = matrix.split([*sizes, len(matrix) - sum(sizes)])
    spare.zero_()
    for part, out in zip(parts, shares, strict=True):
        part.weights.read("weight", part.outputs, inputs, rows=part.share, columns=columns, out=out)
    loaded = (
        packed_matrix(matrix, outputs, weights.dtype, weights.arena if transient else None)
        if packed
        else DenseMatrix(matrix)
    )
    loaded.bias = _load_bias(parts) if bias else None
    return loaded


def _load_bias(parts: Sequence[Projection]) -> Tensor:
    bias = torch.cat([part.weights.read("bias", part.outputs, rows=part.share) for part in parts])
    return bias.float() if bias.is_cpu else bias
