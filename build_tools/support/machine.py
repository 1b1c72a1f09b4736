"""What this machine has: a processor, GPUs, Pythons, cores and memory."""

import math
import os
import platform
import re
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
        said = run(["nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader"])
    except ToolError:  # There is no driver, or it has no device to drive.
        return []
    return sorted(set(re.findall(r"(?m)^\d+\.\d$", said)))  # It writes [N/A] and the like for what it cannot read.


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
    memory = [_total(system / "proc/meminfo", "MemAvailable:") * 1024]
    for group in _cgroups(system):
        # The files of cgroup v2, then those of v1. A missing file, or the word "max", means no limit.
        for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with suppress(OSError, ValueError):
                quota, period = _numbers(group, names)
                cores += [math.ceil(quota / period)] if quota > 0 else []
        for names in (["memory.max", "memory.current"], ["memory.limit_in_bytes", "memory.usage_in_bytes"]):
            with suppress(OSError, ValueError):
                limit, usage = _numbers(group, names)
                # Usage includes the page cache, which the kernel gives back on demand.
                memory.append(limit - usage + _total(group / "memory.stat", "inactive_file", "active_file"))
    return max(1, min(*cores, min(memory) // memory_per_job))


def _cgroups(system: Path) -> Iterator[Path]:
    """The folders of this process's cgroups and of their ancestors, whose limits bind it too."""
    with suppress(FileNotFoundError):
        for line in (system / "proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            yield from (system / "sys/fs/cgroup" / controllers / level for level in (group, *group.parents))


def _numbers(folder: Path, names: list[str]) -> list[int]:
    return [int(word) for name in names for word in (folder / name).read_text().split()]


def _total(path: Path, *names: str) -> int:
    return sum(int(row[1]) for row in map(str.split, path.read_text().splitlines()) if row and row[0] in names)
