"""Ranks that torchrun started, on one machine or several. Each runs the whole program, and they keep in step."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

import torch
import torch.distributed as dist

from engine.config import EngineConfig
from engine.errors import ConfigError, EngineError, option
from engine.executor import sentinel
from engine.executor.base import LocalExecutor
from engine.executor.heartbeat import SILENCE_SECONDS, STOPPED_RANKS_TURN, connect
from engine.executor.leading import Channel, Message
from engine.executor.parallel import SHARE_GPU, gpu_sharing_variables, place
from engine.runner.loading import Placement
from engine.scheduling.plan import Masks, Plan


def launched() -> bool:
    return dist.is_torchelastic_launched()


class TorchrunExecutor(LocalExecutor):
    def __init__(self, config: EngineConfig, folder: Path) -> None:
        where = _placement(config)
        self._followers: Channel | None = None
        self._heartbeat = connect()
        patience = min(config.step_timeout or SILENCE_SECONDS, SILENCE_SECONDS)
        self._sentinel = sentinel.post(os.environ["RANK"], patience + STOPPED_RANKS_TURN)
        with self._heartbeat.together():
            super().__init__(config, folder, where, self._heartbeat.end)

    @property
    def failure(self) -> EngineError | None:
        return super().failure or self._heartbeat.failure

    def submit(self, plan: Plan) -> None:
        self._announce(plan)
        with self._heartbeat.together():
            super().submit(plan)

    def draw(self, masks: Masks) -> None:
        self._announce(masks)
        with self._heartbeat.together():
            super().draw(masks)

    def draft(self, plans: list[Plan]) -> list[list[int]]:
        self._announce(plans)
        with self._heartbeat.together():
            return super().draft(plans)

    @contextmanager
    def leading(self) -> Iterator[None]:
        """On rank 0. Inside this block its steps are also taken by the other ranks, which `follow`."""
        self._followers = Channel()
        yield
        self._followers.share(None)
        self._followers = None

    def follow(self) -> None:
        channel, in_flight = Channel(), 0
        while (plan := channel.share(None)) is not None:
            if isinstance(plan, list):
                self.draft(plan)
                continue
            assert isinstance(plan, Plan)
            self.submit(plan)
            if plan.masked:
                self.draw(cast(Masks, channel.share(None)))
            in_flight += 1
            if in_flight == self.limits.steps_in_flight:
                self.collect()
                in_flight -= 1

    def ranks_agree(self, value: int) -> bool:
        if self._followers:  # They run only plans, and would never answer.
            return True
        with self._heartbeat.together():
            return super().ranks_agree(value)

    def close(self) -> None:
        self._sentinel.close()
        super().close()

    def _announce(self, message: Message) -> None:
        if self._followers:
            self.watchdog.run(self._followers.share, message)


def local_gpu() -> int:
    """For a model on one rank, of which every process then has its own."""
    return int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count()


def _placement(config: EngineConfig) -> Placement:
    rank, size, local_rank, local_size = (
        int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    )
    if config.tensor_parallel_size != size:
        raise ConfigError(
            f"torchrun started {size} ranks, but {option('tensor_parallel_size')} is {config.tensor_parallel_size}. "
            f"Use {size}."
        )
    if config.device == "cuda":
        os.environ.update(gpu_sharing_variables(rank, local_size, allowed=os.environ.get(SHARE_GPU) == "1"))
    return place(config.device, local_rank, local_size)
