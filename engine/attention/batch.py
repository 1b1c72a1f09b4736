"""One step's rows, as the layers see them."""

from dataclasses import dataclass, field
from typing import Any

from torch import Tensor


@dataclass(eq=False)
class Batch:
    """The tokens of all sequences, end to end. Index tensors are int32."""

    token_ids: Tensor
    positions: Tensor
    slots: list[Tensor]
    """For each KV group, where each row's key and value go. Empty once they are all written."""
    tables: list[Tensor]
    """For each KV group, [sequences, blocks]."""
    query_start: Tensor
    seq_lens: Tensor
    query_counts: list[int]
    """The steps of `query_start`, on the host."""
    key_counts: list[int]
    """`seq_lens`, on the host."""
    num_decodes: int
    """How many leading sequences have one row."""
    max_query_len: int
    embedded: Tensor = field(init=False)
    """The input of the first layer, for models whose later layers read it."""
    memo: dict[Any, Any] = field(default_factory=dict, init=False)
    """What a backend works out in one layer and needs again in the next."""
