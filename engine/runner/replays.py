"""Decode steps on the CPU, where Python would otherwise take a good part of a small model's time."""

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from engine.attention.batch import Batch
from engine.native.recording import Recording
from engine.runner.inputs import StepInputs, is_adapted, make_batch
from engine.scheduling.plan import Chunk

# Recordings keep every intermediate result, so they have at most this many rows in all. Python hardly counts
# in a larger step.
MAX_REPLAY_ROWS = 32
# Recording a step costs what a few replays save, so it waits until this many have had its size.
STEADY_STEPS = 4
_CPU = torch.device("cpu")

Step = Callable[[Batch], Sequence[Tensor]]


class _RecordedStep:
    """Making one runs the step. Later ones are written over its inputs."""

    def __init__(self, step: Step, inputs: StepInputs, previous: Tensor | None) -> None:
        self._inputs, batch = inputs, inputs.send(_CPU, previous).batch()
        self.recording = Recording(lambda: step(batch))

    def replay(self, chunks: Sequence[Chunk], previous: Tensor | None) -> Sequence[Tensor]:
        self._inputs.fill(chunks)
        self._inputs.take_draws(previous)
        return self.recording.replay()


class Replays:
    """The CPU's `Graphs`. It pads nothing, since on a CPU no row is free."""

    def __init__(self, max_blocks: int) -> None:
        self._max_blocks = max_blocks
        self._shape, self._streak = (0, False), 0
        self._seen: Counter[tuple[int, bool]] = Counter()
        self._recorded: dict[tuple[int, bool], _RecordedStep] = {}

    def run(self, step: Step, chunks: Sequence[Chunk], previous: Tensor | None) -> Sequence[Tensor]:
        """Run a step in which every chunk has one token. The results are valid until the next."""
        rows, _ = shape = len(chunks), is_adapted(chunks)
        self._shape, self._streak = shape, self._streak + 1 if shape == self._shape else 1
        if shape in self._recorded:
            return self._recorded[shape].replay(chunks, previous)
        # Drafts vary the size from step to step. Only a size that is kept in a row takes the others' place.
        self._seen[shape] += 1
        fits = rows + sum(held for held, _ in self._recorded) <= MAX_REPLAY_ROWS
        if (self._seen[shape] if fits else self._streak) < STEADY_STEPS or rows > MAX_REPLAY_ROWS:
            return step(make_batch(chunks, previous, _CPU, rows=rows))
        if not fits:
            self._recorded.clear()
            self._seen.clear()
        self._recorded[shape] = _RecordedStep(step, StepInputs(chunks, rows, self._max_blocks), previous)
        return self._recorded[shape].recording.outputs
