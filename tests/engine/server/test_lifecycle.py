"""Starting, stopping and dying. Each test has a process of its own."""

import json
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import openai
import psutil
import pytest
from process_checks import all_gone, torchrun_rank
from server_process import ENDLESS, NAME, PATIENCE, Server, wait_until

READINESS = ("/health", "/v2/health/ready", f"/v2/models/{NAME}/ready")
WITHOUT_SERVER_LIBRARIES = """
import sys
sys.modules.update(dict.fromkeys(["fastapi", "prometheus_client", "pydantic", "starlette", "uvicorn"]))
from engine.cli import main
sys.exit(main(sys.argv[1:]))
"""
HANGING = """
import os, sys, threading
from engine.runner.runner import Runner

def hanging(*_):
    threading.Event().wait()

if os.environ.get("RANK", "1") == "1":
    Runner.submit = hanging
del sys.argv[:2]
import engine.__main__
"""


def readiness(server):
    return {server.get(path).status_code for path in READINESS}


def assert_a_hang_fails_requests_and_probes(server):
    with ThreadPoolExecutor() as pool:
        stream, whole = server.complete(stream=True, **ENDLESS), pool.submit(server.complete, **ENDLESS)
        with pytest.raises(openai.APIError, match="engine has failed"):
            list(stream)
        assert readiness(server) | {server.get("/v2/health/live").status_code} == {503}
        assert whole.exception().status_code == 503
    assert server.process.wait(PATIENCE) == 1


def torchrun():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    launcher = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}", "--nproc-per-node=2"]
    return {"launcher": launcher, "variables": {"GLOO_SOCKET_IFNAME": "lo"}}


def test_it_listens_on_loopback_by_default(tiny):
    listening = [each for each in psutil.Process(tiny.process.pid).net_connections() if each.status == "LISTEN"]
    assert [each.laddr.ip for each in listening] == ["127.0.0.1"]


def test_sigterm_refuses_new_requests_finishes_open_ones_and_exits(tiny_model):
    with Server(tiny_model, "--max-num-seqs", 1, "--shutdown-timeout", PATIENCE) as server:
        assert readiness(server) == {200}
        with server.complete(stream=True, **ENDLESS):
            queued = server.complete(stream=True, max_tokens=5)
            server.process.terminate()
            wait_until(lambda: readiness(server) == {503})
            assert server.get("/v2/health/live").status_code == 200
            with pytest.raises(openai.InternalServerError, match="shutting down") as caught:
                server.complete()
            assert caught.value.status_code == 503
        assert list(queued)[-1].choices[0].finish_reason == "length"
        assert server.process.wait(PATIENCE) == 0


def test_a_dead_rank_fails_open_requests_and_readiness_and_leaves_no_process(tiny_model):
    with Server(tiny_model, "--tensor-parallel-size", 2) as server, ThreadPoolExecutor() as pool:
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            server.chat()
        ranks = server.ranks()
        stream, whole = server.complete(stream=True, **ENDLESS), pool.submit(server.complete, **ENDLESS)
        server.wait_for(sequences_running=2)
        ranks[-1].kill()
        assert whole.exception().status_code == 503
        assert readiness(server) == {503}
        with pytest.raises(openai.APIError, match="engine has failed"):
            list(stream)
        assert server.process.wait(PATIENCE) == 1
        assert "was killed by SIGKILL" in server.log
        assert "Traceback" not in server.log
        assert all_gone(ranks)


@pytest.mark.slow
def test_a_stopped_rank_meets_the_step_timeout_shows_its_stack_and_is_ended(tiny_model):
    with Server(tiny_model, "--tensor-parallel-size", 2, "--step-timeout", 1) as server:
        ranks = server.ranks()
        ranks[-1].suspend()
        assert_a_hang_fails_requests_and_probes(server)
        assert all_gone(ranks)
        assert "error: A step did not end within 1 s" in server.log
        assert server.log.count("stopped by a signal here") == 1
        assert server.log.count(" in _serve\n") == 2
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_one_rank_that_hangs_in_the_servers_own_process_meets_the_step_timeout(tiny_model):
    with Server(tiny_model, "--step-timeout", 1, launcher=("-c", HANGING)) as server:
        assert_a_hang_fails_requests_and_probes(server)
        assert "in hanging" in server.log


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["stopped", "hanging"])
def test_under_torchrun_a_step_timeout_shows_every_stack_and_ends_every_rank(tiny_model, tmp_path, fault):
    (tmp_path / "hanging.py").write_text(HANGING)
    options = torchrun()
    options["launcher"] += [tmp_path / "hanging.py"] if fault == "hanging" else []
    with Server(tiny_model, "--tensor-parallel-size", 2, "--step-timeout", 2, **options) as server:
        ranks = server.ranks()
        if fault == "stopped":
            torchrun_rank(ranks, 1).suspend()
        assert_a_hang_fails_requests_and_probes(server)
        assert all_gone(ranks)
        assert "Rank 0 was here" in server.log
        assert ("Rank 1 was stopped" if fault == "stopped" else "Rank 1 was here") in server.log
        assert " in follow\n" in server.log


@pytest.mark.slow
def test_a_rank_that_dies_while_idle_ends_the_server_too(tiny_model):
    with Server(tiny_model, "--tensor-parallel-size", 2) as server:
        ranks = server.ranks()
        ranks[0].kill()
        assert server.process.wait(PATIENCE) == 1
        assert all_gone(ranks)


@pytest.mark.slow
def test_a_hung_rank_outlasts_neither_the_shutdown_timeout_nor_the_server(tiny_model):
    with Server(tiny_model, "--tensor-parallel-size", 2, "--shutdown-timeout", 0.5) as server:
        ranks, stream = server.ranks(), server.complete(stream=True, **ENDLESS)
        next(stream)
        ranks[0].suspend()
        server.process.terminate()
        with pytest.raises(openai.APIError, match="shut down before"):
            list(stream)
        assert server.process.wait(PATIENCE) == 1
        wait_until(lambda: all_gone(ranks))


@pytest.mark.slow
def test_a_slow_clean_up_is_not_taken_for_a_hung_step(tiny_model):
    slow_exit = "import atexit, sys, time; atexit.register(time.sleep, 11); del sys.argv[:2]; import engine.__main__"
    with Server(tiny_model, launcher=("-c", slow_exit)) as server:
        server.process.terminate()
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.slow
def test_under_torchrun_rank_0_serves_and_drains_and_the_other_follows(tiny, tiny_model):
    options = {"prompt": ["one", "two"], "n": 2, "temperature": 1, "seed": 1, "frequency_penalty": 1}
    with Server(tiny_model, "--tensor-parallel-size", 2, **torchrun()) as server:
        ranks = server.ranks()
        assert server.complete(**options).choices == tiny.complete(**options).choices
        held = options | {"extra_body": {"structured_outputs": {"regex": "[a-z]{9}"}}}
        assert server.complete(**held).choices == tiny.complete(**held).choices
        with server.complete(stream=True, **ENDLESS):
            queued = server.complete(stream=True, max_tokens=200, extra_body={"ignore_eos": True})
            server.process.terminate()
            assert list(queued)[-1].choices[0].finish_reason == "length"
        server.process.wait(PATIENCE)
        assert all_gone(ranks)
        assert "error:" not in server.log
        assert "SIGKILL" not in server.log


@pytest.mark.slow
def test_under_torchrun_a_dead_follower_ends_the_job(tiny_model):
    with Server(tiny_model, "--tensor-parallel-size", 2, **torchrun()) as server:
        ranks, stream = server.ranks(), server.complete(stream=True, **ENDLESS)
        torchrun_rank(ranks, 1).kill()
        with pytest.raises(openai.APIError):
            list(stream)
        assert server.process.wait(PATIENCE) != 0
        assert all_gone(ranks)


@pytest.mark.slow
def test_the_models_defaults_apply_its_code_never_runs_and_a_second_signal_ends_the_drain(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"top_k": 1, "max_new_tokens": 7}))
    (folder / "remote.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w').close()")
    tokenizer = json.loads((folder / "tokenizer_config.json").read_text())["tokenizer_class"]
    for name, loader, target in [
        ("config", "AutoConfig", "remote.LlamaConfig"),
        ("tokenizer_config", "AutoTokenizer", [f"remote.{tokenizer}"] * 2),
    ]:
        path = folder / f"{name}.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | {"auto_map": {loader: target}}))
    options = ["--enable-log-requests", "--api-key", "first", "second", "--shutdown-timeout", 2 * PATIENCE]
    with Server(folder, *options, key="second") as server:
        sampled = server.complete("a logged prompt", temperature=1)
        assert sampled.usage.completion_tokens == 7
        assert sampled.choices == server.complete("a logged prompt").choices
        assert "'a logged prompt'" in server.log
        assert not (tmp_path / "ran").exists()
        stream = server.complete(stream=True, **ENDLESS)
        server.process.send_signal(signal.SIGINT)
        wait_until(lambda: "Shutting down" in server.log)
        server.process.send_signal(signal.SIGINT)
        with pytest.raises(openai.APIError, match="shut down before"):
            list(stream)
        assert server.process.wait(PATIENCE) == 0


@pytest.mark.slow
def test_only_serve_needs_the_servers_libraries(tiny_model):
    def run(*arguments):
        command = [sys.executable, "-c", WITHOUT_SERVER_LIBRARIES, *map(str, arguments)]
        return subprocess.run(command, capture_output=True, text=True, check=False)

    generated, served = run("generate", tiny_model, "Hi"), run("serve", tiny_model)
    assert generated.returncode == 0, generated.stderr
    assert served.returncode == 1
    assert served.stderr.startswith("error: This command needs uvicorn")
