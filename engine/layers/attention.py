"""Self-attention over the paged cache, split over ranks by head."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from engine.attention.backend import AttentionSpec
from engine.attention.batch import Batch
from engine.attention.kv_cache import Cache, LayerCache, Origin
from engine.attention.states import RecurrentState
from engine.distributed.sharding import scaled, share_heads
from engine.errors import ConfigError, ModelError, option
from engine.layers import linear
from engine.layers.formats.loading import Projection
from engine.layers.formats.matrix import Matrix
from engine.layers.norm import Norm, RMSNorm
from engine.layers.weights import Weights
from engine.native import ops
from engine.native.columns import gate_heads, pick_columns


class AttentionBlock(Protocol):
    @property
    def caches(self) -> Sequence[Cache]:
        """Those that it writes."""

    @property
    def states(self) -> Sequence[RecurrentState]: ...

    @property
    def matrices(self) -> Sequence[Matrix]: ...

    def __call__(self, x: Tensor, batch: Batch) -> Tensor: ...

    def write_kv(self, x: Tensor, batch: Batch) -> None:
        """Only cache these rows."""


class Projections(NamedTuple):
    query: Weights
    key: Weights
    value: Weights
    out: Weights

    @classmethod
    def under(cls, weights: Weights, *, value: str = "v_proj", out: str = "o_proj") -> "Projections":
        return cls(weights / "q_proj", weights / "k_proj", weights / value, weights / out)


class HeadNorms(NamedTuple):
    query: Norm | None = None
    key: Norm | None = None
    value: Norm | None = None

    def for_rope(self) -> tuple[Tensor, Tensor, float, float] | None:
        """The norms of queries and keys, if RoPE's kernel can apply them as it goes."""
        q, k = self.query, self.key
        if not (isinstance(q, RMSNorm) and isinstance(k, RMSNorm)) or q.weight is None or k.weight is None:
            return None
        fits = q.weight.is_cuda and len(q.weight) in ops.NORMED_HEADS and (q.eps, q.offset) == (k.eps, k.offset)
        return (q.weight, k.weight, q.eps, q.offset) if fits else None


class _Columns(NamedTuple):
    """Where the heads lie in each of the layer's products, if not simply side by side."""

    qkv: Tensor | None = None
    query: Tensor | None = None
    kv: Tensor | None = None

    @classmethod
    def of(cls, order: Tensor, heads: int, kv_heads: int) -> "_Columns":
        size = len(order)
        starts = torch.arange(0, 2 * heads * size, size, device=order.device)[:, None]
        values = torch.arange(kv_heads * size, 2 * kv_heads * size, device=order.device)
        query = (starts[::2] + order).flatten().int()
        kv = torch.cat([(starts[:kv_heads] + order).flatten(), values]).int()
        return cls(torch.cat([query, kv + 2 * len(query)]), query, kv)


class Attention:
    states = ()

    def __init__(
        self,
        projections: Projections,
        size: int,
        spec: AttentionSpec,
        *,
        bias: bool = False,
        out_bias: bool = False,
        rope: Tensor | None = None,
        norms: HeadNorms = HeadNorms(),  # noqa: B008
        kv_from: "Attention | None" = None,
        gated_order: Tensor | None = None,
    ) -> None:
        """With `kv_from`, the layer has no keys, values or cache of its own, and reads that layer's.

        With `gated_order`, each query is followed by a gate for its head's result, and the numbers of each query and
        key are put in that order before their norms.
        """
        weights = projections.out
        backend, group = weights.runtime.backend, weights.runtime.group
        check_spec(spec, weights)
        self._spec, self._rope, self._norms, self._backend = spec, rope, norms, backend
        self._rope_norms = None if rope is None else norms.for_rope()

        heads = share_heads(spec.heads, spec.kv_heads, group.rank, group.size)
        query, kv = (scaled(span, spec.head_size) for span in heads)
        width = 1 if gated_order is None else 2
        projected = scaled(query, width)
        parts = [Projection(projections.query, spec.heads * spec.head_size * width, projected)]
        if kv_from is None:
            parts += [Projection(part, spec.kv_heads * spec.head_size, kv) for part in projections[1:3]]
        self._qkv = linear.split_by_output(parts, size, bias=bias, transient=True)
        self._query, self._kv = self._qkv.outputs(slice(len(projected))), self._qkv.outputs(slice(len(projected), None))
        self._out = linear.split_by_input(weights, spec.heads * spec.head_size, size, query, bias=out_bias)
        self.matrices = [self._qkv, self._out]
        self._head_counts = [len(heads.query), len(heads.kv), len(heads.kv)]
        self._columns = _Columns() if gated_order is None else _Columns.of(gated_order, *self._head_counts[:2])
        self.owns_cache = kv_from is None
        origin = Origin(weights.prefix.removesuffix(".").rpartition(".")[0] + ".", heads.kv.start)
        group_size = len(heads.query) // len(heads.kv)
        own = LayerCache(len(heads.kv), spec.kv_heads, spec.head_size, spec.window, group_size, origin, shiftable=True)
        self.cache: LayerCache = kv_from.cache if kv_from else own
        self.cache.shiftable &= spec.ignores_shifts
        self.caches = [self.cache] if self.owns_cache else []

    def __call__(self, x: Tensor, batch: Batch) -> Tensor:
        if self.owns_cache and not batch.trimmed:
            projected = self._qkv(x)
            query = self._rotate_and_write(self._heads(projected, self._columns.qkv), batch)
        else:
            projected = self._query(x)
            query = self._rotated(_normed(self._norms.query, self._heads(projected, self._columns.query)), batch)
        out = torch.empty_like(query, memory_format=torch.contiguous_format)
        self._backend.attend(query, self.cache, batch, self._spec, out)
        if self._columns.query is not None:
            gate_heads(out, projected[:, : 2 * len(self._columns.query)].unflatten(1, (out.shape[1], -1)))
        return self._out(out.flatten(1))

    def write_kv(self, x: Tensor, batch: Batch) -> None:
        key, value = self._heads(self._kv(x), self._columns.kv).chunk(2, dim=1)
        key, value = self._rotated(_normed(self._norms.key, key), batch), _normed(self._norms.value, value)
        ops.write_kv(key, value, self.cache.keys, self.cache.values, batch.slots[self.cache.group], self.cache.coding)

    def _rotate_and_write(self, projected: Tensor, batch: Batch) -> Tensor:
        norms = HeadNorms(value=self._norms.value) if self._rope_norms else self._norms
        query, key, value = map(_normed, norms, projected.split_with_sizes(self._head_counts, 1))
        place = (self.cache.keys, self.cache.values, batch.slots[self.cache.group], self.cache.coding)
        if self._rope is None:
            ops.write_kv(key, value, *place)
        else:
            ops.rope_write_kv(query, key, value, batch.positions, self._rope, *place, self._rope_norms)
        return query

    def _heads(self, x: Tensor, columns: Tensor | None) -> Tensor:
        x = x if columns is None else pick_columns(x, columns)
        return x.view(x.shape[0], -1, self._spec.head_size)

    def _rotated(self, x: Tensor, batch: Batch) -> Tensor:
        if self._rope is not None:
            ops.rope(x, batch.positions, self._rope)
        return x


def check_spec(spec: AttentionSpec, weights: Weights) -> None:
    backend = weights.runtime.backend
    if spec.heads % spec.kv_heads:
        raise ModelError(f"config.json has {spec.heads} heads, which {spec.kv_heads} KV heads do not divide.")
    if feature := backend.lacks(spec, weights.dtype):
        cure = "" if backend.name == "native" else f" Use {option('attention_backend', 'native')}."
        raise ConfigError(f"This model needs {feature}, which the {backend.name} backend lacks.{cure}")


def _normed(norm: Norm | None, x: Tensor) -> Tensor:
    return norm(x) if norm else x
