"""LoRA adapters on one rank: a term that is added to a matrix's product, whatever its format."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from engine.layers.formats.matrix import Matrix
from engine.native import ops
from engine.native.low_rank import add_low_rank
from engine.scheduling.adapters import Adapter, AdapterRoom, Target

_WRAPPERS = re.compile(r"^((_orig_mod|base_model|model|language_model|transformer|decoder)\.)*")


def target_name(path: str) -> str:
    """A module's path without the outer levels, in which checkpoints and releases of transformers differ."""
    return _WRAPPERS.sub("", path).removesuffix(".")


class TargetShare(NamedTuple):
    """The outputs of a target that this rank computes."""

    name: str
    target: Target
    outputs: range


class Adapters:
    """Every slot's weights. They never move, so graphs and replays outlive any change of adapter."""

    def __init__(self, slots: int, max_rank: int, dtype: torch.dtype, device: torch.device, *, invariant: bool) -> None:
        self.row_slots: Tensor | None = None
        self.invariant = invariant
        self._slots, self._max_rank, self._dtype, self._device = slots, max_rank, dtype, device
        self._targets: dict[str, Target] = {}
        self._idle: set[str] = set()
        self._downs: list[tuple[str, range, Tensor]] = []
        self._ups: list[tuple[str, range, Tensor, Tensor]] = []
        self._tables: dict[str, Tensor] = {}
        self._identity = torch.eye(max_rank, dtype=dtype, device=device).expand(slots, 1, -1, -1)

    @property
    def room(self) -> AdapterRoom:
        dtype = str(self._dtype).removeprefix("torch.")
        return AdapterRoom(self._slots, self._max_rank, dtype, self._targets, frozenset(self._idle))

    @contextmanager
    def applied(self, row_slots: Tensor | None) -> Iterator[None]:
        """Inside, each row of a product gets the term of its slot. So a model need not pass the slots along."""
        self.row_slots = row_slots
        try:
            yield
        finally:
            self.row_slots = None

    def skip(self, path: str) -> None:
        self._idle.add(target_name(path))

    def around(self, base: Matrix, shares: Sequence[TargetShare], inputs: range) -> Matrix:
        """`base` holds these inputs of each share in turn. A sum over ranks then covers the term too."""
        down = self._zeros(len(shares), self._max_rank, len(inputs))
        self._downs += [(share.name, inputs, part) for share, part in zip(shares, down.unbind(1), strict=True)]
        return AdaptedMatrix(base, self._term(down, shares))

    def for_table(self, share: TargetShare) -> "TableTerm":
        entries = share.target.inputs
        if share.name not in self._tables:
            table = self._tables[share.name] = self._zeros(entries, self._max_rank)
            self._downs.append((share.name, range(entries), table.transpose(1, 2)))
        return TableTerm(self._tables[share.name], self._term(self._identity, [share]))

    def load(self, slot: int, adapter: Adapter) -> None:
        """It does not wait for the device."""
        for name, span, down in self._downs:
            if name in adapter.factors:
                self._copy(down[slot], adapter.factors[name][0], span)
        for name, span, up, ranks in self._ups:
            ranks[slot].fill_(self._copy(up[slot], adapter.factors[name][1], span) if name in adapter.factors else 0)

    def _copy(self, place: Tensor, factor: NDArray[np.uint8], columns: range) -> int:
        part = torch.from_numpy(factor).view(self._dtype)[:, columns.start : columns.stop]
        place[: len(part)].copy_(part if place.is_cpu else part.contiguous().pin_memory(), non_blocking=True)
        return len(part)

    def _term(self, down: Tensor, shares: Sequence[TargetShare]) -> "Term":
        sizes = [len(share.outputs) for share in shares]
        up, ranks = self._zeros(self._max_rank, sum(sizes)), self._zeros(len(shares), dtype=torch.int32)
        for share, *places in zip(shares, up.split_with_sizes(sizes, 2), ranks.unbind(1), strict=True):
            self._targets[share.name] = share.target
            self._ups.append((share.name, share.outputs, places[0], places[1]))
        return Term(self, down, up, ranks, sizes)

    def _zeros(self, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
        return torch.zeros(self._slots, *shape, dtype=dtype or self._dtype, device=self._device)


@dataclass(frozen=True)
class Term:
    """The operands of `add_low_rank` for one product."""

    adapters: Adapters
    down: Tensor
    up: Tensor
    ranks: Tensor
    sizes: list[int]

    def add(self, y: Tensor, x: Tensor) -> Tensor:
        """Any further columns of `y` are padding."""
        if (slots := self.adapters.row_slots) is not None:
            width = self.up.shape[2]
            own = y if y.shape[1] == width else y[:, :width]
            add_low_rank(own, x, slots, self.down, self.up, self.ranks, self.sizes, invariant=self.adapters.invariant)
        return y

    def outputs(self, span: slice) -> "Term":
        """`span` is of whole parts."""
        bounds = [0, *accumulate(self.sizes)]
        start, stop, _ = span.indices(bounds[-1])
        parts = slice(bounds.index(start), bounds.index(stop))
        down, ranks = self.down[:, parts], self.ranks[:, parts]
        return replace(self, down=down, up=self.up[:, :, span], ranks=ranks, sizes=self.sizes[parts])


class TableTerm(NamedTuple):
    """The first product is a look-up, so the term's own is with the identity."""

    table: Tensor
    term: Term

    def add(self, y: Tensor, indices: Tensor) -> Tensor:
        slots = self.term.adapters.row_slots
        return y if slots is None else self.term.add(y, self.table[slots, indices])


class AdaptedMatrix(Matrix):
    def __init__(self, base: Matrix, term: Term) -> None:
        super().__init__(base.weight, base.bias, base.summed_over)
        self._base, self._term = base, term

    def product(self, x: Tensor) -> Tensor:
        return self._term.add(self._base.product(x), x)

    def gated(self, x: Tensor, kind: ops.Activation) -> Tensor:
        # A format may fuse the activation into its product, which leaves no place for the term, and rounds once less.
        adapters = self._term.adapters
        fuses = adapters.row_slots is None and (x.is_cpu or not adapters.invariant)
        return self._base.gated(x, kind) if fuses else super().gated(x, kind)

    @property
    def nbytes(self) -> int:
        return self._base.nbytes

    def outputs(self, span: slice) -> Matrix:
        part = AdaptedMatrix(self._base.outputs(span), self._term.outputs(span))
        part.summed_over = self.summed_over
        return part

    def lookup(self, indices: Tensor) -> Tensor:
        """The base's rows. An embedding that is tied to a head has a term of its own."""
        return self._base.lookup(indices)
