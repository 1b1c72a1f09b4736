"""Attention by FlashAttention-4, which compiles each kernel variant at first use."""

import torch
from torch import Tensor

from engine.attention.backend import AttentionSpec, Backend
from engine.attention.batch import Batch
from engine.attention.kv_cache import LayerCache
from engine.errors import InstallationError


class FlashAttnBackend(Backend):
    name = "flash-attn"

    def __init__(self) -> None:
        from flash_attn.cute import flash_attn_varlen_func

        self._attention = flash_attn_varlen_func
        major, minor = torch.cuda.get_device_capability()
        if major < 9:
            raise InstallationError(f"it reads a paged cache from GPU architecture 9.0 on, and this is {major}.{minor}")
        self._max_head_size = 256 if major == 9 else 128

    def lacks(self, spec: AttentionSpec, dtype: torch.dtype) -> str | None:
        if spec.sinks is not None:
            return "attention sinks"
        if dtype == torch.float32:
            return "float32"
        if spec.head_size % 8 or spec.head_size > self._max_head_size:
            return f"a head size of {spec.head_size} (it takes multiples of 8 up to {self._max_head_size})"
        return None

    def attend(self, query: Tensor, cache: LayerCache, batch: Batch, spec: AttentionSpec, out: Tensor) -> None:
        rows = sum(batch.query_counts)
        attended, _ = self._attention(
            query[:rows],
            cache.keys,
            cache.values,
            cu_seqlens_q=batch.query_start,
            max_seqlen_q=batch.max_query_len,
            seqused_k=batch.seq_lens,
            page_table=batch.tables[cache.group],
            softmax_scale=spec.scale,
            causal=True,
            window_size=(spec.window - 1, 0) if spec.window else (None, None),
            softcap=spec.soft_cap,
        )
        out[:rows] = attended
