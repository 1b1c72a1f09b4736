"""How much of this machine's CPUs and memory a rank may use."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil
import torch

_MEMBERSHIP, _CGROUP_ROOT = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
# The files of cgroup v2, and of v1. Where there is no limit, they are missing or say "max".
_QUOTA_FILES = ("cpu.max",), ("cpu.cfs_quota_us", "cpu.cfs_period_us")
_MEMORY_FILES = ("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")


def limit_threads(ranks: int) -> None:
    """Lower torch's thread count, which the kernels follow, to an equal share of the usable CPUs."""
    share = max(1, usable_cpus() // ranks)
    if share < torch.get_num_threads():
        torch.set_num_threads(share)


def usable_cpus(membership: Path = _MEMBERSHIP, root: Path = _CGROUP_ROOT) -> int:
    """The CPUs that this process may run on, within the quotas of its cgroup and of those above it.

    A quota is rounded down: threads wait for each other all the time, so when one is throttled, all are.
    """
    process = psutil.Process()
    cpus: int = len(process.cpu_affinity() or ()) if hasattr(process, "cpu_affinity") else psutil.cpu_count() or 1
    for folder, is_v1 in _cgroups("cpu", membership, root):
        with suppress(OSError, ValueError):
            quota, period = _numbers(folder, _QUOTA_FILES[is_v1])
            cpus = min(cpus, quota // period) if quota > 0 else cpus
    return max(1, cpus)


def free_memory(membership: Path = _MEMBERSHIP, root: Path = _CGROUP_ROOT) -> int:
    """Available bytes, within the limits of this process's cgroup and of those above it."""
    free: int = psutil.virtual_memory().available
    for folder, is_v1 in _cgroups("memory", membership, root):
        with suppress(OSError, ValueError):
            limit, usage = _numbers(folder, _MEMORY_FILES[is_v1])
            statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            reclaimable = int(statistics.get("total_inactive_file", statistics.get("inactive_file", 0)))
            free = min(free, limit - usage + reclaimable)
    return free


def _cgroups(controller: str, membership: Path, root: Path) -> Iterator[tuple[Path, bool]]:
    """The folder of each group that may limit this process, and whether it is of cgroup v1."""
    for line in membership.read_text().splitlines() if membership.exists() else []:
        _, controllers, name = line.split(":", 2)
        own, is_v1 = Path(name.lstrip("/")), controller in controllers.split(",")
        if is_v1 or not controllers:
            yield from (((root / controller if is_v1 else root) / level, is_v1) for level in (own, *own.parents))


def _numbers(folder: Path, files: tuple[str, ...]) -> list[int]:
    return [int(word) for file in files for word in (folder / file).read_text().split()]
