"""Tensor parallelism on one machine."""

import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist

from engine.common import logs
from engine.config import EngineConfig
from engine.distributed.group import join
from engine.errors import ConfigError, EngineError, option
from engine.executor.base import LocalExecutor
from engine.executor.processes import Ranks
from engine.executor.watchdog import Watchdog, step_timeout
from engine.runner.loading import Placement
from engine.scheduling.plan import Limits, Masks, Plan, StepResult

SHARE_GPU = "ENGINE_SHARE_GPU"


def rank_environments(size: int, device_type: str, *, share_gpu: bool = False) -> list[dict[str, str]]:
    """Each rank listens on loopback only, on ports that the system picks."""
    environment = {
        "OMP_NUM_THREADS": "1",
        "NCCL_RAS_ENABLE": "0",  # From NCCL 2.24 on, this service takes a fixed port.
        "ENGINE_LOG_LEVEL": logs.level_name(),
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    if device_type == "cpu":
        return [{**environment, "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // size))}] * size
    return [{**environment, **gpu_sharing_variables(rank, size, allowed=share_gpu)} for rank in range(size)]


def gpu_sharing_variables(rank: int, ranks_here: int, *, allowed: bool) -> dict[str, str]:
    gpus = torch.cuda.device_count()
    if ranks_here <= gpus:
        return {}
    if not allowed:
        raise ConfigError(
            f"This machine is to run {ranks_here} ranks, but has {gpus} visible GPU(s). Lower "
            f"{option('tensor_parallel_size')}, or for a test, set {SHARE_GPU}=1 to let ranks share a GPU, slowly."
        )
    # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
    return {"NCCL_IB_DISABLE": "1", "NCCL_HOSTID": f"engine-rank-{rank}"}


def place(device_type: str, rank: int, size: int) -> Placement:
    """Choose the device of one of this machine's `size` ranks."""
    join_here = partial(join, ranks_here=size)
    if device_type == "cpu":
        return Placement(torch.device("cpu"), size, join_here)
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(rank % gpus)
    return Placement(torch.device("cuda", rank % gpus), len(range(rank % gpus, size, gpus)), join_here)


def meet(device_type: str, rank: int, size: int, rendezvous: Path) -> Placement:
    """Set up the process group of ranks that `Ranks` started."""
    placement = place(device_type, rank, size)
    store = dist.FileStore(str(rendezvous), size)  # type: ignore[attr-defined]
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size)
    return placement


class _RankExecutor(LocalExecutor):
    def __init__(self, config: EngineConfig, folder: Path, rank: int, size: int, rendezvous: Path) -> None:
        # The parent keeps the time.
        super().__init__(replace(config, step_timeout=math.inf), folder, meet(config.device, rank, size, rendezvous))

    def get_limits(self) -> Limits:
        return self.limits


class ParallelExecutor:
    def __init__(self, config: EngineConfig, folder: Path) -> None:
        share_gpu = os.environ.get(SHARE_GPU) == "1"
        environments = rank_environments(config.tensor_parallel_size, config.device, share_gpu=share_gpu)
        self.ranks = Ranks(environments, _RankExecutor, config, folder)
        self.limits: Limits = self.ranks.call("get_limits")
        self.watchdog = Watchdog(step_timeout(config, self.limits), lambda failure, _: self.ranks.abort(failure))

    @property
    def failure(self) -> EngineError | None:
        return self.ranks.failure or self.watchdog.failure

    def submit(self, plan: Plan) -> None:
        self.watchdog.run(partial(self.ranks.call, "submit", plan, reply=False))

    def draw(self, masks: Masks) -> None:
        self.watchdog.run(partial(self.ranks.call, "draw", masks, reply=False))

    def collect(self) -> StepResult:
        result: StepResult = self.watchdog.run(self.ranks.call, "collect")
        return result

    def draft(self, plans: list[Plan]) -> list[list[int]]:
        tokens: list[list[int]] = self.watchdog.run(self.ranks.call, "draft", plans)
        return tokens

    def reset(self) -> None:
        if self.failure is None:
            self.watchdog.run(partial(self.ranks.call, "reset", reply=False))

    def ranks_agree(self, value: int) -> bool:
        return True

    def close(self) -> None:
        self.ranks.close()
