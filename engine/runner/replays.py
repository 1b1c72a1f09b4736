"""Decode steps on the CPU, where Python would otherwise take a quarter of a small model's time."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from engine.attention.batch import Batch
from engine.native.recording import Recording
from engine.runner.graphs import Key

# A recording keeps every intermediate result, and with more rows than this Python hardly counts.
MAX_REPLAY_ROWS = 32
# Recording a step costs what a few replays save, so it waits until the batch has kept its size for this many.
STEADY_STEPS = 4


class Replays:
    """Stands where `Graphs` does on a GPU. It holds one recording, and pads nothing: on a CPU no row is free."""

    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self._last: Key | None = None
        self._streak = 0
        self._recorded: tuple[Key, Batch, Recording] | None = None

    def find(self, stage: str, rows: int, *, decoding: bool) -> Key | None:
        key = Key(stage, rows, True) if stage == "whole" and decoding and rows <= MAX_REPLAY_ROWS else None
        self._streak = self._streak + 1 if key == self._last else 1
        self._last = key
        return key if self._streak >= STEADY_STEPS or (self._recorded and self._recorded[0] == key) else None

    def run(
        self, key: Key, function: Callable[..., Sequence[Tensor]], batch: Batch, state: Sequence[Tensor]
    ) -> Sequence[Tensor]:
        """The results are valid until the next step."""
        if self._recorded and self._recorded[0] == key:
            _, fixed, recording = self._recorded
            for target, source in zip(_inputs(fixed), _inputs(batch), strict=True):
                target.copy_(source)
            _copy_tables(fixed, batch)
            return recording.replay()
        self._recorded = None
        fixed = replace(batch, tables=[table.new_zeros((key.rows, self._max_blocks)) for table in batch.tables])
        _copy_tables(fixed, batch)
        recording = Recording(lambda: function(fixed, *state))
        self._recorded = key, fixed, recording
        return recording.outputs


def _inputs(batch: Batch) -> list[Tensor]:
    return [batch.token_ids, batch.positions, batch.seq_lens, *batch.slots]


def _copy_tables(fixed: Batch, batch: Batch) -> None:
    for target, source in zip(fixed.tables, batch.tables, strict=True):
        target[:, : source.shape[1]] = source
