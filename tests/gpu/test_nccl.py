import json

import pytest
from nccl_releases import LEAKY, nccl_release
from oracle import OPTIONS, assert_greedy_match, mixed_batch
from tiny_models import FAMILIES, save_checkpoint

from engine import LLM
from engine.cli import main
from engine.distributed.nccl_library import candidates
from engine.doctor.graph_memory import LIMIT_MIB

pytestmark = pytest.mark.gpu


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
