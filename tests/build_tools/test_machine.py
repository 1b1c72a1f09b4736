import os

import pytest

from build_tools.support.errors import UsageError
from build_tools.support.machine import gpu_architectures, job_count

GIB = 1 << 30
V2 = {"proc/self/cgroup": "0::/pod/job\n"}
V1 = {"proc/self/cgroup": "4:memory:/job\n3:cpu,cpuacct:/job\n"}


def memory(folder, limit_file, limit, usage_file, usage, page_cache=0):
    stat = f"anon 1\ninactive_file {page_cache}\n"
    return {f"{folder}/{limit_file}": limit, f"{folder}/{usage_file}": usage, f"{folder}/memory.stat": stat}


@pytest.mark.parametrize(
    ("files", "jobs"),
    [
        ({}, 16),
        ({"proc/meminfo": f"MemTotal: {64 << 20} kB\nMemAvailable: {7 << 20} kB\n"}, 3),
        ({"proc/meminfo": "MemAvailable: 1000 kB\n"}, 1),
        (V2 | {"sys/fs/cgroup/pod/job/cpu.max": "max 100000", "sys/fs/cgroup/pod/cpu.max": "250000 100000"}, 3),
        (V2 | memory("sys/fs/cgroup/pod/job", "memory.max", "max", "memory.current", GIB), 16),
        (V2 | memory("sys/fs/cgroup", "memory.max", 10 * GIB, "memory.current", 8 * GIB, 2 * GIB), 2),
        (V1 | memory("sys/fs/cgroup/memory/job", "memory.limit_in_bytes", 9 * GIB, "memory.usage_in_bytes", GIB), 4),
        (V1 | {f"sys/fs/cgroup/cpu,cpuacct/cpu.cfs_{name}_us": n for name, n in (("quota", 500), ("period", 100))}, 5),
    ],
)
def test_jobs_follow_cores_and_free_memory_within_cgroups(tmp_path, monkeypatch, files, jobs):
    monkeypatch.delenv("MAX_JOBS", raising=False)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(16))
    for name, text in {"proc/meminfo": f"MemAvailable: {64 << 20} kB\n", **files}.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(str(text))
    assert job_count(2 * GIB, tmp_path) == jobs


def test_max_jobs_decides_if_it_is_a_number(monkeypatch):
    monkeypatch.setenv("MAX_JOBS", "37")
    assert job_count(GIB) == 37
    for value in ("0", "-1", "many"):
        monkeypatch.setenv("MAX_JOBS", value)
        with pytest.raises(UsageError, match="MAX_JOBS"):
            job_count(GIB)


def test_a_gpu_that_the_driver_cannot_read_hides_no_other(tmp_path, monkeypatch):
    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\nprintf '9.0\\n[Unknown Error]\\n[N/A]\\n8.6\\n9.0\\n'")
    (tmp_path / "nvidia-smi").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert gpu_architectures() == ["8.6", "9.0"]
