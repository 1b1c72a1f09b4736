"""Chooses the scales of an FP8 cache: a checkpoint's own, or else ones measured on a fixed prompt."""

import random
from array import array
from collections.abc import Sequence

import torch
from torch import Tensor

from engine.attention.entries import EntryCache
from engine.attention.kv_cache import KVCache, LayerCache
from engine.attention.states import StatePool
from engine.errors import ConfigError, ModelError, option
from engine.layers.model import Model
from engine.layers.weights import Weights
from engine.runner.inputs import make_batch
from engine.scheduling.block_manager import blocks_for
from engine.scheduling.plan import NO_STATE, Chunk

_PROMPT_LENGTH = 128
# A channel's measured peak gets this code. It may then grow 16-fold, or shrink 1,800-fold, and lose no precision.
_PEAK_CODE = 28
# What the kernels take, in float16 too.
_LEAST_SCALE, _LARGEST_SCALE = 2**-14, 128


def use_fp8(model: Model, weights: Weights, vocab_size: int, max_length: int) -> None:
    """Call it before the pool is made. Every rank must, since it runs the model."""
    caches = [cache for cache in model.caches if isinstance(cache, LayerCache)]
    if not caches or any(isinstance(cache, EntryCache) for cache in model.caches):
        raise ConfigError(
            f"{option('kv_cache_dtype', 'fp8')} is for plain keys and values, and this model caches others. "
            "Leave it out."
        )
    stored = [_stored_coding(cache, weights) for cache in caches]
    length = min(_PROMPT_LENGTH, max_length)
    if any(coding is None for coding in stored):
        _read_prompt(model, weights, random.Random(0).choices(range(vocab_size), k=length))
    for cache, coding in zip(caches, stored, strict=True):
        coding = _measured_coding(cache, length) if coding is None else coding
        coding[:2].clamp_(_LEAST_SCALE, _LARGEST_SCALE)
        cache.dtype, cache.coding = torch.float8_e4m3fn, coding.to(weights.device, weights.dtype)


def _stored_coding(cache: LayerCache, weights: Weights) -> Tensor | None:
    if cache.origin is None:
        return None
    keys, values = (
        _stored_scales(cache, weights, [f"{kind}_scale", f"{kind}_proj.{kind}_scale", "kv_scale"]) for kind in "kv"
    )
    if keys is None and values is None:
        return None
    if keys is None or values is None:
        raise ModelError(f"{cache.origin.prefix} has only one of k_scale and v_scale. Use other weights.")
    return torch.stack([keys, values, torch.zeros_like(keys)])[..., None].repeat(1, 1, cache.head_size)


def _stored_scales(cache: LayerCache, weights: Weights, spellings: Sequence[str]) -> Tensor | None:
    """One for each of this rank's heads."""
    assert cache.origin is not None
    for name in (cache.origin.prefix + each for each in spellings):
        if (stored := weights.checkpoint.describe(name)) is not None:
            scales = torch.empty(stored.shape, dtype=torch.float32)
            weights.checkpoint.read(name, tuple(stored.shape), (slice(None),) * stored.dim(), scales)
            if scales.numel() not in (1, cache.total_kv_heads) or not ((scales > 0) & (scales <= _LARGEST_SCALE)).all():
                raise ModelError(
                    f"{name} must hold one scale, or one for each KV head, above 0 and at most {_LARGEST_SCALE}. "
                    f"Use other weights, or leave {option('kv_cache_dtype')} out."
                )
            return scales.flatten().expand(cache.total_kv_heads)[cache.origin.first_head :][: cache.kv_heads]
    return None


def _read_prompt(model: Model, weights: Weights, tokens: list[int]) -> None:
    """Into a pool of the model's own type, in which each group has a run of blocks."""
    pool, each = KVCache(model.caches, weights.dtype, weights.device), blocks_for(len(tokens))
    pool.allocate(each * len(pool.windows))
    tables = [array("i", range(group * each, (group + 1) * each)) for group in range(len(pool.windows))]
    StatePool(model.states, weights.device).allocate(1)
    chunk = Chunk(tokens, 0, tables, 1, states=(NO_STATE, 0) if model.states else None)
    model.whole(make_batch([chunk], None, weights.device, rows=len(tokens)))


def _measured_coding(cache: LayerCache, length: int) -> Tensor:
    keys, values = (
        half[cache.group * blocks_for(length) :].flatten(0, 1)[:length].float().nan_to_num(0, 0, 0).cpu()
        for half in (cache.keys, cache.values)
    )
    # The largest channels of keys are nearly constant. FP8 would spend all its precision on that constant. The first
    # token draws much of the attention and has keys unlike the others', so the offsets lie between the two.
    offsets = keys.median(0).values.lerp(keys[0], 0.4) if cache.shiftable else torch.zeros_like(keys[0])
    key_peaks, value_peaks = keys.abs().amax(0), values.abs().amax(0)
    # Further on, RoPE turns each channel into its partner.
    peaks = torch.stack([key_peaks.maximum(key_peaks.roll(cache.head_size // 2, -1)), value_peaks])
    # A channel that this prompt left quiet may wake in another.
    peaks = peaks.maximum(peaks.median(-1, keepdim=True).values)
    # Powers of two lose nothing in 16 bits, and do not move with the last bits of the measurement.
    return torch.cat([(peaks / _PEAK_CODE).log2().ceil().exp2(), offsets[None]])
