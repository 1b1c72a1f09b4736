"""What the engine loop needs of its ranks."""

import gc
import os
from pathlib import Path
from typing import Protocol

import torch

from engine.config import EngineConfig
from engine.errors import EngineError, RankError
from engine.executor.processes import FORKED
from engine.executor.watchdog import Stop, Watchdog, interrupt, step_timeout
from engine.runner.loading import Placement, load_runner
from engine.scheduling.plan import Limits, Masks, Plan, StepResult


class Executor(Protocol):
    limits: Limits
    watchdog: Watchdog

    @property
    def failure(self) -> EngineError | None:
        """Set as soon as a rank dies, also between steps, or a step times out. Any thread may read it."""

    def submit(self, plan: Plan) -> None: ...

    def draw(self, masks: Masks) -> None:
        """Must follow a masked plan, before the next is submitted."""

    def collect(self) -> StepResult:
        """The result of the oldest plan that was not collected yet."""

    def draft(self, plans: list[Plan]) -> list[list[int]]:
        """Run these on the draft model, and return the tokens of each."""

    def reset(self) -> None:
        """Forget the plans that were not collected."""

    def ranks_agree(self, value: int) -> bool:
        """Whether every copy of the program gave this value. There are several only under torchrun."""

    def close(self) -> None: ...


class LocalExecutor:
    def __init__(self, config: EngineConfig, folder: Path, placement: Placement, stop: Stop = interrupt) -> None:
        self._device, self._owner = placement.device, os.getpid()
        self.runner = load_runner(config, folder, placement)
        self.limits = self.runner.limits
        self.watchdog = Watchdog(step_timeout(config, self.limits), stop)

    @property
    def failure(self) -> EngineError | None:
        # A fork inherits neither CUDA, nor the threads that OpenMP and gloo would wait for.
        if os.getpid() != self._owner and not self._survives_fork():
            return RankError(FORKED)
        return self.watchdog.failure

    def submit(self, plan: Plan) -> None:
        self.watchdog.run(self.runner.submit, plan)

    def draw(self, masks: Masks) -> None:
        self.watchdog.run(self.runner.draw, masks)

    def collect(self) -> StepResult:
        return self.watchdog.run(self.runner.collect)

    def draft(self, plans: list[Plan]) -> list[list[int]]:
        return self.watchdog.run(self.runner.draft, plans)

    def reset(self) -> None:
        self.runner.reset()

    def ranks_agree(self, value: int) -> bool:
        group = self.runner.group
        return group.minimum(value) == -group.minimum(-value)

    def close(self) -> None:
        del self.runner
        # Freeing would wait for a kernel that hangs.
        if self._device.type == "cuda" and not self.failure:
            gc.collect()
            torch.cuda.empty_cache()

    def _survives_fork(self) -> bool:
        return self._device.type == "cpu" and self.runner.group.size == 1 and torch.get_num_threads() == 1
