"""How layers ask for their matrices, whole or split over ranks. They come in any format."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.distributed.sharding import share
from engine.layers.formats.loading import Projection, load_matrix
from engine.layers.formats.matrix import Matrix
from engine.layers.weights import Weights


def whole(weights: Weights, inputs: int, outputs: int, *, bias: bool = False) -> Matrix:
    return split_by_output([Projection(weights, outputs, range(outputs))], inputs, bias=bias)


def split_by_output(
    parts: Sequence[Projection], inputs: int, *, bias: bool, padding: int = 0, transient: bool = False
) -> Matrix:
    """Several projections of one input as a single product, of which each rank computes its shares.

    `padding` adds outputs whose weights are zero. A `transient` product's result lasts until the model's next one.
    """
    matrix = load_matrix(parts, inputs, range(inputs), bias=bias, padding=padding, transient=transient)
    return _adaptable(matrix, parts, inputs, range(inputs))


def split_by_input(weights: Weights, inputs: int, outputs: int, ours: range, *, bias: bool) -> Matrix:
    """Each rank multiplies its share of the inputs, and the ranks' results are summed."""
    parts, group = [Projection(weights, outputs, range(outputs))], weights.runtime.group
    matrix = load_matrix(parts, inputs, ours, bias=bias and group.rank == 0)
    if bias:
        weights.checkpoint.skip(weights.prefix + "bias")  # The first rank adds it for all.
    matrix.summed_over = group
    return _adaptable(matrix, parts, inputs, ours)


class GatheredOutputs:
    """Whole projections of one input. Each rank computes its share of each, and all of them get every output."""

    def __init__(self, parts: Sequence[Projection], inputs: int, *, bias: bool) -> None:
        weights = parts[0].weights
        self._group = group = weights.runtime.group
        shares = [[share(part.outputs, rank, group.size) for part in parts] for rank in range(group.size)]
        widths = [sum(map(len, own)) for own in shares]
        ours = [part._replace(share=span) for part, span in zip(parts, shares[group.rank], strict=True)]
        self._matrix = split_by_output(ours, inputs, bias=bias, padding=widths[0] - widths[group.rank])
        self.nbytes = self._matrix.nbytes
        # Where each output lies among the gathered ones.
        columns = [
            torch.arange(len(own[index])) + rank * widths[0] + sum(map(len, own[:index]))
            for index in range(len(parts))
            for rank, own in enumerate(shares)
        ]
        self._columns = torch.cat(columns).to(weights.device)

    def __call__(self, x: Tensor) -> Tensor:
        gathered = self._group.all_gather(self._matrix(x).contiguous())
        return gathered.transpose(0, 1).flatten(1).index_select(1, self._columns)


def _adaptable(matrix: Matrix, parts: Sequence[Projection], inputs: int, columns: range) -> Matrix:
    if not (adapters := parts[0].weights.adapters):
        return matrix
    shares = [part.weights.target("linear", inputs, part.outputs, part.share) for part in parts]
    return adapters.around(matrix, shares, columns)
