"""Reference-counted KV blocks, and the prefix cache that outlives their owners."""

from collections import OrderedDict
from collections.abc import Hashable


class BlockPool:
    def __init__(self, num_blocks: int) -> None:
        self.num_blocks = num_blocks
        self.references: dict[int, int] = {}
        self._untouched = 0
        self._empty: list[int] = []
        self._evictable: OrderedDict[int, None] = OrderedDict()
        self._by_key: dict[Hashable, int] = {}
        self._keys: dict[int, Hashable] = {}

    @property
    def num_free(self) -> int:
        return self.num_blocks - len(self.references)

    def allocate(self) -> int:
        """Take a free block: a used one before touching new memory, and a cached one last, oldest first."""
        if self._empty:
            block = self._empty.pop()
        elif self._untouched < self.num_blocks:
            block = self._untouched
            self._untouched += 1
        else:
            block, _ = self._evictable.popitem(last=False)
            del self._by_key[self._keys.pop(block)]
        self.references[block] = 1
        return block

    def share(self, block: int) -> None:
        self._evictable.pop(block, None)
        self.references[block] = self.references.get(block, 0) + 1

    def release(self, block: int) -> None:
        self.references[block] -= 1
        if self.references[block]:
            return
        del self.references[block]
        if block in self._keys:
            self._evictable[block] = None
        else:
            self._empty.append(block)

    def publish(self, key: Hashable, block: int) -> None:
        """Make a full block findable, unless another already holds the same tokens."""
        if key not in self._by_key:
            self._by_key[key] = block
            self._keys[block] = key

    def withdraw(self, key: Hashable) -> None:
        if (block := self._by_key.pop(key, None)) is not None:
            del self._keys[block]
            if block in self._evictable:
                del self._evictable[block]
                self._empty.append(block)

    def withdraw_all(self) -> None:
        for key in list(self._by_key):
            self.withdraw(key)

    def is_published(self, block: int) -> bool:
        return block in self._keys

    def find(self, key: Hashable) -> int | None:
        return self._by_key.get(key)
