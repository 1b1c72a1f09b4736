"""How many threads a rank on the CPU may use."""

import math
from pathlib import Path

import psutil
import torch

_CGROUP_ROOT = Path("/sys/fs/cgroup")


def limit_threads(ranks: int) -> None:
    """Lower torch's thread count, which the kernels follow, to an equal share of the usable CPUs."""
    share = max(1, usable_cpus() // ranks)
    if share < torch.get_num_threads():
        torch.set_num_threads(share)


def usable_cpus(cgroups: Path = Path("/proc/self/cgroup"), root: Path = _CGROUP_ROOT) -> int:
    """The CPUs that this process may run on, within the quotas of its cgroup and of those above it.

    A quota is rounded down: threads wait for each other all the time, so when one is throttled, all are.
    """
    process = psutil.Process()
    cpus: float = len(process.cpu_affinity() or ()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    for line in cgroups.read_text().splitlines() if cgroups.exists() else []:
        _, controllers, name = line.split(":", 2)
        own = Path(name.lstrip("/"))
        for level in (own, *own.parents):
            if not controllers:
                cpus = min(cpus, _quota(root / level, "cpu.max"))
            elif "cpu" in controllers.split(","):
                cpus = min(cpus, _quota(root / "cpu" / level, "cpu.cfs_quota_us", "cpu.cfs_period_us"))
    return max(1, int(cpus))


def _quota(folder: Path, *files: str) -> float:
    try:
        quota, period = (int(word) for file in files for word in (folder / file).read_text().split())
    except (OSError, ValueError):  # No such group, or its quota is "max".
        return math.inf
    return quota / period if quota > 0 else math.inf
