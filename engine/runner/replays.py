"""Decode steps on the CPU, where Python would otherwise take a good part of a small model's time."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from engine.attention.batch import Batch
from engine.native.recording import Recording
from engine.runner.inputs import StepInputs, is_adapted, make_batch
from engine.scheduling.plan import Chunk

# A recording keeps every intermediate result, and with more rows than this Python hardly counts.
MAX_REPLAY_ROWS = 32
# Recording a step costs what a few replays save, so it waits until the batch has kept its size for this many.
STEADY_STEPS = 4
_CPU = torch.device("cpu")

Step = Callable[[Batch], Sequence[Tensor]]


class _RecordedStep:
    """Making one runs the step. Later ones are written over its inputs."""

    def __init__(self, step: Step, inputs: StepInputs, previous: Tensor | None) -> None:
        self._inputs, self._batch = inputs, inputs.batch(_CPU, previous)
        self.recording = Recording(lambda: step(self._batch))

    def replay(self, chunks: Sequence[Chunk], previous: Tensor | None) -> Sequence[Tensor]:
        self._inputs.fill(chunks)
        self._inputs.take_draws(self._batch.token_ids, previous)
        return self.recording.replay()


class Replays:
    """The CPU's `Graphs`. It holds one recording, and pads nothing, since on a CPU no row is free."""

    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self._shape, self._streak = (0, False), 0
        self._recorded: dict[tuple[int, bool], _RecordedStep] = {}

    def run(self, step: Step, chunks: Sequence[Chunk], previous: Tensor | None) -> Sequence[Tensor]:
        """Run a step in which every chunk has one token. The results are valid until the next."""
        rows, _ = shape = len(chunks), is_adapted(chunks)
        self._shape, self._streak = shape, self._streak + 1 if shape == self._shape else 1
        if shape in self._recorded:
            return self._recorded[shape].replay(chunks, previous)
        if self._streak < STEADY_STEPS or rows > MAX_REPLAY_ROWS:
            return step(make_batch(chunks, previous, _CPU, rows=rows))
        self._recorded.clear()  # So that two never hold memory at once.
        self._recorded[shape] = _RecordedStep(step, StepInputs(chunks, rows, self._max_blocks), previous)
        return self._recorded[shape].recording.outputs
