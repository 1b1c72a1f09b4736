"""Machines that share compilations through a real Redis. Each compile cache stands for one machine."""

import socket
import subprocess

import pytest
from checkout import pinned_program
from tiny_project import CPU_ONLY

from build_tools.making.wheel.options import BuildOptions
from build_tools.support.errors import UsageError

SOURCES = ["csrc/cpu/answer.cpp", "csrc/cpu/where.cpp"]


@pytest.fixture
def redis(tmp_path, monkeypatch):
    """Returns a function that runs a command on the server."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = str(free.getsockname()[1])
    command = [pinned_program("redis", "redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", ""]
    client = [pinned_program("redis", "redis-cli"), "-p", port]
    with subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True) as server:
        try:
            assert any("Ready to accept" in line for line in server.stdout)
            monkeypatch.setenv("ENGINE_REMOTE_CACHE", f"redis://127.0.0.1:{port}")
            yield lambda *words: subprocess.check_output([*client, *words], text=True).strip()
        finally:
            server.kill()


@pytest.fixture
def compiled_on(project, tmp_path, monkeypatch):
    def build(machine, **options):
        monkeypatch.setenv("ENGINE_COMPILE_CACHE", str(tmp_path / machine))
        build.wheel = project.build(out=tmp_path / f"{machine}-out", **options).read_bytes()
        return [source for source in project.timings.compiled if source in SOURCES]

    return build


@pytest.mark.slow
def test_main_writes_a_pull_request_reads_and_a_release_does_neither(project, redis, compiled_on, monkeypatch, caplog):
    project.git("tag", "v1.0.0")
    monkeypatch.setenv("BUILDKITE_PULL_REQUEST", "7")
    assert (compiled_on("pull request"), redis("dbsize")) == (SOURCES, "0")
    monkeypatch.setenv("BUILDKITE_PULL_REQUEST", "false")
    assert compiled_on("main") == SOURCES
    compiled = compiled_on.wheel
    monkeypatch.setenv("BUILDKITE_PULL_REQUEST", "8")
    assert (compiled_on("another"), compiled_on.wheel) == ([], compiled)

    # On the machine that has just fetched these objects, and has the wheel of them in its folder.
    redis("config", "resetstat")
    assert compiled_on("another", release=True) == SOURCES
    assert "cmdstat_get" not in redis("info", "commandstats")

    redis("shutdown")
    assert compiled_on("cut off") == SOURCES
    assert "the remote cache failed" in caplog.text


@pytest.mark.slow
def test_neither_build_of_reproduce_asks_the_server(project, redis):
    project.run("reproduce", *CPU_ONLY)
    assert "cmdstat_get" not in redis("info", "commandstats")


@pytest.mark.slow
@pytest.mark.usefixtures("container_base")
def test_a_container_takes_what_the_host_compiled(project, redis, compiled_on, tmp_path):
    compiled_on("host", processor="aarch64")
    result = project.run("build_wheel", "--container", "--arch", "aarch64", *CPU_ONLY)
    assert "Compiled: nothing" in result.stderr
    assert next(project.root.glob("dist/*.whl")).read_bytes() == compiled_on.wheel


@pytest.mark.parametrize(
    ("setting", "pull_request", "options", "storage"),
    [
        ("file:///cache", "false", {}, "file:///cache"),
        ("file:///cache", "7", {}, "file:///cache read-only"),
        ("file:///cache read-only", "false", {}, "file:///cache read-only"),
        ("file:///cache", "false", {"release": True}, None),
        ("file:///cache", "false", {"offline": True}, None),
    ],
)
def test_who_may_write_to_the_cache_and_who_may_read_it(project, monkeypatch, setting, pull_request, options, storage):
    monkeypatch.setenv("ENGINE_REMOTE_CACHE", setting)
    monkeypatch.setenv("BUILDKITE_PULL_REQUEST", pull_request)
    assert BuildOptions.resolve(project.load(), **options).remote_storage == storage


@pytest.mark.parametrize("value", ["https://me:secret@example.invalid", "redis://a redis://b", "cache"])
def test_a_setting_that_ccache_could_misread_is_refused_and_not_shown(project, monkeypatch, value):
    monkeypatch.setenv("ENGINE_REMOTE_CACHE", value)
    with pytest.raises(UsageError, match="ENGINE_REMOTE_CACHE must be") as error:
        BuildOptions.resolve(project.load())
    assert "secret" not in str(error.value)
