"""The operator behind LoRA adapters. It follows the rules of `ops`."""

from collections.abc import Sequence

from torch import Tensor

from engine.native.ops import _native


def add_low_rank(
    y: Tensor,
    x: Tensor,
    slots: Tensor,
    down: Tensor,
    up: Tensor,
    ranks: Tensor,
    sizes: Sequence[int],
    *,
    invariant: bool = False,
) -> Tensor:
    """Add to each row of `y`, in place, the term of the adapter in that row's slot. A row with slot -1 gets none.

    The columns of `y` are up to three parts of these `sizes`. `down` is `[slots, parts, max_rank, inputs]`, `up` is
    `[slots, max_rank, outputs]`, and `ranks` is `[slots, parts]`. With `r = ranks[slot, part]`, a part gets its columns
    of `x[row] @ down[slot, part, :r].T @ up[slot, :r]`. Nothing else is read, so a NaN stays with its slot's rows.

    The launch depends on shapes alone. It is fastest where rows with the same slot are adjacent. On tensor cores, the
    first product is rounded to 16 bits. With `invariant`, and always on the CPU, no row depends on the others.
    """
    _native.low_rank(x, down, up, ranks, slots, sizes, invariant, y)
    return y
