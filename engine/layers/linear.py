"""How layers ask for their matrices, whole or split over ranks. They come in any format."""

from collections.abc import Sequence

from engine.layers.formats.loading import Projection, load_matrix
from engine.layers.formats.matrix import Matrix
from engine.layers.weights import Weights


def whole(weights: Weights, inputs: int, outputs: int) -> Matrix:
    return split_by_output([Projection(weights, outputs, range(outputs))], inputs, bias=False)


def split_by_output(
    parts: Sequence[Projection], inputs: int, *, bias: bool, padding: int = 0, transient: bool = False
) -> Matrix:
    """Several projections of one input as a single product, of which each rank computes its shares.

    `padding` adds outputs whose weights are zero. A `transient` product's result lasts until the model's next one.
    """
    matrix = load_matrix(parts, inputs, range(inputs), bias=bias, padding=padding, transient=transient)
    return _adaptable(matrix, parts, inputs, range(inputs))


def split_by_input(weights: Weights, inputs: int, outputs: int, share: range, *, bias: bool) -> Matrix:
    """Each rank multiplies its share of the inputs, and the ranks' results are summed."""
    parts, group = [Projection(weights, outputs, range(outputs))], weights.runtime.group
    matrix = load_matrix(parts, inputs, share, bias=bias and group.rank == 0)
    if bias:
        weights.checkpoint.skip(weights.prefix + "bias")  # The first rank adds it for all.
    matrix.summed_over = group
    return _adaptable(matrix, parts, inputs, share)


def _adaptable(matrix: Matrix, parts: Sequence[Projection], inputs: int, columns: range) -> Matrix:
    if not (adapters := parts[0].weights.adapters):
        return matrix
    shares = [part.weights.target("linear", inputs, part.outputs, part.share) for part in parts]
    return adapters.around(matrix, shares, columns)
