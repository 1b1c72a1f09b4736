"""One step through the model: which rows go how far, and in which graph."""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import takewhile

import torch
from torch import Tensor

from engine.attention.batch import Batch
from engine.attention.prefixes import PrefixPlan, PrefixPlanner
from engine.layers.adapters import Adapters
from engine.layers.model import Model, SplitModel
from engine.runner.graphs import Graphs
from engine.runner.inputs import StepInputs, is_adapted, make_batch, upload
from engine.runner.replays import Replays
from engine.scheduling.plan import Chunk


class Forward:
    """Graphs are captured by sending made-up steps through here, so they cannot disagree with real ones on the trim."""

    def __init__(
        self,
        model: Model,
        graphs: Graphs,
        device: torch.device,
        *,
        trim_prefill: bool,
        replays: Replays | None,
        adapters: Adapters | None = None,
        planner: PrefixPlanner | None = None,
    ) -> None:
        self._replays, self._adapters, self.planner = replays, adapters, planner
        self._model, self._graphs, self._device = model, graphs, device
        self._split = model if trim_prefill and isinstance(model, SplitModel) else None

    def trims(self, rows: int, tail_rows: int) -> bool:
        """Whether the model's tail runs on fewer rows than its trunk."""
        return self._split is not None and tail_rows < rows

    def __call__(self, chunks: Sequence[Chunk], previous: Tensor | None) -> Tensor | None:
        """The head's input for the rows that need logits, or None where there are none."""
        kept, tail_counts = [chunk.kept for chunk in chunks], [chunk.tail_rows for chunk in chunks]
        rows = sum(len(chunk.tokens) for chunk in chunks)
        if not self.trims(rows, sum(tail_counts)):
            (hidden,) = self._stage("whole", self._whole, chunks, rows, previous)
        else:
            assert self._split is not None
            state = self._stage("trunk", self._split.trunk, chunks, rows, previous)
            if not (rows := sum(tail_counts)):
                return None
            index = self._last_rows(chunks, tail_counts)
            chunks = [_last_part(chunk, count) for chunk, count in zip(chunks, tail_counts, strict=True) if count]
            kept = [chunk.kept for chunk in chunks]
            (hidden,) = self._stage("tail", self._tail, chunks, rows, previous, [part[index] for part in state])
        if not any(kept):
            return None
        return hidden[:rows] if sum(kept) == rows else hidden[self._last_rows(chunks, kept)]

    def _stage(
        self,
        name: str,
        function: Callable[..., Sequence[Tensor]],
        chunks: Sequence[Chunk],
        rows: int,
        previous: Tensor | None,
        state: Sequence[Tensor] = (),
    ) -> Sequence[Tensor]:
        prefixes = None if state else self._shared_prefixes(chunks)
        function = partial(self._with_adapters, function) if self._adapters else function
        if self._replays and name == "whole" and rows == len(chunks):
            return self._replays.run(function, chunks, previous)
        decoding = rows == len(chunks)
        if key := self._graphs.find(name, rows, decoding=decoding, adapted=is_adapted(chunks), shared=bool(prefixes)):
            inputs = StepInputs(chunks, key.rows, prefixes=prefixes).send(self._device, previous)
            return self._graphs.run(key, function, inputs, state)
        batch = make_batch(chunks, previous, self._device, rows=rows, trimmed=bool(state), prefixes=prefixes)
        return function(batch, *state)

    def _shared_prefixes(self, chunks: Sequence[Chunk]) -> PrefixPlan | None:
        if self.planner is None:
            return None
        decodes = list(takewhile(lambda chunk: len(chunk.tokens) == 1, chunks))
        return self.planner.plan([chunk.tables for chunk in decodes], [chunk.start for chunk in decodes])

    def _with_adapters(
        self, function: Callable[..., Sequence[Tensor]], batch: Batch, *state: Tensor
    ) -> Sequence[Tensor]:
        assert self._adapters is not None
        with self._adapters.applied(batch.adapters):
            return function(batch, *state)

    def _whole(self, batch: Batch) -> Sequence[Tensor]:
        return [self._model.whole(batch)]

    def _tail(self, batch: Batch, *state: Tensor) -> Sequence[Tensor]:
        assert self._split is not None
        return [self._split.tail(batch, *state)]

    def _last_rows(self, chunks: Sequence[Chunk], counts: Sequence[int]) -> Tensor:
        rows: list[int] = []
        end = 0
        for chunk, count in zip(chunks, counts, strict=True):
            end += len(chunk.tokens)
            rows += range(end - count, end)
        return upload(rows, torch.int64, self._device)


def _last_part(chunk: Chunk, count: int) -> Chunk:
    dropped = len(chunk.tokens) - count
    return chunk._replace(tokens=chunk.tokens[dropped:], start=chunk.start + dropped) if dropped else chunk
