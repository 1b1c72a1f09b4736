"""Attention by xformers: its paged Triton kernel for decodes, and CUTLASS over gathered keys for the rest."""

import ctypes
import sys
from importlib import metadata
from types import ModuleType

import torch
from torch import Tensor

from engine.attention.backend import AttentionSpec, Backend
from engine.attention.batch import Batch
from engine.attention.kv_cache import LayerCache
from engine.config import BLOCK_SIZE
from engine.errors import InstallationError

_HEAD_SIZES = (16, 32, 64, 128, 256, 512)


def _import_fmha() -> ModuleType:
    # xformers links against CUDA 12's runtime, which a CUDA 13 torch does not load.
    for file in metadata.files("nvidia-cuda-runtime-cu12") or []:
        if file.name == "libcudart.so.12":
            ctypes.CDLL(str(file.locate()))
    # It takes any package named flash_attn for FlashAttention-2, and crashes on FlashAttention-4.
    hidden = sys.modules.pop("flash_attn", None)
    sys.modules["flash_attn"] = None  # type: ignore[assignment]
    try:
        from xformers.ops import fmha
    finally:
        del sys.modules["flash_attn"]
        if hidden is not None:
            sys.modules["flash_attn"] = hidden
    module: ModuleType = fmha
    return module


class XformersBackend(Backend):
    name = "xformers"
    capturable = False

    def __init__(self) -> None:
        self._fmha = _import_fmha()
        gpu, newest = torch.cuda.get_device_capability(), self._fmha.cutlass.FwOp.CUDA_MAXIMUM_COMPUTE_CAPABILITY
        if gpu > newest:
            raise InstallationError(f"its kernels end at GPU architecture {newest[0]}.{newest[1]}")
        # The kernel's tile of keys must divide a page.
        self._decode_op = type("PagedOp", (self._fmha.triton_splitk.FwOp,), {"BLOCK_N": BLOCK_SIZE})

    def lacks(self, spec: AttentionSpec, dtype: torch.dtype) -> str | None:
        if spec.soft_cap:
            return "an attention soft cap"
        if spec.sinks is not None:
            return "attention sinks"
        if dtype == torch.float32:
            return "float32"
        if spec.head_size not in _HEAD_SIZES:
            return f"a head size of {spec.head_size} (it takes {', '.join(map(str, _HEAD_SIZES))})"
        return None

    def attend(self, query: Tensor, cache: LayerCache, batch: Batch, spec: AttentionSpec, out: Tensor) -> None:
        # The paged kernel has no window, and needs the blocks of a layer to lie end to end.
        paged = batch.num_decodes if not spec.window and cache.keys.is_contiguous() else 0
        rows = sum(batch.query_counts)
        if paged:
            out[:paged] = self._paged(query[:paged], cache, batch, spec)
        if paged < rows:
            out[paged:rows] = self._gathered(query[paged:rows], cache, batch, spec, paged)

    def _paged(self, query: Tensor, cache: LayerCache, batch: Batch, spec: AttentionSpec) -> Tensor:
        count = len(query)
        if (key := ("paged", cache.group)) not in batch.memo:
            batch.memo[key] = self._fmha.attn_bias.PagedBlockDiagonalCausalWithOffsetPaddedKeysMask.from_seqlens(
                [1] * count, batch.key_counts[:count], batch.tables[cache.group][:count], BLOCK_SIZE
            )
        grouped = query.unflatten(1, (cache.kv_heads, -1))[None]
        keys, values = (
            half.flatten(0, 1)[None, :, :, None].expand(-1, -1, -1, grouped.shape[3], -1)
            for half in (cache.keys, cache.values)
        )
        attended: Tensor = self._fmha.memory_efficient_attention_forward(
            grouped, keys, values, batch.memo[key], scale=spec.scale, op=self._decode_op
        )
        return attended.reshape(query.shape)

    def _gathered(self, query: Tensor, cache: LayerCache, batch: Batch, spec: AttentionSpec, first: int) -> Tensor:
        """One sequence at a time, which bounds the copy of its keys."""
        bias, table = self._fmha.attn_bias, batch.tables[cache.group]
        mask = (
            bias.LowerTriangularFromBottomRightLocalAttentionMask(_window_size=spec.window)
            if spec.window
            else bias.LowerTriangularFromBottomRightMask()
        )
        results = []
        for index, queries in enumerate(query.split(batch.query_counts[first:]), first):
            end = batch.key_counts[index]
            start = max(0, end - len(queries) - spec.window + 1) // BLOCK_SIZE if spec.window else 0
            blocks = table[index, start : -(-end // BLOCK_SIZE)]
            keys, values = (
                half[blocks]
                .flatten(0, 1)[None, : end - start * BLOCK_SIZE]
                .repeat_interleave(query.shape[1] // cache.kv_heads, dim=2)
                for half in (cache.keys, cache.values)
            )
            results += self._fmha.memory_efficient_attention_forward(
                queries[None], keys, values, mask, scale=spec.scale, op=self._fmha.cutlass.FwOp
            )
        return torch.cat(results)
