"""What an attention backend offers, and the native one."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from engine.attention.batch import Batch
from engine.attention.kv_cache import LayerCache
from engine.native import ops


@dataclass(frozen=True)
class AttentionSpec:
    """The attention of one layer, over all ranks. A window or soft cap of 0 is none."""

    heads: int
    kv_heads: int
    head_size: int
    scale: float
    window: int = 0
    soft_cap: float = 0.0
    sinks: Tensor | None = field(default=None, compare=False)
    """A float32 logit for each of this rank's heads, which takes its share of the softmax and has no value."""

    @property
    def ignores_shifts(self) -> bool:
        """Whether adding one number to all of a query's logits changes nothing."""
        return not self.soft_cap and self.sinks is None


class Backend(ABC):
    """Creating one raises InstallationError where it cannot run."""

    name: str
    capturable = True
    """Whether a decode step reads its lengths only from the device, as a CUDA graph needs."""
    reads_unused_rows = True
    """Whether NaN in a block's rows past the end of a sequence may reach the result."""
    shares_prefixes = False
    """Whether it has a use for `Batch.prefixes`."""

    @abstractmethod
    def lacks(self, spec: AttentionSpec, dtype: torch.dtype) -> str | None:
        """The feature of this layer that the backend does not have, if any."""

    @abstractmethod
    def attend(self, query: Tensor, cache: LayerCache, batch: Batch, spec: AttentionSpec, out: Tensor) -> None:
        """Causal attention of [rows, heads, head_size] queries over keys that are already in the cache."""

    def by_sequence(self, step: Callable[..., None], batch: Batch, *tensors: Tensor, by_length: bool = False) -> None:
        """Run `step(batch, *tensors)`, which reads the batch's sequences and leaves its results in some of the tensors.

        Layers go through here so that a graph can leave out what it cannot hold. With `by_length`, the step takes its
        shapes from the lengths on the host, and no graph can.
        """
        step(batch, *tensors)


class NativeBackend(Backend):
    name = "native"
    reads_unused_rows = False

    def __init__(self, *, invariant: bool = False) -> None:
        self._invariant, self.shares_prefixes = invariant, not invariant

    def lacks(self, spec: AttentionSpec, dtype: torch.dtype) -> str | None:
        if spec.head_size % 8 or spec.head_size > 512:
            return f"a head size of {spec.head_size} (it takes multiples of 8 up to 512)"
        return None

    def attend(self, query: Tensor, cache: LayerCache, batch: Batch, spec: AttentionSpec, out: Tensor) -> None:
        ops.paged_attention(
            query,
            cache.keys,
            cache.values,
            batch.tables[cache.group],
            batch.query_start,
            batch.seq_lens,
            num_decodes=batch.num_decodes,
            max_query_len=batch.max_query_len,
            scale=spec.scale,
            window=spec.window,
            soft_cap=spec.soft_cap,
            sinks=spec.sinks,
            prefixes=None if spec.window else batch.prefixes,
            coding=cache.coding,
            invariant=self._invariant,
            out=out,
        )
