"""CUDA graphs: whole for decode steps, and in pieces between the steps that read sequences for the others."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import Tensor

from engine.attention.backend import AttentionSpec, Backend
from engine.attention.batch import Batch
from engine.attention.kv_cache import LayerCache
from engine.runner.inputs import StepInputs

MAX_GRAPH_ROWS = 512
# Steps are padded up to one of these. Past the last, a step is long enough to hide its launches.
DECODE_ROWS = (1, 2, 4, *range(8, 257, 8), *range(288, MAX_GRAPH_ROWS + 1, 32))
# An engine that tries drafts has these too, since a lone sequence's then go unpadded.
DRAFT_ROWS = tuple(sorted({*DECODE_ROWS, 3, 5, 6, 12}))
# For graphs in pieces, and for decodes that share prefixes.
COARSE_ROWS = (8, 16, 32, 64, 96, 128, 192, 256, 320, 384, MAX_GRAPH_ROWS)


class Key(NamedTuple):
    stage: str
    rows: int
    whole: bool
    """Attention is inside the graph."""
    adapted: bool
    shared: bool
    """That attention reads shared prefixes first. Other steps thus launch nothing for them."""


class _Call(NamedTuple):
    step: Callable[..., None]
    tensors: list[Tensor]


@dataclass
class _Recording:
    whole: bool
    batch: Batch
    inputs: Tensor
    """The memory of those in `batch` that the graph reads, but for the tables."""
    tables: Tensor
    state: list[Tensor]
    pieces: list[torch.cuda.CUDAGraph] = field(default_factory=list)
    between: list[_Call] = field(default_factory=list)
    outputs: list[Tensor] = field(default_factory=list)


class Graphs(Backend):
    """It stands between the layers and their backend, to cut a capture at each step that it cannot hold."""

    def __init__(self, backend: Backend, max_blocks: int, *, drafts: bool = False) -> None:
        self.name, self.reads_unused_rows = backend.name, backend.reads_unused_rows
        self.shares_prefixes = backend.shares_prefixes
        self._backend, self._max_blocks = backend, max_blocks
        self._decode_rows = DRAFT_ROWS if drafts else DECODE_ROWS
        self._recordings: dict[Key, _Recording] = {}
        self._warm: set[Key] = set()
        self._tables = torch.empty(0, 0, 0)
        self._capturing = False
        self._cutting: _Recording | None = None

    def lacks(self, spec: AttentionSpec, dtype: torch.dtype) -> str | None:
        return self._backend.lacks(spec, dtype)

    def attend(self, query: Tensor, cache: LayerCache, batch: Batch, spec: AttentionSpec, out: Tensor) -> None:
        if self._cutting is None:
            self._backend.attend(query, cache, batch, spec, out)
        else:
            self.by_sequence(partial(self._attend, cache, spec), batch, query, out)

    def by_sequence(self, step: Callable[..., None], batch: Batch, *tensors: Tensor, by_length: bool = False) -> None:
        if self._cutting is None or (self._cutting.whole and not by_length):
            step(batch, *tensors)
            return
        self._cutting.pieces[-1].capture_end()
        self._cutting.between.append(_Call(step, [_unowned(tensor) for tensor in tensors]))
        self._begin_piece(self._cutting)

    @contextmanager
    def capturing(self) -> Iterator[None]:
        """Inside, steps are recorded and give no results. Send the largest first: the rest reuse their memory."""
        self._pool = torch.cuda.graph_pool_handle()
        stream = torch.cuda.Stream()
        torch.cuda.synchronize()
        self._capturing = True
        try:
            with torch.cuda.stream(stream):
                yield
        finally:
            self._capturing = False
        torch.cuda.synchronize()

    def clear(self) -> None:
        self._recordings.clear()

    def find(self, stage: str, rows: int, *, decoding: bool, adapted: bool, shared: bool = False) -> Key | None:
        if rows > MAX_GRAPH_ROWS:
            return None
        whole = decoding and self._backend.capturable
        sizes = self._decode_rows if whole and not shared else COARSE_ROWS
        key = Key(stage, sizes[bisect_left(sizes, rows)], whole, adapted, whole and shared)
        return key if self._capturing or key in self._recordings else None

    def run(
        self, key: Key, function: Callable[..., Sequence[Tensor]], inputs: StepInputs, state: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """The results are valid until the next graph runs."""
        if self._capturing:
            if key not in self._recordings:
                self._recordings[key] = self._record(key, function, inputs, state)
            return self._recordings[key].outputs
        recording = self._recordings[key]
        recording.inputs.copy_(inputs.leading(by_row=not key.whole))
        if key.whole:
            tables = inputs.tensor("tables")
            recording.tables[:, : key.rows, : tables.shape[2]] = tables
        for fixed, part in zip(recording.state, state, strict=True):
            fixed[: len(part)] = part
        if recording.between:
            batch = inputs.batch(trimmed=bool(state))
            for piece, call in zip(recording.pieces, recording.between, strict=False):
                piece.replay()
                call.step(batch, *call.tensors)
        recording.pieces[-1].replay()
        return recording.outputs

    def _attend(self, cache: LayerCache, spec: AttentionSpec, batch: Batch, query: Tensor, out: Tensor) -> None:
        self._backend.attend(query, cache, batch, spec, out)

    def _record(
        self, key: Key, function: Callable[..., Sequence[Tensor]], inputs: StepInputs, state: Sequence[Tensor]
    ) -> _Recording:
        batch = inputs.batch(trimmed=bool(state))
        if key.whole:
            # All graphs share these, which at a long context would otherwise take gigabytes.
            if self._tables.shape[1] < key.rows:
                self._tables = batch.positions.new_zeros((len(batch.tables), key.rows, self._max_blocks))
            batch = replace(batch, tables=list(self._tables[:, : key.rows]))
        fixed_state = [part.new_zeros((key.rows, *part.shape[1:])) for part in state]
        recording = _Recording(key.whole, batch, inputs.leading(by_row=not key.whole), self._tables, fixed_state)
        if (kind := key._replace(rows=0)) not in self._warm:
            # Libraries set themselves up at first use, which a capture does not allow.
            function(batch, *recording.state)
            batch.memo.clear()
            self._warm.add(kind)
        self._begin_piece(recording)
        self._cutting = recording
        try:
            recording.outputs = [_unowned(output) for output in function(batch, *recording.state)]
        finally:
            self._cutting = None
            recording.pieces[-1].capture_end()
        vars(batch).pop("embedded", None)
        batch.memo.clear()
        return recording

    def _begin_piece(self, recording: _Recording) -> None:
        recording.pieces.append(torch.cuda.CUDAGraph())
        # NCCL's proxy thread makes CUDA calls of its own, which the default mode would take for errors.
        recording.pieces[-1].capture_begin(self._pool, capture_error_mode="thread_local")


def _unowned(tensor: Tensor) -> Tensor:
    """A view that does not keep its memory from being reused, so all layers and graphs can share one small pool."""
    storage = tensor.untyped_storage()
    interface = {"shape": (storage.nbytes(),), "typestr": "|u1", "data": (storage.data_ptr(), False), "version": 2}
    raw = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=tensor.device)
    return raw.view(tensor.dtype).as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())
