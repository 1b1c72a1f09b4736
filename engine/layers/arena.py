"""Host memory for matrices."""

import contextlib
import mmap

import torch
from torch import Tensor

_CHUNK_BYTES = 256 * 2**20
_ALIGNMENT = 64


class Arena:
    """Lays matrices end to end in huge pages. A step reads them all, and in small pages would keep missing the TLB.

    What is left of a chunk is never touched, so it costs nothing. A chunk is freed with the last of its tensors.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")

    def empty(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        size = rows * columns * dtype.itemsize
        if size > len(self._free):
            self._free = _map(max(size, _CHUNK_BYTES))
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(rows, columns)


def _map(size: int) -> Tensor:
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise torch.OutOfMemoryError(f"Could not allocate {size} bytes: {error}.") from None
    with contextlib.suppress(AttributeError, OSError):  # This system has no transparent huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
