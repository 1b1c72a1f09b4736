"""Host memory for matrices and their largest results."""

import torch
from torch import Tensor

from engine.native.pages import huge_pages

_CHUNK_BYTES = 256 * 2**20
_ALIGNMENT = 64


class Scratch:
    """The same memory at every call. From malloc, large results fragment the heap and keep faulting in."""

    def __init__(self) -> None:
        self._memory = torch.empty(0, dtype=torch.uint8, device="cpu")

    def __call__(self, rows: int, columns: int, dtype: torch.dtype = torch.float32) -> Tensor:
        size = rows * columns * dtype.itemsize
        if size > len(self._memory):
            self._memory = huge_pages(size)
        return self._memory[:size].view(dtype).view(rows, columns)


class Arena:
    """Lays matrices end to end in huge pages. A step reads them all, and in small pages would keep missing the TLB.

    What is left of a chunk is never touched, so it costs nothing. A chunk is freed with the last of its tensors.
    """

    def __init__(self) -> None:
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")
        self.products, self.activations = Scratch(), Scratch()

    def empty(self, rows: int, columns: int, dtype: torch.dtype) -> Tensor:
        size = rows * columns * dtype.itemsize
        if size > len(self._free):
            self._free = huge_pages(max(size, _CHUNK_BYTES))
        taken, self._free = self._free[:size], self._free[size + -size % _ALIGNMENT :]
        return taken.view(dtype).view(rows, columns)
