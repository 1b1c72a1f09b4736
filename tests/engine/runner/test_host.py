import os
import time

import psutil
import pytest
import torch
from oracle import OPTIONS, prompt

from engine import LLM, SamplingParams
from engine.runner import host

V1, V2 = "4:memory:/pod/box\n3:cpu,cpuacct:/pod/box\n", "0::/pod/box\n"


def cgroups(root, membership, files):
    for name, text in {"cgroup": membership, **files}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)
    return root / "cgroup", root


@pytest.mark.parametrize(
    ("membership", "folder", "names"),
    [
        (V2, "pod", ("max", "current", "inactive_file")),
        (V1, "memory/pod", ("limit_in_bytes", "usage_in_bytes", "total_inactive_file")),
    ],
)
def test_a_limit_above_the_own_group_bounds_the_memory_and_idle_file_pages_count_as_free(
    tmp_path, membership, folder, names
):
    files = {names[0]: "9000", names[1]: "7000", "stat": f"anon 5\n{names[2]} 300\n"}
    files = {f"{folder}/memory.{name}": text for name, text in files.items()} | {"pod/box/memory.max": "max"}
    assert host.free_memory(*cgroups(tmp_path, membership, files)) == 2300


@pytest.mark.parametrize(
    ("membership", "files", "expected"),
    [
        (V2, {}, 16),
        (V2, {"pod/box/cpu.max": "max 100000"}, 16),
        (V2, {"pod/box/cpu.max": "450000 100000"}, 4),
        (V2, {"pod/box/cpu.max": "800000 100000", "pod/cpu.max": "150000 50000"}, 3),
        (V2, {"cpu.max": "50000 100000"}, 1),
        (V2, {"cpu.max": "6400000 100000"}, 16),
        (V1, {"cpu/pod/box/cpu.cfs_quota_us": "-1", "cpu/pod/box/cpu.cfs_period_us": "100000"}, 16),
        (V1, {"cpu/cpu.cfs_quota_us": "200000", "cpu/cpu.cfs_period_us": "100000"}, 2),
    ],
)
def test_the_tightest_quota_bounds_the_cpus(tmp_path, monkeypatch, membership, files, expected):
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: list(range(16)))
    assert host.usable_cpus(*cgroups(tmp_path, membership, files)) == expected


@pytest.mark.parametrize(("asked", "ranks", "expected"), [(8, 1, 6), (8, 2, 3), (8, 4, 1), (8, 7, 1), (2, 1, 2)])
def test_ranks_share_the_cpus_and_a_lower_count_stands(monkeypatch, asked, ranks, expected):
    monkeypatch.setattr(host, "usable_cpus", lambda: 6)
    torch.set_num_threads(asked)
    host.limit_threads(ranks)
    assert torch.get_num_threads() == expected


def test_an_engine_follows_its_affinity(checkpoint):
    allowed = os.sched_getaffinity(0)
    torch.set_num_threads(4)
    os.sched_setaffinity(0, {min(allowed)})
    try:
        LLM(checkpoint("llama")[0], device="cpu", **OPTIONS).close()
    finally:
        os.sched_setaffinity(0, allowed)
    assert torch.get_num_threads() == 1


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_an_idle_engine_uses_no_cpu(checkpoint, ranks):
    torch.set_num_threads(2)
    strangers = set(psutil.Process().children())
    with LLM(checkpoint("llama")[0], device="cpu", tensor_parallel_size=ranks, **OPTIONS) as llm:
        llm.generate(prompt(48), SamplingParams(max_tokens=2))
        time.sleep(0.3)  # OpenMP's threads spin for a moment before they sleep.
        processes = [psutil.Process(), *set(psutil.Process().children()) - strangers]
        before = sum(sum(process.cpu_times()[:2]) for process in processes)
        time.sleep(0.5)
        assert sum(sum(process.cpu_times()[:2]) for process in processes) - before < 0.05
