"""Real ranks in real processes, started from a script with no `__main__` guard."""

import ipaddress
import os
import signal
import subprocess
import sys
import threading

import psutil
import pytest
import torch
from process_checks import all_gone
from server_process import wait_until

from engine.errors import CrashError, ModelError, RankError
from engine.executor.processes import Ranks

SCRIPT = """
import logging, pathlib, signal, sys
from engine import LLM, EngineError, SamplingParams

signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background inherits it as ignored.
sys.path.append(pathlib.Path("helpers"))
logging.getLogger("engine").setLevel(logging.CRITICAL)
llm = LLM(sys.argv[1], tensor_parallel_size=2, device=sys.argv[2], dtype="float32", skip_tokenizer_init=True,
          max_num_seqs=4, max_num_batched_tokens=32, num_kv_blocks=64)
for line in sys.stdin:
    try:
        print("started", flush=True)
        results = llm.generate([{"prompt_token_ids": [5, 6, 7]}] * int(line), SamplingParams(temperature=0))
        print(results[0].outputs[0].token_ids, flush=True)
    except KeyboardInterrupt:
        print("interrupted", flush=True)
    except EngineError as error:
        print(error, flush=True)
"""


def test_ranks_listen_on_loopback_survive_ctrl_c_and_die_together(checkpoint, device, tmp_path):
    folder, model = checkpoint("llama")
    (tmp_path / "script.py").write_text(SCRIPT)
    command = [sys.executable, tmp_path / "script.py", folder, device]
    (temporary := tmp_path / "what? #1").mkdir()  # The ranks meet there, and its name is no URL.
    variables = {**os.environ, "ENGINE_SHARE_GPU": "1", "TMPDIR": str(temporary)}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": variables}
    with psutil.Popen(command, text=True, bufsize=1, start_new_session=True, **options) as script:

        def ask(prompts, meanwhile=None):
            print(prompts, file=script.stdin)
            assert script.stdout.readline() == "started\n"
            if meanwhile:
                threading.Timer(1, meanwhile).start()
            return script.stdout.readline().strip()

        expected = model.generate(torch.tensor([[5, 6, 7]]), max_new_tokens=16)[0, 3:].tolist()
        assert ask(1) == str(expected)
        ranks = script.children()
        assert len(ranks) == 2
        listening = [
            c.laddr.ip for p in (script, *ranks) for c in p.net_connections() if c.status == psutil.CONN_LISTEN
        ]
        assert listening
        assert all(ipaddress.ip_address(address).is_loopback for address in listening)

        assert ask(3000, lambda: os.killpg(script.pid, signal.SIGINT)) == "interrupted"
        assert ask(1) == str(expected)

        assert "was killed by SIGKILL" in ask(3000, ranks[1].kill)
        wait_until(lambda: all_gone(ranks))
        assert "was killed by SIGKILL" in ask(1)
    assert script.returncode == 0


PROBE = """
import os, signal, time
from engine.errors import ModelError

class Probe:
    def __init__(self, rank, size, rendezvous):
        self.rank = rank

    def pid(self):
        return os.getpid()

    def fail(self, how):
        if self.rank == 0:
            time.sleep(600)
        if how == "exit":
            os._exit(3)
        if how == "signal":
            os.kill(os.getpid(), signal.SIGRTMIN + 2)
        raise ModelError("a weight is missing") if how == "refuse" else ZeroDivisionError("planted")
"""


@pytest.fixture
def probe(tmp_path, monkeypatch):
    (tmp_path / "rank_probe.py").write_text(PROBE)
    monkeypatch.syspath_prepend(tmp_path)
    return __import__("rank_probe").Probe


@pytest.mark.parametrize(
    ("how", "error", "message"),
    [
        ("exit", RankError, "Rank 1 exited with status 3"),
        ("signal", RankError, f"Rank 1 was killed by signal {signal.SIGRTMIN + 2}"),
        ("refuse", ModelError, "^a weight is missing$"),
        ("crash", CrashError, "ZeroDivisionError: planted"),
    ],
)
def test_one_ranks_failure_ends_a_call_that_another_is_stuck_in(probe, how, error, message):
    before = set(psutil.Process().children())
    ranks = Ranks([os.environ] * 2, probe)
    with pytest.raises(error, match=message):
        ranks.call("fail", how)
    assert set(psutil.Process().children()) <= before
    ranks.close()


@pytest.mark.parametrize("forks", [False, True])
def test_busy_ranks_die_with_a_killed_parent(probe, tmp_path, forks):
    script = (
        "import os, rank_probe; from engine.executor.processes import Ranks;"
        "ranks = Ranks([os.environ], rank_probe.Probe); ranks.call('fail', 'exit', reply=False);"
        f"print(*(rank.process.pid for rank in ranks._ranks), flush=True) if not {forks} or os.fork() else 0; input()"
    )
    with psutil.Popen([sys.executable, "-c", script], cwd=tmp_path, stdin=-1, stdout=-1) as parent:
        rank = psutil.Process(int(parent.stdout.readline()))
        parent.kill()
        wait_until(lambda: all_gone([rank]))


def test_importing_the_engine_imports_no_torch():
    subprocess.run([sys.executable, "-c", "import sys, engine; assert 'torch' not in sys.modules"], check=True)


@pytest.mark.gpu
def test_importing_llm_leaves_cuda_alone():
    script = "from engine import LLM; import torch; assert not torch.cuda.is_initialized()"
    subprocess.run([sys.executable, "-c", script], check=True)
