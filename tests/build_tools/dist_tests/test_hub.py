"""How tests/distributed learns that a model cannot be had, against a hub on loopback."""

import json
import socket
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import hub_weights
import pytest
from huggingface_hub import constants

COMMIT = "a" * 40


@pytest.fixture
def use_hub(tmp_path, monkeypatch):
    def use(port):
        endpoint = f"http://127.0.0.1:{port}"
        monkeypatch.setattr(
            constants, "HUGGINGFACE_CO_URL_TEMPLATE", endpoint + "/{repo_id}/resolve/{revision}/{filename}"
        )

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)
    return use


@pytest.fixture
def closed_hub(use_hub):
    with socket.socket() as hub:
        hub.bind(("127.0.0.1", 0))
        use_hub(hub.getsockname()[1])
        yield hub


@pytest.mark.parametrize(
    ("status", "code", "reason"), [(401, "GatedRepo", "gated.*HF_TOKEN"), (403, "", "HTTP 403"), (503, "", "HTTP 503")]
)
def test_a_refusal_is_explained_without_retries(use_hub, status, code, reason):
    requests = []

    class Refuse(BaseHTTPRequestHandler):
        def do_HEAD(self):
            requests.append(self.path)
            self.send_response(status)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Refuse) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        use_hub(server.server_port)
        try:
            with pytest.raises(hub_weights.UnavailableError, match=reason):
                hub_weights.fetch("org/model")
        finally:
            server.shutdown()
    assert requests == ["/org/model/resolve/main/config.json"]


def test_a_silent_hub_times_out(closed_hub, monkeypatch):
    closed_hub.listen()
    monkeypatch.setattr(hub_weights, "PROBE_SECONDS", 0.2)
    with pytest.raises(hub_weights.UnavailableError, match=r"could not be reached.*Timeout"):
        hub_weights.fetch("org/model")


def test_offline_a_cached_model_is_used_only_if_it_is_complete(closed_hub, tmp_path):
    repository = tmp_path / "models--org--model"
    snapshot = repository / "snapshots" / COMMIT
    snapshot.mkdir(parents=True)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(COMMIT)
    index = {"weight_map": {"a": "model-1.safetensors", "b": "model-2.safetensors"}}
    (snapshot / "model.safetensors.index.json").write_text(json.dumps(index))
    (snapshot / "config.json").touch()
    (snapshot / "model-1.safetensors").touch()
    with pytest.raises(hub_weights.UnavailableError, match="could not be reached"):
        hub_weights.fetch("org/model")
    (snapshot / "model-2.safetensors").touch()
    assert hub_weights.fetch("org/model") == snapshot
