"""What one client does must not harm another. These tests compare the order of events, never their times."""

import json
import select
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import openai
import pytest
from server_process import ENDLESS, NAME, wait_until


@pytest.fixture(autouse=True)
def idle(tiny):
    tiny.wait_until_idle()
    yield
    tiny.wait_until_idle()


def endless(**fields):
    return json.dumps({"model": NAME, "max_tokens": 30_000, "ignore_eos": True, **fields})


def test_a_request_joins_the_running_batch(tiny):
    with tiny.complete(stream=True, **ENDLESS) as stream:
        next(stream)
        assert tiny.complete(max_tokens=3).usage.completion_tokens == 3
        assert tiny.metrics()["sequences_running"] == 1


@pytest.mark.parametrize("stream", [False, True])
def test_a_disconnect_ends_running_and_waiting_sequences_and_frees_their_blocks(tiny, stream):
    aborted = tiny.metrics().get("sequences_ended_total:abort", 0)
    with tiny.send_raw(endless(prompt=["a", "b", "c"], n=2, stream=stream)):
        tiny.wait_for(sequences_running=2, sequences_waiting=2)
        assert tiny.metrics()["kv_cache_usage_ratio"] > 0
    tiny.wait_until_idle()
    assert tiny.metrics()["sequences_ended_total:abort"] == aborted + 6


def test_a_request_of_many_prompts_leaves_room_for_another(tiny):
    with tiny.send_raw(endless(prompt=["a"] * 6, max_tokens=20_000)):
        tiny.wait_for(sequences_running=3, sequences_waiting=3)
        ended = tiny.metrics().get("sequences_ended_total:length", 0)
        assert tiny.complete(max_tokens=3).usage.completion_tokens == 3
        assert tiny.metrics()["sequences_ended_total:length"] == ended + 1
    assert len(tiny.complete(["a"] * 8, max_tokens=2).choices) == 8


def test_a_full_queue_is_a_429_until_there_is_room(tiny):
    with ExitStack() as streams:
        for _ in range(7):
            streams.enter_context(tiny.complete(stream=True, **ENDLESS))
        with pytest.raises(openai.RateLimitError):
            tiny.complete(n=2)
        streams.enter_context(tiny.complete(stream=True, **ENDLESS))
        with pytest.raises(openai.RateLimitError) as caught:
            tiny.complete()
        assert caught.value.response.headers["retry-after"] == "1"
        assert tiny.get("/health").status_code == 200
    tiny.wait_until_idle()
    assert tiny.complete(max_tokens=1).choices


def test_others_are_served_while_a_huge_prompt_is_tokenised(tiny):
    with ThreadPoolExecutor() as pool:
        huge = [pool.submit(tiny.complete, "a b " * 100_000) for _ in range(4)]
        wait_until(lambda: tiny.metrics()["sequences_open"] >= 3)
        assert tiny.get("/health").status_code == 200
        assert list(tiny.complete(max_tokens=3, stream=True))
        assert sum(request.done() for request in huge) < 3
    assert all("400001 tokens" in str(request.exception()) for request in huge)


def test_a_client_that_stops_reading_holds_up_nobody_and_is_dropped(tiny):
    body = endless(messages=[{"role": "user", "content": "a"}], n=3, logprobs=True, top_logprobs=20, stream=True)
    with tiny.send_raw(body, path="/v1/chat/completions"):
        wait_until(lambda: list(tiny.complete(max_tokens=2, stream=True)) and "stopped reading" in tiny.log)
        tiny.wait_until_idle()


def test_a_client_that_stops_sending_gets_a_408(tiny):
    tiny.send_raw("{", length=100).close()
    with tiny.send_raw("{", length=100) as connection:
        assert connection.recv(12) == b"HTTP/1.1 408"


@pytest.mark.slow
def test_a_body_cannot_trickle_in_for_ever(tiny):
    with tiny.send_raw("{", length=10**6) as connection:
        while not select.select([connection], [], [], 0.5)[0]:
            connection.sendall(b" ")
        assert connection.recv(12) == b"HTTP/1.1 408"
