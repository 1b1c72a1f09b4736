"""Decode steps on the CPU, where Python would otherwise take a good part of a small model's time."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor

from engine.attention.batch import Batch
from engine.config import BLOCK_SIZE
from engine.native.recording import Recording
from engine.scheduling.plan import Chunk

# A recording keeps every intermediate result, and with more rows than this Python hardly counts.
MAX_REPLAY_ROWS = 32
# Recording a step costs what a few replays save, so it waits until the batch has kept its size for this many.
STEADY_STEPS = 4

Step = Callable[[Batch], Sequence[Tensor]]


class _RecordedStep:
    """Making one runs the step. Later ones write their few numbers straight into its batch."""

    def __init__(self, step: Step, batch: Batch, max_blocks: int) -> None:
        self.rows = len(batch.token_ids)
        tables = [table.new_zeros((self.rows, max_blocks)) for table in batch.tables]
        for wide, table in zip(tables, batch.tables, strict=True):
            wide[:, : table.shape[1]] = table
        self.recording = Recording(lambda: step(replace(batch, tables=tables)))
        self._ids, self._positions = batch.token_ids.numpy(), batch.positions.numpy()
        self._lengths = batch.seq_lens.numpy()
        self._groups = [(slots.numpy(), table.numpy()) for slots, table in zip(batch.slots, tables, strict=True)]

    def replay(self, chunks: Sequence[Chunk], previous: Tensor | None) -> Sequence[Tensor]:
        for row, chunk in enumerate(chunks):
            (token,) = chunk.tokens
            self._ids[row] = token if token >= 0 or previous is None else previous[~token]
            self._positions[row], self._lengths[row] = chunk.start, chunk.start + 1
            block, offset = divmod(chunk.start, BLOCK_SIZE)
            for (slots, tables), table in zip(self._groups, chunk.tables, strict=True):
                slots[row] = table[block] * BLOCK_SIZE + offset
                tables[row, : len(table)] = table
        return self.recording.replay()


class Replays:
    """The CPU's `Graphs`. It holds one recording, and pads nothing, since on a CPU no row is free."""

    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self._rows = self._streak = 0
        self._recorded: _RecordedStep | None = None

    def run(
        self, step: Step, chunks: Sequence[Chunk], previous: Tensor | None, make_batch: Callable[[], Batch]
    ) -> Sequence[Tensor]:
        """Run a step in which every chunk has one token. The results are valid until the next."""
        self._rows, self._streak = len(chunks), self._streak + 1 if len(chunks) == self._rows else 1
        if self._recorded and self._recorded.rows == self._rows:
            return self._recorded.replay(chunks, previous)
        if self._streak < STEADY_STEPS or self._rows > MAX_REPLAY_ROWS:
            return step(make_batch())
        self._recorded = None  # So that two never hold memory at once.
        self._recorded = _RecordedStep(step, make_batch(), self._max_blocks)
        return self._recorded.recording.outputs
