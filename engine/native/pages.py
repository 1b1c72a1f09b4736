"""Host memory in huge pages."""

import contextlib
import mmap

import torch
from torch import Tensor


def huge_pages(size: int) -> Tensor:
    """That many bytes, which cost nothing until they are touched."""
    try:
        memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE)
    except (OSError, OverflowError) as error:
        raise torch.OutOfMemoryError(f"Could not allocate {size} bytes: {error}.") from None
    with contextlib.suppress(AttributeError, OSError):  # This system has no transparent huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return torch.frombuffer(memory, dtype=torch.uint8)
