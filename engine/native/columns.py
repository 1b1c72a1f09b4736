"""Small operators that torch has too. On a GPU its own would stall a decode step. They follow the rules of `ops`."""

from torch import Tensor

from engine.native.ops import _native, activation


def pick_columns(x: Tensor, columns: Tensor) -> Tensor:
    """`x[:, columns]`, for int32 columns."""
    return _native.pick_columns(x, columns) if x.is_cuda else x.index_select(1, columns)


def gate_heads(x: Tensor, gates: Tensor) -> None:
    """Multiply `x[rows, heads, size]` in place by the sigmoid of the second half of `gates[rows, heads, 2 * size]`."""
    if x.is_cuda:
        _native.gate_heads(x, gates)
    else:
        x.mul_(activation(gates[..., x.shape[2] :], "sigmoid"))
