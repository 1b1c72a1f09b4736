"""Tensor parallelism on one machine."""

import logging
import os
from pathlib import Path

import torch
import torch.distributed as dist

from engine.config import EngineConfig
from engine.distributed.group import join
from engine.errors import ConfigError
from engine.executor.base import LocalExecutor
from engine.executor.processes import Ranks
from engine.runner.runner import Placement
from engine.scheduling.plan import Limits, Plan, StepResult

SHARE_GPU = "ENGINE_SHARE_GPU"


def rank_environments(size: int, device_type: str, *, share_gpu: bool = False) -> list[dict[str, str]]:
    """Each rank listens on loopback only, on ports that the system picks."""
    environment = {
        "OMP_NUM_THREADS": "1",
        "NCCL_RAS_ENABLE": "0",  # From NCCL 2.24 on, this service takes a fixed port.
        "ENGINE_LOG_LEVEL": logging.getLevelName(logging.getLogger("engine").getEffectiveLevel()),
        **os.environ,
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
    }
    if device_type == "cpu":
        environment["OMP_NUM_THREADS"] = str(max(1, torch.get_num_threads() // size))
    elif size > (gpus := torch.cuda.device_count()):
        if not share_gpu:
            raise ConfigError(
                f"tensor_parallel_size is {size}, but only {gpus} GPU(s) are visible. Lower it, or for a test, set "
                f"{SHARE_GPU}=1 to let ranks share a GPU, slowly."
            )
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        return [{**environment, "NCCL_IB_DISABLE": "1", "NCCL_HOSTID": f"engine-rank-{n}"} for n in range(size)]
    return [environment] * size


def place(device_type: str, rank: int, size: int) -> Placement:
    """Choose the device of one of this machine's `size` ranks."""
    if device_type == "cpu":
        return Placement(torch.device("cpu"), size, join)
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(rank % gpus)
    return Placement(torch.device("cuda", rank % gpus), len(range(rank % gpus, size, gpus)), join)


def meet(device_type: str, rank: int, size: int, rendezvous: Path) -> Placement:
    """Set up the process group of ranks that `Ranks` started."""
    placement = place(device_type, rank, size)
    dist.init_process_group("gloo", store=dist.FileStore(str(rendezvous), size), rank=rank, world_size=size)
    return placement


class _RankExecutor(LocalExecutor):
    def __init__(self, config: EngineConfig, folder: Path, rank: int, size: int, rendezvous: Path) -> None:
        super().__init__(config, folder, meet(config.device, rank, size, rendezvous))

    def get_limits(self) -> Limits:
        return self.limits


class ParallelExecutor:
    def __init__(self, config: EngineConfig, folder: Path) -> None:
        share_gpu = os.environ.get(SHARE_GPU) == "1"
        environments = rank_environments(config.tensor_parallel_size, config.device, share_gpu=share_gpu)
        self.ranks = Ranks(environments, _RankExecutor, config, folder)
        self.limits: Limits = self.ranks.call("get_limits")

    def submit(self, plan: Plan) -> None:
        self.ranks.call("submit", plan, reply=False)

    def collect(self) -> StepResult:
        result: StepResult = self.ranks.call("collect")
        return result

    def reset(self) -> None:
        if self.ranks.failure is None:
            self.ranks.call("reset", reply=False)

    def close(self) -> None:
        self.ranks.close()
