"""Connections that ask for nothing, and more of them than the server can keep."""

import json
import resource
import select
import socket
from contextlib import ExitStack, suppress

import openai
import pytest
from openai.types import ErrorObject
from server_process import ENDLESS, NAME, PATIENCE, Server, wait_until

HALF_A_HEADER = b"GET /health HTTP/1.1\r\nHost: te"
PROBE = HALF_A_HEADER + b"st\r\n\r\n"


def dial(server, data=b""):
    connection = socket.create_connection(("127.0.0.1", int(server.port)), PATIENCE)
    connection.sendall(data)
    return connection


def read_to_the_end(connection):
    data = b""
    with connection, suppress(ConnectionResetError):
        while more := connection.recv(2**16):
            data += more
    return data


@pytest.fixture
def many_files():
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
    yield
    resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


def test_a_connection_that_never_completes_a_header_is_closed(tiny):
    before = tiny.metrics().get("connections_dropped_total:silent", 0)
    silent, half, trickling = dial(tiny), dial(tiny, HALF_A_HEADER), dial(tiny, HALF_A_HEADER)
    used = dial(tiny, PROBE)
    answer = b""
    while not answer.endswith(b"}"):
        answer += used.recv(1000)
    used.sendall(HALF_A_HEADER)
    with suppress(ConnectionError):
        while not select.select([trickling], [], [], 0.2)[0]:
            trickling.sendall(b"s")
    assert [read_to_the_end(each) for each in (silent, half, trickling, used)] == [b""] * 4
    assert tiny.metrics()["connections_dropped_total:silent"] >= before + 4


def test_a_client_that_asks_much_and_reads_nothing_is_dropped(tiny):
    before = tiny.metrics().get("connections_dropped_total:unread", 0)
    with dial(tiny, PROBE.replace(b"health", b"openapi.json") * 1500):
        wait_until(lambda: tiny.metrics().get("connections_dropped_total:unread", 0) > before)


@pytest.mark.usefixtures("many_files")
def test_more_idle_connections_than_files_lock_nobody_out_and_fill_no_log(cramped):
    with ExitStack() as stack:
        head = b"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: 1\r\nExpect: 100-continue\r\n\r\n"
        busy = stack.enter_context(dial(cramped, head))
        assert busy.recv(100).startswith(b"HTTP/1.1 100")
        idle = [stack.enter_context(dial(cramped, HALF_A_HEADER * (index % 2))) for index in range(1100)]
        with dial(cramped, PROBE) as probe:
            assert probe.recv(12) == b"HTTP/1.1 200"
        assert cramped.connect().completions.create(model=NAME, prompt="a", max_tokens=1).choices
        head, _, body = read_to_the_end(idle[0]).partition(b"\r\n\r\n")
        assert head.startswith(b"HTTP/1.1 503")
        error = ErrorObject.model_validate((refusal := json.loads(body))["error"])
        assert error.code == "too_many_connections"
        assert (refusal["type"], error.type) == ("error", "overloaded_error")  # as Anthropic's clients expect
        busy.sendall(b"{")
        assert busy.recv(12) == b"HTTP/1.1 400"
    assert "`ulimit -n` is 1024" in cramped.log
    assert cramped.log.count("connections are in use") == 1
    assert "Traceback" not in cramped.log


@pytest.mark.slow
def test_open_requests_leave_a_connection_for_the_probes(tiny_model):
    with Server(tiny_model, "--max-connections", 8) as server, ExitStack() as streams:
        for _ in range(7):
            streams.enter_context(server.complete(stream=True, **ENDLESS))
        with pytest.raises(openai.RateLimitError, match="limit of 7 open requests"):
            server.complete()
        assert server.get("/v2/health/live").status_code == 200


@pytest.mark.slow
def test_a_newcomer_is_refused_when_every_connection_is_busy(tiny_model):
    with Server(tiny_model, "--max-connections", 1) as server, server.complete(stream=True, **ENDLESS) as stream:
        assert b"limit of 1 connections" in read_to_the_end(dial(server))
        assert next(stream).choices
