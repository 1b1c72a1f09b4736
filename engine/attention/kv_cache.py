"""What layers cache, and one pool of blocks for all of it."""

import math
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from engine.config import BLOCK_SIZE
from engine.native import ops
from engine.native.pages import huge_pages


class Cache(ABC):
    """What a layer states: the tensors that it keeps for each block of tokens, and how far back it reads them."""

    window: int
    """0 for all the way."""
    dtype: torch.dtype | None = None
    """None for the model's."""
    may_start_late = False
    """Whether its reader can cut a window short at `Batch.floors`, so that it need not hold every row."""
    in_tail = False
    """Set where the trim makes use of that."""
    group: int

    @property
    @abstractmethod
    def shapes(self) -> list[tuple[int, ...]]:
        """Of each tensor's block, on this rank."""

    @property
    def elements(self) -> int:
        """In a block, counted so that every rank gets the same number."""
        return sum(map(math.prod, self.shapes))

    @abstractmethod
    def place(self, *tensors: Tensor) -> None:
        """Take its views of the pool, [blocks, *shape]."""


class Origin(NamedTuple):
    prefix: str
    """Of the attention block's tensors in the checkpoint."""
    first_head: int
    """Of this rank's KV heads."""


@dataclass(eq=False)
class LayerCache(Cache):
    """Keys and values, each [blocks, BLOCK_SIZE, kv_heads, head_size]."""

    kv_heads: int
    """On this rank."""
    total_kv_heads: int
    head_size: int
    window: int
    group_size: int = 1
    """How many query heads read each KV head. Only speed depends on it."""
    origin: Origin | None = None
    """Where a checkpoint would keep its scales."""
    shiftable: bool = False
    """Whether the same vector may be taken from all keys, which no reader with a soft cap or sinks allows."""
    coding: Tensor | None = field(default=None, init=False)
    """Set where it holds FP8. The operators that write or read it take this."""
    keys: Tensor = field(init=False)
    values: Tensor = field(init=False)

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        return [(BLOCK_SIZE, self.kv_heads, self.head_size)] * 2

    @property
    def elements(self) -> int:
        return 2 * BLOCK_SIZE * self.total_kv_heads * self.head_size

    def place(self, *tensors: Tensor) -> None:
        self.keys, self.values = tensors


class KVCache:
    """Caches with the same window form groups of about equal size, and a block holds BLOCK_SIZE tokens of one group.

    Any block can therefore serve any group. The pool is a stack of slabs, each as wide as the widest tensor, so that
    on a GPU, in a model whose layers are all alike, each layer's keys are one dense tensor.
    """

    def __init__(self, caches: Sequence[Cache], dtype: torch.dtype, device: torch.device) -> None:
        self._dtype, self._device = dtype, device
        groups = self._groups(caches)
        self.windows = tuple(group[0].window for group in groups)
        self.tail_groups = frozenset(index for index, group in enumerate(groups) if group[0].in_tail)
        self._width = max(size for cache in caches for size in self._sizes(cache))
        self._places: dict[Cache, list[tuple[int, slice]]] = defaultdict(list)
        for index, group in enumerate(groups):
            slab = used = 0
            for cache in group:
                cache.group = index
                for size in self._sizes(cache):
                    if used + size > self._width:
                        slab, used = slab + 1, 0
                    self._places[cache].append((slab, slice(used, used + size)))
                    used += size
        self._slabs = 1 + max(slab for places in self._places.values() for slab, _ in places)
        self.block_bytes = self._slabs * self._width * dtype.itemsize
        self.allocate(1)

    def allocate(self, num_blocks: int) -> None:
        if self._device.type == "cpu":
            # Block after block, so that memory is touched from one end as the cache fills, a huge page at a time.
            memory = huge_pages(num_blocks * self.block_bytes).view(self._dtype)
            self._pool = memory.view(num_blocks, self._slabs, self._width).transpose(0, 1)
        else:
            # Other makers' kernels need unused rows finite.
            self._pool = torch.zeros((self._slabs, num_blocks, self._width), dtype=self._dtype, device=self._device)
        for cache, places in self._places.items():
            flat = (self._pool[slab, :, span].view(cache.dtype or self._dtype) for slab, span in places)
            cache.place(*(tensor.unflatten(1, shape) for tensor, shape in zip(flat, cache.shapes, strict=True)))

    def copy_blocks(self, pairs: Tensor) -> None:
        ops.copy_blocks(self._pool, pairs)

    def clear_blocks(self, blocks: Tensor) -> None:
        self._pool.index_fill_(1, blocks, 0)

    def _sizes(self, cache: Cache) -> list[int]:
        return [self._in_pool(cache, math.prod(shape)) for shape in cache.shapes]

    def _in_pool(self, cache: Cache, elements: int) -> int:
        """How many of the pool's elements these take."""
        return elements * (cache.dtype or self._dtype).itemsize // self._dtype.itemsize

    def _groups(self, caches: Sequence[Cache]) -> list[list[Cache]]:
        kinds: dict[tuple[int, bool], list[Cache]] = defaultdict(list)
        for cache in caches:
            kinds[cache.window, cache.in_tail].append(cache)
        sizes = {cache: self._in_pool(cache, cache.elements) for cache in caches}
        room = max(*sizes.values(), min(sum(sizes[cache] for cache in kind) for kind in kinds.values()))
        groups: list[list[Cache]] = []
        for kind in kinds.values():
            groups.append([])
            for cache in kind:
                if sum(sizes[member] for member in groups[-1]) + sizes[cache] > room:
                    groups.append([])
                groups[-1].append(cache)
        return groups
