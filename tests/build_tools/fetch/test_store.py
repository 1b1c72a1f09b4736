import base64
import dataclasses
import hashlib
import os
import random
import ssl
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from checkout import ROOT
from loopback_mirror import Mirror, client

from build_tools.descriptions.locks import LockedFile
from build_tools.fetch.condarc import read_condarc
from build_tools.fetch.index import list_files
from build_tools.fetch.store import Store
from build_tools.support.errors import ToolError

CONTENT = random.Random(0).randbytes(400_000)
FILENAME = "demo-1.0-py3-none-any.whl"


@pytest.fixture
def file(mirror):
    return mirror.publish(FILENAME, CONTENT)


@pytest.fixture
def pip_variables(monkeypatch, tmp_path):
    """No settings but the test's own."""
    for name in list(os.environ):
        if name.startswith(("PIP_", "CONDA")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("PIP_CONFIG_FILE", os.devnull)
    monkeypatch.setenv("HOME", str(tmp_path))
    return monkeypatch


def test_a_file_is_downloaded_once(store, mirror, file):
    assert store.fetch(file).read_bytes() == CONTENT
    assert Store(store.cache, offline=True).fetch(file).name == FILENAME
    assert len(mirror.requests_for(file)) == 1


@pytest.mark.parametrize("fault", ["cut", "stall"])
def test_an_interrupted_transfer_resumes_where_it_stopped(store, mirror, file, fault):
    store.client = client(mirror.index_url, timeout=0.5, retries=5)
    mirror.fail(file, fault)
    assert store.fetch(file).read_bytes() == CONTENT
    assert mirror.requests_for(file)[-1]["Range"] == f"bytes={len(CONTENT) // 2}-"


def test_a_mirror_without_ranges_starts_over(store, mirror, file):
    mirror.serves_ranges = False
    mirror.fail(file, "cut")
    assert store.fetch(file).read_bytes() == CONTENT


@pytest.mark.parametrize("fault", [500, 503, "other", "trickle"])
def test_a_passing_fault_is_outlasted(store, mirror, file, fault):
    store.client = client(mirror.index_url, timeout=0.5, retries=5)
    mirror.fail(file, fault)
    mirror.faults["/simple/demo/"].append(502)
    assert store.fetch(file).read_bytes() == CONTENT


def test_retry_after_is_obeyed(store, mirror, file, monkeypatch):
    waits = []
    monkeypatch.setattr(time, "sleep", waits.append)
    mirror.fail(file, 429)
    assert store.fetch(file).read_bytes() == CONTENT
    assert waits == [1]


@pytest.mark.parametrize(
    ("fault", "message", "attempts"),
    [
        (503, r"failed 3 times \(HTTP 503\)", 3),
        ("cut", "the connection was cut", 3),
        ("other", "does not match its pin", 2),
        (401, "credentials", 1),
    ],
)
def test_a_lasting_fault_is_a_clear_error_and_the_next_run_succeeds(store, mirror, file, fault, message, attempts):
    mirror.fail(file, *[fault] * 20)
    with pytest.raises(ToolError, match=message):
        store.fetch(file)
    assert len(mirror.requests_for(file)) == attempts
    assert store.cached(file.sha256) is None
    mirror.faults.clear()
    assert store.fetch(file).read_bytes() == CONTENT


@pytest.mark.parametrize("leftover", [b"junk", CONTENT, CONTENT + b"more"], ids=["wrong", "whole", "too long"])
def test_any_leftover_of_an_earlier_run_ends_in_the_right_file(store, file, leftover):
    store.cache.folder("downloads").mkdir(parents=True)
    (store.cache.folder("downloads") / f"{file.sha256}.part").write_bytes(leftover)
    assert store.fetch(file).read_bytes() == CONTENT


def test_a_download_that_was_killed_is_resumed(store, mirror, file, pip_variables):
    mirror.fail(file, "stall")
    pip_variables.setenv("PIP_INDEX_URL", mirror.index_url)
    pip_variables.setenv("ENGINE_BUILD_CACHE", str(store.cache.root))
    script = f"from build_tools.fetch.store import *; Store().fetch({file!r})"
    partial = store.cache.folder("downloads") / f"{file.sha256}.part"
    with subprocess.Popen([sys.executable, "-c", script], cwd=ROOT) as process:
        while not (partial.exists() and partial.stat().st_size):
            assert process.poll() is None
            time.sleep(0.01)
        process.kill()
    assert store.fetch(file).read_bytes() == CONTENT
    assert "Range" in mirror.requests_for(file)[-1]


def test_a_file_that_no_lock_names_must_have_the_hash_that_its_index_publishes(store, mirror, file):
    (offer,) = list_files(file.name, store.client)
    mirror.fail(file, "other", "other")
    with pytest.raises(ToolError, match=f"expected {file.sha256}"):
        store.download(offer)


def test_a_corrupted_download_is_never_used(store, file):
    store.fetch(file).write_bytes(CONTENT[:-1])
    with pytest.raises(ToolError, match=f"lacks:\n  {FILENAME}"):
        Store(store.cache, offline=True).fetch(file)
    assert store.fetch(file).read_bytes() == CONTENT


def test_a_cache_entry_that_is_sound_but_not_the_pinned_file_is_never_used(store, file):
    store.cache.entry("downloads", file.sha256, lambda folder: (folder / FILENAME).write_bytes(b"other"))
    assert store.fetch(file).read_bytes() == CONTENT


def test_concurrent_fetches_download_once(store, mirror, file):
    with ThreadPoolExecutor(4) as pool:
        assert {path.read_bytes() for path in pool.map(store.fetch, [file] * 4)} == {CONTENT}
    assert len(mirror.requests_for(file)) == 1


def test_a_second_index_makes_up_for_a_bad_first(store, mirror, file):
    with Mirror() as bad:
        bad.publish(FILENAME, b"other bytes")
        store.client = client(bad.index_url, mirror.index_url)
        assert store.fetch(file).read_bytes() == CONTENT


def test_the_password_of_an_index_opens_its_files_and_reaches_no_message(store, mirror, file, caplog):
    mirror.authorization = "Basic " + base64.b64encode(b"user:s@cret").decode()
    store.client = client(mirror.index_url.replace("://", "://user:s%40cret@"))
    mirror.fail(file, 503, 503, 503)
    with pytest.raises(ToolError) as error:
        store.fetch(file)
    assert store.fetch(file).read_bytes() == CONTENT
    assert "cret" not in f"{error.value} {caplog.text}"


def test_each_of_two_indexes_on_one_server_gets_its_own_password(mirror, tmp_path):
    mirror.files["/files/second/demo.whl"] = CONTENT
    first, second = (mirror.url.replace("://", f"://{name}:key@") + f"/files/{name}" for name in ("first", "second"))
    mirror.authorization = "Basic " + base64.b64encode(b"second:key").decode()
    for number, url in enumerate([f"{second}/demo.whl", f"{mirror.url}/files/second/demo.whl"]):
        client(f"{first}/simple", f"{second}/simple").download(url, tmp_path / str(number), FILENAME)
        assert (tmp_path / str(number)).read_bytes() == CONTENT


def test_the_index_and_proxy_in_pips_configuration_are_used(store, mirror, file, pip_variables, tmp_path):
    with Mirror() as empty:
        (tmp_path / "pip.conf").write_text(f"[global]\nindex-url = {empty.index_url}\nproxy = {mirror.url}\n")
        pip_variables.setenv("PIP_CONFIG_FILE", str(tmp_path / "pip.conf"))
        assert Store(store.cache).fetch(file).read_bytes() == CONTENT
        assert not empty.requests
    assert mirror.requests_for(file)[0]["Host"] == empty.url.removeprefix("http://")


def test_pips_timeout_of_zero_means_no_limit_and_a_mistyped_one_is_named(store, mirror, file, pip_variables):
    pip_variables.setenv("PIP_INDEX_URL", mirror.index_url)
    pip_variables.setenv("PIP_TIMEOUT", "soon")
    with pytest.raises(ToolError, match=r"^[^\n]*\n[^\n]*timeout.*'soon'"):
        Store(store.cache).fetch(file)
    pip_variables.setenv("PIP_TIMEOUT", "0")
    assert Store(store.cache).fetch(file).read_bytes() == CONTENT


def test_a_private_ca_is_trusted_only_when_pip_or_the_machine_names_it(store, tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=mirror -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*request.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate, key)
    with Mirror(tls) as mirror:
        file = mirror.publish(FILENAME, CONTENT)
        store.client = client(mirror.index_url)
        with pytest.raises(ToolError, match="PIP_CERT"):
            store.fetch(file)
        store.client = client(mirror.index_url, cert=str(certificate))
        assert store.fetch(file).read_bytes() == CONTENT

        store.cache.prune(0)
        store.client = client(mirror.index_url)
        for name in ("REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
        assert store.fetch(file).read_bytes() == CONTENT


@pytest.mark.parametrize(
    "condarc",
    [
        "channel_alias: {url}/",
        "channel_alias: ${{MIRROR}}",
        "custom_channels: {{conda-forge: '{url}'}}",
        "mirrored_channels: {{conda-forge: ['{url}/gone', '{url}/conda-forge']}}",
        "\ufeffchannels:\r\n  - defaults\r\n  - {url}/conda-forge/\r\n",
    ],
)
def test_conda_packages_come_from_the_users_channel(store, mirror, pip_variables, tmp_path, condarc):
    (tmp_path / ".condarc").write_text(condarc.format(url=mirror.url), encoding="utf-8")
    pip_variables.setenv("MIRROR", mirror.url)
    file = LockedFile("demo", "1", "demo-1-0.conda", hashlib.sha256(CONTENT).hexdigest(), "linux-64")
    mirror.files["/conda-forge/linux-64/demo-1-0.conda"] = CONTENT
    assert store.fetch(file).read_bytes() == CONTENT


@pytest.mark.parametrize("condarc", ["channels: [", "custom_channels: [a]", "channel_alias: [a]", "proxy_servers: a"])
def test_a_mistake_in_condas_settings_is_named_with_its_file(pip_variables, tmp_path, condarc):
    (tmp_path / ".condarc").write_text(condarc)
    with pytest.raises(ToolError, match=r"\.condarc is not valid"):
        read_condarc()


def test_a_file_that_no_index_has_is_named(store, file):
    with pytest.raises(ToolError, match=r"no configured index offers demo-2\.0"):
        store.fetch(dataclasses.replace(file, filename=FILENAME.replace("1.0", "2.0")))
