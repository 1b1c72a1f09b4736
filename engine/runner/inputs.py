"""From a plan's chunks to tensors on the device."""

import math
from array import array
from collections.abc import Iterable, Sequence
from functools import partial
from itertools import accumulate, chain, repeat
from operator import add
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from engine.attention.batch import INPUTS, Batch
from engine.attention.prefixes import PrefixPlan
from engine.config import BLOCK_SIZE
from engine.scheduling.plan import NO_ADAPTER, NO_STATE, Chunk

_line = partial(array, "i")
# What has an entry for each row comes first, and the tables last. So all that a graph holds, but those, is one run.
_LAYOUT = sorted(INPUTS.items(), key=lambda each: ("rows" not in each[1]) + ("blocks" in each[1]))


def upload(values: ArrayLike, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Copy to the device without waiting for the work that is queued on it."""
    tensor = torch.as_tensor(values, dtype=dtype)
    if device.type == "cpu":
        return tensor
    pinned = torch.empty_like(tensor, pin_memory=True)
    np.copyto(pinned.numpy(), tensor.numpy())  # A large copy would wake torch's threads, which then spin for a while.
    return pinned.to(device, non_blocking=True)


def upload_records(rows: Sequence[tuple[float, ...]], record: np.dtype[np.void], device: torch.device) -> Tensor:
    """Fields of several types in one copy, as a row of int32 words for each record."""
    return upload(np.array(rows, record).view(np.int32).reshape(len(rows), -1), torch.int32, device)


class StepInputs:
    """All that `Batch` declares, in one buffer, so that it takes one copy to reach the device."""

    def __init__(self, chunks: Sequence[Chunk], rows: int, blocks: int = 0, prefixes: PrefixPlan | None = None) -> None:
        """Pads to `rows` with rows that write no KV. With `blocks`, the tables have room for that many a sequence.

        Where every chunk has one token, each padding row is an empty sequence of its own, as a decode graph needs.
        """
        self._decodes = next((index for index, chunk in enumerate(chunks) if len(chunk.tokens) > 1), rows)
        self._rows, self._sequences = rows, rows if self._decodes == rows else len(chunks)
        extents = {
            "rows": rows,
            "ends": 2,
            "groups": len(chunks[0].tables),
            "sequences": self._sequences,
            "bounds": self._sequences + 1,
            "blocks": blocks or max([len(chunk.tables[0]) for chunk in chunks]),
        }
        self._prefixes = prefixes
        if prefixes:
            extents |= {"lines": len(prefixes.lines), "records": prefixes.size(self._sequences)}
        optional = {"adapters": is_adapted(chunks), "floors": chunks[0].floor is not None, "prefixes": bool(prefixes)}
        optional["states"] = chunks[0].states is not None
        self._places, end = {}, 0
        for name, axes in _LAYOUT:
            if optional.get(name, True):
                shape = [extents[axis] for axis in axes]
                start = end + -end % 4  # A multiple of 16 bytes.
                end = start + math.prod(shape)
                self._places[name] = start, end, shape
                if "rows" in axes:
                    self._rows_end = end
        self._buffer = array("i", bytes(4 * end))
        self.fill(chunks)

    def fill(self, chunks: Sequence[Chunk]) -> None:
        """Take the chunks of another step of the same shape. On the CPU, a batch made earlier then holds them too.

        It is plain Python, since a step leaves the CPU's caches cold, and numpy would then take many times as long.
        """
        fed, starts, tables, _, adapters, floors, states = zip(*chunks, strict=True)
        counts, tokens = list(map(len, fed)), list(chain.from_iterable(fed))
        spans = list(map(range, starts, map(add, starts, counts)))
        spare_rows, spare_sequences = self._rows - len(tokens), self._sequences - len(chunks)
        self._counts, self._ends = counts + [1] * spare_sequences, [span.stop for span in spans] + [0] * spare_sequences
        self._refers_back = min(tokens) < 0
        groups = list(zip(*tables, strict=True))
        # Each input, as lines along its last axis. What a short line leaves is padding.
        lines: dict[str, Iterable[array[int]]] = {
            "token_ids": [_line(tokens)],
            "positions": [_line(list(chain.from_iterable(spans)))],
            "slots": [_line(_slots(group, spans) + [-1] * spare_rows) for group in groups],
            "tables": chain.from_iterable(group + (_line(),) * spare_sequences for group in groups),
            "query_start": [_line([0, *accumulate(self._counts)])],
            "seq_lens": [_line(self._ends)],
        }
        if "adapters" in self._places:
            lines["adapters"] = [
                _line([*chain.from_iterable(map(repeat, adapters, counts)), *[NO_ADAPTER] * spare_rows])
            ]
        if "floors" in self._places:
            lines["floors"] = [_line(floors)]
        if "states" in self._places:
            lines["states"] = map(_line, zip(*states, *[(NO_STATE, NO_STATE)] * spare_sequences, strict=True))
        if self._prefixes:
            lines["prefixes"] = map(_line, self._prefixes.lines)
        buffer = self._buffer
        for name, (start, end, shape) in self._places.items():
            for at, line in zip(range(start, end, shape[-1]), lines[name], strict=True):
                buffer[at : at + len(line)] = line

    def send(self, device: torch.device, previous: Tensor | None) -> "StepInputs":
        self._sent = upload(np.frombuffer(self._buffer, np.int32), torch.int32, device)
        self.take_draws(previous)
        return self

    def take_draws(self, previous: Tensor | None) -> None:
        """Fill in the tokens that stand for the last step's draws, which `previous` holds."""
        if self._refers_back:
            assert previous is not None
            ids = self.tensor("token_ids")
            torch.where(ids < 0, previous[(~ids).clamp_(min=0)], ids, out=ids)

    def tensor(self, name: str) -> Tensor:
        start, end, shape = self._places[name]
        return self._sent[start:end].view(shape) if len(shape) > 1 else self._sent[start:end]

    def leading(self, *, by_row: bool) -> Tensor:
        """Every input but the tables, or only those with an entry for each row. Attention alone reads the others."""
        return self._sent[: self._rows_end if by_row else self._places["tables"][0]]

    def batch(self, *, trimmed: bool = False) -> Batch:
        inputs: dict[str, Any] = {name: self.tensor(name) for name in self._places}
        inputs |= {name: list(tensor) for name, tensor in inputs.items() if INPUTS[name][0] == "groups"}
        return Batch(
            **inputs,
            query_counts=self._counts,
            key_counts=self._ends,
            num_decodes=self._decodes,
            max_query_len=max(self._counts),
            trimmed=trimmed,
        )


def _slots(tables: "Sequence[array[int]]", spans: Sequence[range]) -> list[int]:
    pairs = zip(tables, spans, strict=True)
    return [table[at // BLOCK_SIZE] * BLOCK_SIZE + at % BLOCK_SIZE for table, span in pairs for at in span]


def is_adapted(chunks: Sequence[Chunk]) -> bool:
    return max([chunk.adapter for chunk in chunks]) != NO_ADAPTER


def make_batch(
    chunks: Sequence[Chunk],
    previous: Tensor | None,
    device: torch.device,
    *,
    rows: int,
    trimmed: bool = False,
    prefixes: PrefixPlan | None = None,
) -> Batch:
    return StepInputs(chunks, rows, prefixes=prefixes).send(device, previous).batch(trimmed=trimmed)
