"""A forked child that uses its parent's LLM gets an answer or an error, and the parent goes on."""

import multiprocessing
import threading

import pytest
import torch

from engine import EngineError, SamplingParams
from engine.runner.runner import Runner

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork")


def ask(llm):
    try:
        return llm.generate([[5, 6, 7]], SamplingParams(temperature=0), use_tqdm=False)[0].outputs[0].token_ids
    except EngineError as error:
        return str(error)


def ask_in_a_fork(llm):
    ours, theirs = multiprocessing.Pipe()
    child = multiprocessing.get_context("fork").Process(target=lambda: (theirs.send(ask(llm)), llm.close()))
    child.start()
    child.join(240)
    child.kill()
    assert child.exitcode == 0
    return ours.recv()


@pytest.mark.parametrize(("ranks", "threads"), [(1, 1), (1, 2), pytest.param(2, 1, marks=pytest.mark.slow)])
def test_only_a_model_on_one_cpu_thread_answers_in_a_fork(checkpoint, load, device, monkeypatch, ranks, threads):
    monkeypatch.setenv("ENGINE_SHARE_GPU", "1")
    llm = load(checkpoint("llama")[0], tensor_parallel_size=ranks)
    torch.set_num_threads(threads)
    expected, forked = ask(llm), ask_in_a_fork(llm)
    assert forked == expected if (device, ranks, threads) == ("cpu", 1, 1) else 'method "spawn"' in forked
    assert ask(llm) == expected
    assert len(expected) == 16


def test_a_fork_made_during_another_threads_call_does_not_wait_for_it(checkpoint, load, monkeypatch):
    llm, inside, proceed = load(checkpoint("llama")[0]), threading.Event(), threading.Event()
    collect = Runner.collect
    monkeypatch.setattr(Runner, "collect", lambda self: (inside.set(), proceed.wait(), collect(self))[-1])
    caller = threading.Thread(target=ask, args=[llm])
    caller.start()
    try:
        inside.wait()
        assert 'method "spawn"' in ask_in_a_fork(llm)
    finally:
        proceed.set()
        caller.join()
