"""What layers need of stored weights."""

from typing import Protocol

import torch
from torch import Tensor


class Checkpoint(Protocol):
    def has_prefix(self, prefix: str) -> bool: ...

    def dtype(self, name: str) -> torch.dtype: ...

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...], out: Tensor) -> None:
        """Fill `out` with part of a tensor. Raises ModelError when the tensor is missing or has another shape."""

    def equal(self, first: str, second: str) -> bool: ...

    def skip(self, prefix: str) -> None:
        """Whatever is stored here is known to change nothing."""
