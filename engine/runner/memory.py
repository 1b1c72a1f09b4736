"""How much memory the KV cache may take."""

from pathlib import Path

import psutil
import torch

from engine.distributed.group import Group

GPU_FRACTION = 0.9
HOST_FRACTION = 0.5
# What the driver and the allocator's rounding may still want from a GPU that is otherwise full.
_GPU_RESERVE = 512 * 2**20
_CGROUP_FILES = (
    (Path("/sys/fs/cgroup"), "memory.max", "memory.current"),
    (Path("/sys/fs/cgroup/memory"), "memory.limit_in_bytes", "memory.usage_in_bytes"),
)


class GpuMeter:
    """Counts all that a GPU loses from now on, so also what NCCL and graphs take behind torch's back."""

    def __init__(self) -> None:
        torch.cuda.empty_cache()
        self._free_at_start, self._total = torch.cuda.mem_get_info()

    def spare(self, fraction: float, group: Group) -> int:
        """Bytes left of `fraction` of the GPU, once every rank that shares it has got this far."""
        torch.cuda.synchronize()
        group.minimum(0)
        free, _ = torch.cuda.mem_get_info()
        return min(int(fraction * self._total) - (self._free_at_start - free), free - _GPU_RESERVE)


def free_host_memory(cgroups: Path = Path("/proc/self/cgroup")) -> int:
    """Available memory, within the limits of this process's cgroup and of those above it."""
    free: int = psutil.virtual_memory().available
    lines = cgroups.read_text().splitlines() if cgroups.exists() else []
    own = [Path(line.split(":", 2)[2].lstrip("/")) for line in lines if line.split(":")[1] in ("", "memory")]
    for root, limit_file, usage_file in _CGROUP_FILES:
        for folder in {root / level for path in own for level in (path, *path.parents)}:
            try:
                limit, usage = int((folder / limit_file).read_text()), int((folder / usage_file).read_text())
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # No such group, or its limit is "max".
                continue
            reclaimable = int(statistics.get("total_inactive_file", statistics.get("inactive_file", 0)))
            free = min(free, limit - usage + reclaimable)
    return free
