import json
import os

import pytest
from nccl_releases import LEAKY, nccl_release
from oracle import OPTIONS, assert_greedy_match, mixed_batch
from process_checks import all_gone, descendants
from tiny_models import FAMILIES, save_checkpoint
from torchrun_job import torchrun

from engine import LLM
from engine.cli import main
from engine.distributed.nccl_library import candidates
from engine.doctor.graph_memory import LIMIT_MIB
from engine.errors import RankError

pytestmark = pytest.mark.gpu

IN_TURN = """\
import sys
from pathlib import Path
from engine import LLM
threads = []
for _ in range(4):
    with LLM(sys.argv[1], tensor_parallel_size=2, num_kv_blocks=64, skip_tokenizer_init=True) as llm:
        llm.generate([[5, 6, 7]], use_tqdm=False)
    threads.append(sum(path.read_text().startswith("NCCL") for path in Path("/proc/self/task").glob("*/comm")))
assert 0 < threads[0] == threads[-1], threads
"""
INTERRUPTED = """\
import contextlib, os, torch
from engine.executor.heartbeat import connect
from engine.executor.parallel import gpu_sharing_variables, place
rank = int(os.environ["RANK"])
os.environ.update(gpu_sharing_variables(rank, 2, allowed=True))
heartbeat, where = connect(), place("cuda", rank, 2)
group, ones = where.join(where.device), torch.ones(8, device="cuda")
group.all_reduce(ones).cpu()
torch.distributed.barrier()
with contextlib.suppress(KeyboardInterrupt), heartbeat.together():
    if rank == 1:
        group.all_reduce(ones)
    raise KeyboardInterrupt
"""


@pytest.mark.parametrize(
    ("release", "cumem", "passes"),
    [
        (None, None, True),
        (LEAKY, None, True),
        (LEAKY, "1", False),
        # A bisect needs a setting that tells the releases apart, and only the empty one does.
        (None, "", True),
        (LEAKY, "", False),
        (None, "1", False),
    ],
)
def test_graphs_of_all_reduces_stay_small_unless_a_leaky_nccl_is_unguarded(monkeypatch, capsys, release, cumem, passes):
    if release:
        monkeypatch.setenv("ENGINE_NCCL_SO_PATH", str(nccl_release(release)))
    if cumem is not None:
        monkeypatch.setenv("NCCL_CUMEM_ENABLE", cumem)
    status = main(["doctor", "--graph-memory", "--json"])
    added = json.loads(capsys.readouterr().out)["graph_memory_mib"]
    print(f"graphs added {added} MiB")
    assert (status, added <= LIMIT_MIB) == (0 if passes else 1, passes)


def test_two_ranks_match_transformers_over_another_nccl(tmp_path, monkeypatch, capfd):
    torchs = candidates(None)[-1].path
    monkeypatch.setenv("ENGINE_NCCL_SO_PATH", str(torchs))
    monkeypatch.setenv("ENGINE_SHARE_GPU", "1")
    monkeypatch.setenv("ENGINE_LOG_LEVEL", "INFO")
    model = save_checkpoint(FAMILIES["llama"], tmp_path)
    with LLM(tmp_path, tensor_parallel_size=2, **OPTIONS) as llm:
        assert_greedy_match(model, llm.generate(*mixed_batch()))
    (line,) = (line for line in capfd.readouterr().err.splitlines() if line.startswith("Using NCCL"))
    assert f"from {torchs}: ENGINE_NCCL_SO_PATH is set" in line


def test_a_rank_that_waits_in_nccl_for_a_stopped_one_meets_the_step_timeout(tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("ENGINE_SHARE_GPU", "1")
    save_checkpoint(FAMILIES["llama"], tmp_path)
    before = set(descendants(os.getpid()))
    with LLM(tmp_path, tensor_parallel_size=2, step_timeout=3, num_kv_blocks=64, **OPTIONS) as llm:
        ranks = set(descendants(os.getpid())) - before
        min(ranks, key=lambda rank: rank.pid).suspend()
        with pytest.raises(RankError, match="did not end within 3 s"):
            llm.generate([[5, 6, 7]])
    assert all_gone(ranks)
    assert caplog.text.count(" in _serve\n") == 2


def test_engines_that_a_rank_loads_in_turn_leave_no_communicators_behind(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_SET_THREAD_NAME", "1")
    save_checkpoint(FAMILIES["llama"], tmp_path)
    (tmp_path / "job.py").write_text(IN_TURN)
    job = torchrun(tmp_path / "job.py", tmp_path)
    assert job.returncode == 0, job.stderr


def test_a_rank_whose_kernel_waits_for_an_interrupted_one_still_ends(tmp_path):
    (tmp_path / "job.py").write_text(INTERRUPTED)
    assert "A rank's program ended while the others still needed it" in torchrun(tmp_path / "job.py").stderr
