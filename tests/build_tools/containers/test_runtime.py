import http.server
import os
import shutil
import sys
import threading

import pytest
from docker.errors import APIError
from prerequisites import missing

from build_tools.support.containers import runtime
from build_tools.support.containers.images import build_image, choose_image
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.machine import gpu_architectures

SLOW_TO_LISTEN = """
import os, socket, sys, time
path = sys.argv[-1].removeprefix("unix://")
socket.socket(socket.AF_UNIX).bind(path)
time.sleep(0.5)
os.unlink(path)
os.execv(PODMAN, [PODMAN, *sys.argv[1:]])
"""


@pytest.fixture(scope="module")
def connection(container_base):
    with runtime.connect() as connection:
        yield connection


@pytest.fixture
def run(connection, container_base):
    def run(script, timeout=60, **options):
        output = []
        status = connection.run(container_base, ["sh", "-c", script], log=output.append, timeout=timeout, **options)
        return status, output

    return run


def leftovers(connection, word):
    return [each for each in connection.client.api.containers(all=True) if word in each["Command"]]


def test_machine_without_an_engine_is_told_how_to_get_one(tmp_path, monkeypatch):
    monkeypatch.delenv(runtime.RUNTIME_VARIABLE, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert "apt-get install podman" in runtime.why_unavailable()


def test_engine_that_is_installed_but_broken_is_reported_in_its_own_words(tmp_path, monkeypatch):
    for name in ("docker", "podman"):
        (tmp_path / name).write_text(f"#!/bin/sh\necho '{name} is down' >&2; exit 1")
        (tmp_path / name).chmod(0o755)
    monkeypatch.delenv(runtime.RUNTIME_VARIABLE, raising=False)
    monkeypatch.setenv("PATH", str(tmp_path))
    reason = runtime.why_unavailable()
    assert "docker is down" in reason
    assert "podman is down" in reason


@pytest.mark.slow
def test_podman_is_given_time_between_making_its_socket_and_listening(tmp_path, monkeypatch):
    monkeypatch.setenv(runtime.RUNTIME_VARIABLE, "podman")
    if reason := runtime.why_unavailable():
        missing(reason)
    (tmp_path / "podman").write_text(f"#!{sys.executable}\nPODMAN = {shutil.which('podman')!r}\n{SLOW_TO_LISTEN}")
    (tmp_path / "podman").chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=os.pathsep)
    assert runtime.why_unavailable() is None


def test_unknown_engine_is_refused(monkeypatch):
    monkeypatch.setenv(runtime.RUNTIME_VARIABLE, "lxc")
    with pytest.raises(UsageError, match="docker or podman"):
        runtime.why_unavailable()


def test_lines_survive_being_cut_inside_a_character():
    assert list(runtime.lines(bytes([byte]) for byte in "één\n\ntwo".encode())) == ["één", "", "two"]


@pytest.mark.slow
def test_container_gets_its_variables_and_mounts_and_returns_its_output(run, tmp_path):
    (tmp_path / "a b").mkdir()
    (tmp_path / "a b" / "note").write_text("mounted\n")
    script = 'echo "$WORD"; cat /in/note; touch /in/new 2>&- || grep -c : /proc/net/dev; exit 3'
    options = {"environment": {"WORD": "$(x) y"}, "mounts": {tmp_path / "a b": "/in:ro"}, "network": False}
    status, output = run(script, **options)
    assert (status, output) == (3, ["$(x) y", "mounted", "1"])


@pytest.mark.slow
def test_container_is_removed_after_a_timeout_and_after_an_interrupt(connection, container_base, run):
    with pytest.raises(TimeoutError):
        run("sleep 4321", timeout=1)

    def interrupt(line):
        assert leftovers(connection, "4321")
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        connection.run(container_base, ["sh", "-c", "echo up; sleep 4321"], log=interrupt, timeout=60)
    assert not leftovers(connection, "4321")


@pytest.mark.slow
@pytest.mark.skipif(bool(gpu_architectures()), reason="needs a machine without a GPU")
def test_container_that_cannot_have_its_gpus_does_not_run_without_them(run):
    with pytest.raises((ToolError, APIError), match=r"(?i)gpu"):
        run("true", gpus=True)


@pytest.mark.slow
def test_failed_build_step_is_an_error(connection, container_base, tmp_path):
    (tmp_path / "Dockerfile").write_text(f"FROM {container_base}\nRUN exit 7\n")
    with pytest.raises(ToolError, match=r"pinion-failing failed.*7"):
        build_image(connection, tmp_path / "Dockerfile", "pinion-failing", arguments={})


@pytest.mark.slow
def test_registry_that_cannot_be_used_leads_to_the_bootstrap_command(connection):
    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as registry:
        threading.Thread(target=registry.serve_forever, daemon=True).start()
        images = {"bootstrapped": "localhost/absent", "published": f"127.0.0.1:{registry.server_port}/base:1"}
        with pytest.raises(ToolError, match=r"(?s)cannot pull.*nox -s base_image"):
            choose_image(connection, given=None, **images)
        with pytest.raises(ToolError, match="offline"):
            choose_image(connection, given=None, offline=True, **images)
        registry.shutdown()
