"""What this machine has: a processor, GPUs, Pythons, cores and memory."""

import math
import os
import platform
import shutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from build_tools.support.errors import ToolError, UsageError
from build_tools.support.process import run

_PRINT_VERSION = "import sys; print(*sys.version_info[:2], sep='.')"


def processor() -> str:
    """As wheel tags name it."""
    return platform.machine()


def gpu_architectures() -> list[str]:
    """The compute capabilities of the NVIDIA GPUs here, such as ["9.0"]."""
    try:
        return sorted(set(run(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"]).split()))
    except ToolError:  # There is no driver, or it has no device to drive.
        return []


def find_python(version: str) -> Path:
    """An interpreter of X.Y: this one, the one on PATH, or one of pyenv's."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    name = f"python{version}"
    for candidate in (sys.executable, shutil.which(name), *sorted(pyenv.glob(f"versions/*/bin/{name}"), reverse=True)):
        # pyenv puts a shim for every version on PATH, and those that are not active only print an error.
        with suppress(ToolError):
            if candidate and run([candidate, "-I", "-c", _PRINT_VERSION]).strip() == version:
                return Path(candidate)
    raise UsageError(f"Python {version} is not on PATH or in pyenv. Install it, as with `uv python install {version}`.")


def requested_jobs() -> int | None:
    """MAX_JOBS, if it is set."""
    if not (wanted := os.environ.get("MAX_JOBS", "").strip()):
        return None
    if not wanted.isdecimal() or int(wanted) < 1:
        raise UsageError(f"MAX_JOBS is {wanted!r}. Set it to a whole number of at least 1, or unset it.")
    return int(wanted)


def job_count(memory_per_job: int, system: Path = Path("/")) -> int:
    """MAX_JOBS, or as many jobs as both the cores and the free memory allow, within this process's cgroup."""
    if wanted := requested_jobs():
        return wanted
    cores = [len(os.sched_getaffinity(0))]
    memory = [_field(system / "proc/meminfo", "MemAvailable:") * 1024]
    for group in _cgroups(system):
        # Each block reads the files of cgroup v2 or v1. A missing file, or the word "max", means no limit.
        with suppress(OSError, ValueError):
            quota, period = map(int, (group / "cpu.max").read_text().split())
            cores.append(math.ceil(quota / period))
        with suppress(OSError, ValueError):
            if (quota := _number(group / "cpu.cfs_quota_us")) > 0:
                cores.append(math.ceil(quota / _number(group / "cpu.cfs_period_us")))
        for limit, usage in (("memory.max", "memory.current"), ("memory.limit_in_bytes", "memory.usage_in_bytes")):
            with suppress(OSError, ValueError):
                # Usage includes the page cache, which the kernel gives back on demand.
                reclaimable = sum(_field(group / "memory.stat", name) for name in ("inactive_file", "active_file"))
                memory.append(_number(group / limit) - _number(group / usage) + reclaimable)
    return max(1, min(*cores, min(memory) // memory_per_job))


def _cgroups(system: Path) -> Iterator[Path]:
    """The folders of this process's cgroups and of their ancestors, whose limits bind it too."""
    with suppress(FileNotFoundError):
        for line in (system / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            yield from (system / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents))


def _number(path: Path) -> int:
    return int(path.read_text())


def _field(path: Path, name: str) -> int:
    rows = (line.split() for line in path.read_text().splitlines())
    return next((int(row[1]) for row in rows if row[:1] == [name]), 0)
