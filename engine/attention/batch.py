"""One step's rows, as the layers see them."""

from dataclasses import dataclass, field, fields
from typing import Any

from torch import Tensor


def _axes(*names: str) -> dict[str, tuple[str, ...]]:
    return {"axes": names}


@dataclass(eq=False)
class Batch:
    """The tokens of all sequences, end to end.

    A field that declares its axes is an input: an int32 tensor, or a list of one for each KV group. The
    declaration gives it its place in a step's buffer, and has graphs and replays refresh it.
    """

    token_ids: Tensor = field(metadata=_axes("rows"))
    positions: Tensor = field(metadata=_axes("rows"))
    slots: list[Tensor] = field(metadata=_axes("groups", "rows"))
    """Where each row's key and value go."""
    tables: list[Tensor] = field(metadata=_axes("groups", "sequences", "blocks"))
    query_start: Tensor = field(metadata=_axes("bounds"))
    seq_lens: Tensor = field(metadata=_axes("sequences"))
    query_counts: list[int]
    """The steps of `query_start`, on the host."""
    key_counts: list[int]
    """`seq_lens`, on the host."""
    num_decodes: int
    """How many leading sequences have one row."""
    max_query_len: int
    adapters: Tensor | None = field(default=None, metadata=_axes("rows"))
    """The slot of each row's adapter, or -1. None if no row has one."""
    floors: Tensor | None = field(default=None, metadata=_axes("sequences"))
    """Each sequence's first position in the caches of the model's tail. None if the tail has none."""
    prefixes: Tensor | None = field(default=None, metadata=_axes("lines", "records"))
    """How to read once the blocks that the decodes share. None if they share too little."""
    states: Tensor | None = field(default=None, metadata=_axes("ends", "sequences"))
    """The slots that recurrent states come from, and those that they go to. None if the model has none."""
    trimmed: bool = False
    """These are the rows that a trim left, so the trunk's caches hold them already."""
    embedded: Tensor = field(init=False)
    """The input of the first layer, for models whose later layers read it."""
    memo: dict[Any, Any] = field(default_factory=dict, init=False)
    """What one layer works out, and a later one needs again."""


INPUTS: dict[str, tuple[str, ...]] = {each.name: each.metadata["axes"] for each in fields(Batch) if each.metadata}
