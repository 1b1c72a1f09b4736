"""Reads a rank's share of a matrix into the format that suits it and its device."""

from collections.abc import Sequence
from functools import reduce
from itertools import groupby
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from engine.layers.formats.arranging import Arrangement, gather
from engine.layers.formats.composite import Gathered, Joined
from engine.layers.formats.dense import DenseMatrix, OrderedMatrix
from engine.layers.formats.matrix import Matrix
from engine.layers.formats.narrow_cpu import cpu_matrix
from engine.layers.formats.narrow_cuda import cuda_matrix
from engine.layers.formats.packed import packed_matrix
from engine.layers.formats.quantised import BLOCK, Quantised
from engine.layers.formats.sources import Source, open_source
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
    """Neighbours that are kept in the same form are one product, and usually all are."""
    sources = [open_source(part.weights, part.outputs, inputs) for part in parts]
    runs = groupby(zip(parts, sources, strict=True), lambda pair: _form(pair[1], columns))
    joined: list[tuple[Matrix, range]] = []
    start, left = 0, len(parts)
    for form, pairs in runs:
        run = list(pairs)
        own, left = [part for part, _ in run], left - len(run)
        spare, alone = 0 if left else padding, len(run) == len(parts)
        if form is None:
            matrix = _load_dense(own, inputs, columns, spare, transient=transient and alone)
        else:
            quantised = gather([(source, part.share) for part, source in run if source], columns, form[-1], spare)
            matrix = _narrow(quantised, own[0].weights, transient=transient and alone)
        matrix.bias = F.pad(_load_bias(own), (0, spare)) if bias else None
        if form and not form[-1].moves_nothing:
            device = matrix.weight.device
            matrix = Gathered(matrix, form[-1].inputs.to(device), form[-1].places.to(device))
        stop = start + sum(len(part.share) for part in own) + spare
        joined.append((matrix, range(start, stop)))
        start = stop
    return Joined(joined) if len(joined) > 1 else joined[0][0]


def input_share(weights: Weights, outputs: int, inputs: int) -> range:
    """A rank's inputs, where it is free to choose: whole groups or whole blocks, if there are enough to go round."""
    source, ranks = open_source(weights, outputs, inputs), weights.runtime.group.size
    unit = next((unit for unit in (source.group, BLOCK) if unit * ranks <= inputs), 1) if source else 1
    units = weights.runtime.share(-(-inputs // unit))
    return range(inputs)[units.start * unit : units.stop * unit]


def _form(source: Source | None, columns: range) -> tuple[str, bool, Arrangement] | None:
    if source is None:
        return None
    arrangement = Arrangement.of(source.group_of[columns.start : columns.stop])
    return source.scheme.width, source.scheme.activations is None, arrangement


def _narrow(quantised: Quantised, weights: Weights, *, transient: bool) -> Matrix:
    if weights.device.type == "cpu":
        return cpu_matrix(quantised, weights.dtype, weights.runtime.arena, transient=transient)
    return cuda_matrix(quantised, weights.dtype, invariant=weights.runtime.invariant)


def _load_dense(parts: Sequence[Projection], inputs: int, columns: range, padding: int, *, transient: bool) -> Matrix:
    weights, sizes = parts[0].weights, [len(part.share) for part in parts]
    outputs, packed = sum(sizes) + padding, weights.device.type == "cpu"
    if packed:
        dtype = reduce(torch.promote_types, (part.weights.matrix_dtype for part in parts))
        matrix = weights.runtime.arena.empty(outputs + -outputs % PANEL, len(columns), dtype)
    else:
        matrix = weights.empty(outputs, len(columns))
    *shares, spare = matrix.split([*sizes, len(matrix) - sum(sizes)])
    spare.zero_()
    for part, out in zip(parts, shares, strict=True):
        part.weights.read("weight", part.outputs, inputs, rows=part.share, columns=columns, out=out)
    if packed:
        return packed_matrix(matrix, outputs, weights.dtype, weights.runtime.arena if transient else None)
    return OrderedMatrix(matrix) if weights.runtime.invariant else DenseMatrix(matrix)


def _load_bias(parts: Sequence[Projection]) -> Tensor:
    bias = torch.cat([part.weights.read("bias", part.outputs, rows=part.share) for part in parts])
    return bias.float() if bias.is_cpu else bias
