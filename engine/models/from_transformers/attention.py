"""What transformers' modules find in their registry of attention functions."""

import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from transformers.masking_utils import AttentionMaskInterface, eager_mask
from transformers.modeling_utils import AttentionInterface

from engine.attention.backend import AttentionSpec
from engine.attention.batch import Batch
from engine.attention.chunks import attend_in_chunks
from engine.attention.kv_cache import LayerCache, Origin
from engine.distributed.sharding import check_ranks, share_heads
from engine.layers.attention import check_spec
from engine.layers.weights import Weights
from engine.models.from_transformers.skeleton import refuse
from engine.native import ops

PAGED, MASKED = "pinion", "pinion_masked"
"""transformers makes masks only for a name that has a function for them too."""
_HEAD_UNIT = 8
# The tensors that a module may pass beside its query, key, value and mask.
_KNOWN_TENSORS = {"position_ids", "cache_position", "s_aux"}

attending: ContextVar[Callable[..., Tensor]] = ContextVar("attending")
"""The registry is the process's, so a model says here who takes its calls."""


def _attend(*arguments: Any, **options: Any) -> tuple[Tensor, None]:
    return attending.get()(*arguments, **options), None


def _mask(**options: Any) -> Tensor:
    """It carries its rule, which holds at any length."""
    mask = eager_mask(**options)
    mask.rule = options["mask_function"]  # type: ignore[attr-defined]
    return mask


AttentionInterface.register(PAGED, _attend)
AttentionInterface.register(MASKED, _attend)
AttentionMaskInterface.register(MASKED, _mask)


def use_attention(model: Any, name: str) -> None:
    for config in {id(each.config): each.config for each in model.modules() if hasattr(each, "config")}.values():
        config._attn_implementation = name


def own_attention(module: nn.Module, *tensors: Tensor, **options: Any) -> Tensor:
    """The model's eager function, in float32: in 16 bits, the large scores of some models lose their order."""
    eager = sys.modules[type(module).__module__].eager_attention_forward
    out: Tensor = eager(module, *(tensor.float() for tensor in tensors), **options)[0]
    return out.to(tensors[2].dtype)


class Reach:
    """How far back masks let a token see, over the whole context."""

    def __init__(self, config: Any, length: int, device: torch.device) -> None:
        self._config, self._chunk = config, getattr(config.get_text_config(), "attention_chunk_size", None) or 0
        self._keys = torch.arange(length, device=device)[None]
        edges = {0, 1, self._chunk - 1, self._chunk, length // 3, length // 2, length - 2, length - 1}
        self._queries = torch.tensor([[each] for each in edges if 0 <= each < length], device=device)
        self._known: dict[object, tuple[int, bool]] = {}

    def __call__(self, mask: Tensor | None) -> tuple[int, bool]:
        """A window, or 0 for none, and whether it is a chunk that does not slide."""
        if (rule := getattr(mask, "rule", None)) is None:
            refuse(self._config, "it adds a mask or a bias of its own to the attention's scores")
        if rule not in self._known:
            self._known[rule] = self._match(rule)
        return self._known[rule]

    def _match(self, rule: Callable[..., Tensor]) -> tuple[int, bool]:
        queries, keys = self._queries, self._keys
        first, causal = torch.zeros_like(queries), keys <= queries
        with _LikeTheLastToken():
            seen = rule(first, first, queries, keys).expand(causal.shape)
        window = int(seen.sum(1).max())
        patterns = {(0, False): causal, (window, False): causal & (keys > queries - window)}
        if self._chunk:
            patterns[self._chunk, True] = causal & (keys >= queries - queries % self._chunk)
        if not (matches := [reach for reach, pattern in patterns.items() if torch.equal(seen, pattern)]):
            refuse(self._config, "its attention is not causal, or has a pattern that is neither a window nor a chunk")
        return matches[0]


class _LikeTheLastToken(TorchFunctionMode):
    """A rule may look up whether a token is text, in a table that ends with the prompt for which it was made."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__ and isinstance(args[1], tuple) and all(map(torch.is_tensor, args[1])):
            table, indices = args
            return table[tuple(index.clamp(max=size - 1) for index, size in zip(indices, table.shape, strict=False))]
        return func(*args, **kwargs or {})


class PagedAttention:
    """One call of a forward pass, split over ranks by head. It takes and gives [rows, all heads, size]."""

    def __init__(
        self, config: Any, weights: Weights, tensors: list[Tensor], reach: tuple[int, bool], options: dict[str, Any]
    ) -> None:
        """`weights` is the attention module's place. `tensors` and `options` are those of a call that it made."""
        if others := sorted({name for name, value in options.items() if torch.is_tensor(value)} - _KNOWN_TENSORS):
            refuse(config, f"its attention takes {others[0]}, which the engine's lacks")
        (_, heads, size), (_, kv_heads, _), (_, _, self._value_size) = (tensor.shape for tensor in tensors)
        group, self._backend, self._dtype = weights.runtime.group, weights.runtime.backend, weights.dtype
        check_ranks(heads, group.size)
        self._group, self._heads = group, share_heads(heads, kv_heads, group.rank, group.size)
        # Zeros at the end of a head change nothing, so keys and values of any widths fit the kernels.
        padded = -(-max(size, self._value_size) // _HEAD_UNIT) * _HEAD_UNIT
        window, self._chunked = reach
        scale, cap = options.get("scaling") or size**-0.5, options.get("softcap") or 0.0
        ours, sinks = self._heads.query, options.get("s_aux")
        sinks = None if sinks is None else sinks.flatten()[ours.start : ours.stop].float().clone()
        self._spec = AttentionSpec(heads, kv_heads, padded, float(scale), 0 if self._chunked else window, cap, sinks)
        check_spec(self._spec, weights)
        self.cache = LayerCache(len(self._heads.kv), kv_heads, padded, window, len(ours) // len(self._heads.kv))
        self.cache.shiftable = self._spec.ignores_shifts
        # The scales that are stored for latent attention are those of its latents, and this caches what they expand to.
        if not getattr(config.get_text_config(), "kv_lora_rank", None):
            self.cache.origin = Origin(weights.prefix, self._heads.kv.start)

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        cache, ours = self.cache, self._heads.query
        query, key, value = self._ours(query, ours), self._ours(key, self._heads.kv), self._ours(value, self._heads.kv)
        ops.write_kv(key, value, cache.keys, cache.values, batch.slots[cache.group], cache.coding)
        out = torch.empty_like(query, memory_format=torch.contiguous_format)
        if self._chunked:
            attend_in_chunks(self._backend, query, cache, batch, self._spec, out)
        else:
            self._backend.attend(query, cache, batch, self._spec, out)
        out = out[..., : self._value_size]
        if self._group.size == 1:
            return out.contiguous()
        return self._group.all_reduce(F.pad(out, (0, 0, ours.start, self._spec.heads - ours.stop)).contiguous())

    def _ours(self, x: Tensor, heads: range) -> Tensor:
        x = x[:, heads.start : heads.stop].to(self._dtype)
        if x.shape[2] < self._spec.head_size:
            x = F.pad(x, (0, self._spec.head_size - x.shape[2]))
        aligned = x.stride()[1:] == (x.shape[2], 1) and x.stride(0) % _HEAD_UNIT == x.storage_offset() % _HEAD_UNIT == 0
        return x if aligned else x.clone(memory_format=torch.contiguous_format)
