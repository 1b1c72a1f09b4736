"""Measures the GPU memory that NCCL keeps for collectives inside CUDA graphs."""

from pathlib import Path

import torch

from engine.executor.launch import resolve_device
from engine.executor.parallel import meet, rank_environments
from engine.executor.processes import Ranks

RANKS, GRAPHS, ALL_REDUCES = 2, 35, 64
LIMIT_MIB = 512


class _Probe:
    def __init__(self, rank: int, size: int, rendezvous: Path) -> None:
        placement = meet("cuda", rank, size, rendezvous)
        self._group, self._sharers = placement.join(placement.device), placement.sharers

    def added_bytes(self) -> int:
        """Over the GPUs of all ranks."""
        tensor = self._group.all_reduce(torch.zeros(256, 4096, dtype=torch.float16, device="cuda"))
        before = self._free()
        graphs = [torch.cuda.CUDAGraph() for _ in range(GRAPHS)]
        for graph in graphs:
            with torch.cuda.graph(graph, capture_error_mode="thread_local"):
                for _ in range(ALL_REDUCES):
                    self._group.all_reduce(tensor)
        added = torch.tensor([(before - self._free()) // self._sharers], device="cuda")
        # Destroying a graph waits for NCCL, and this process is about to be killed anyway.
        self._graphs = graphs
        return int(self._group.all_reduce(added))

    def _free(self) -> int:
        torch.cuda.synchronize()
        self._group.minimum(0)
        free, _ = torch.cuda.mem_get_info()
        self._group.minimum(0)
        return free


def measure_mib() -> int:
    """With the NCCL that the engine would choose. The ranks share a GPU where there is only one."""
    resolve_device("cuda")
    ranks = Ranks(rank_environments(RANKS, "cuda", share_gpu=True), _Probe)
    try:
        return int(ranks.call("added_bytes")) // 2**20
    finally:
        ranks.close()


def verdict(added_mib: int) -> str | None:
    if added_mib <= LIMIT_MIB:
        return None
    return (
        f"With this NCCL, {GRAPHS} CUDA graphs of {ALL_REDUCES} all-reduces added {added_mib} MiB, and the limit is "
        f"{LIMIT_MIB}. Set NCCL_CUMEM_ENABLE=0, or use the bundled NCCL or 2.22.3 or later."
    )
