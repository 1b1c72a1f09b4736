"""Adapters as a server's models."""

import json
import shutil
import subprocess
import sys

import pytest
import torch
import transformers
from server_process import ENDLESS, NAME, Server
from tiny_adapters import save_adapter

from engine.cli import main

PROMPT = [5, 6, 7]
LOAD, UNLOAD = "/v1/load_lora_adapter", "/v1/unload_lora_adapter"


@pytest.fixture(scope="module")
def pairs(tiny_model, tmp_path_factory):
    """By name, an adapter's folder and the log-probability of the likeliest token after PROMPT."""
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_model)
    made = {name: save_adapter(base, tmp_path_factory.mktemp(name), seed) for seed, name in enumerate(("sql", "poem"))}
    return {
        name: (request and request.lora_path, model(torch.tensor([PROMPT])).logits[0, -1].log_softmax(0).max().item())
        for name, (request, model) in (made | {NAME: (None, base)}).items()
    }


def modules(pairs):
    poem = json.dumps({"name": "poem", "path": pairs["poem"][0], "base_model_name": "alias"})
    return ["--enable-lora", "--lora-modules", f"sql={pairs['sql'][0]}", poem]


def best(server, model):
    reply = server.complete(PROMPT, model=model, max_tokens=1, logprobs=0)
    assert reply.model == model
    return pytest.approx(reply.choices[0].logprobs.token_logprobs[0], abs=1e-4)


@pytest.fixture(scope="module")
def server(tiny_model, template, pairs):
    variables = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "True", "ENGINE_API_KEY": "sesame"}
    with Server(tiny_model, *modules(pairs), "--chat-template", template, variables=variables, key="sesame") as server:
        yield server
        assert "Traceback" not in server.log


@pytest.mark.slow
def test_adapters_are_listed_and_answer_as_models(server, pairs):
    cards = {card["id"]: card.get("parent") for card in server.get("/v1/models").json()["data"]}
    assert cards == {NAME: None, "alias": None, "sql": NAME, "poem": "alias"}
    assert server.client.models.retrieve("sql").id == "sql"
    assert all(best(server, name) == expected for name, (_, expected) in pairs.items())
    assert len({server.chat(model=name, max_tokens=8).choices[0].message.content for name in pairs}) == 3


@pytest.mark.slow
def test_an_adapter_is_loaded_replaced_and_unloaded_while_a_request_runs(server, pairs, tmp_path):
    folder = shutil.copytree(pairs["sql"][0], tmp_path / "live")
    body = {"lora_name": "live", "lora_path": str(folder)}
    assert server.post(LOAD, json=body, headers={"Authorization": "Bearer wrong"}).status_code == 401
    assert server.post(LOAD, json=body).json()["id"] == "live"
    shutil.copytree(pairs["poem"][0], folder, dirs_exist_ok=True)
    assert "already loaded" in server.post(LOAD, json=body).text
    assert best(server, "live") == pairs["sql"][1]
    assert server.post(LOAD, json=body | {"load_inplace": True}).ok
    assert best(server, "live") == pairs["poem"][1]
    with server.complete(model="live", stream=True, **ENDLESS) as stream:
        assert server.post(UNLOAD, json={"lora_name": "live"}).ok
        assert server.post("/v1/completions", json={"model": "live", "prompt": "a"}).status_code == 404
        assert all(next(stream).choices[0].finish_reason is None for _ in range(20))
    assert server.post(UNLOAD, json={"lora_name": "live"}).status_code == 404


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "message"), [("alias", "name of the base"), ("new", "no adapter_config"), ("", "at least")]
)
def test_a_bad_load_is_refused(server, tmp_path, name, message):
    response = server.post(LOAD, json={"lora_name": name, "lora_path": str(tmp_path)})
    assert (response.status_code, message in response.text) == (400, True)


def test_without_the_opt_in_nothing_is_loaded(tiny):
    for route in (LOAD, UNLOAD):
        response = tiny.post(route, json={"lora_name": "sql"})
        assert (response.status_code, "ENGINE_ALLOW_RUNTIME_LORA_UPDATING" in response.text) == (404, True)


@pytest.mark.parametrize("route", [LOAD, UNLOAD])
def test_loading_and_unloading_need_the_key(tiny, route):
    assert tiny.post(route, json={"lora_name": "sql"}, headers={"Authorization": "Bearer wrong"}).status_code == 401


@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_batch_names_adapters_also_under_torchrun(tiny_model, pairs, tmp_path, monkeypatch, ranks):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    body = {"prompt": PROMPT, "temperature": 0, "max_tokens": 1, "logprobs": 0}
    # It allows nearly any token. Only the leading rank has its worker.
    body["structured_outputs"] = {"regex": "(?s:.+)"}
    lines = ({"custom_id": n, "method": "POST", "url": "/v1/completions", "body": body | {"model": n}} for n in pairs)
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, lines)))
    options = ["--served-model-name", NAME, "--device", "cpu", "--num-kv-blocks", 8, "-tp", ranks, *modules(pairs)]
    words = list(map(str, ["run-batch", tiny_model, "-i", source, "-o", tmp_path / "out.jsonl", *options]))
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node=2", "-m", "engine"]
    assert (main(words) if ranks == 1 else subprocess.call([*torchrun, *words], timeout=240)) == 0
    rows = map(json.loads, (tmp_path / "out.jsonl").read_text().splitlines())
    scores = [row["response"]["body"]["choices"][0]["logprobs"]["token_logprobs"][0] for row in rows]
    assert scores == pytest.approx([expected for _, expected in pairs.values()], abs=1e-4)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--lora-modules", "a=b"], "--lora-modules needs --enable-lora"),
        (["--enable-lora", "--lora-modules", "a=b", "a=c"], "unlike any other"),
        (["--enable-lora", "--lora-modules", "a=/gone"], "Cannot load the adapter 'a' from /gone"),
    ],
)
def test_bad_modules_stop_the_start(tiny_model, capsys, monkeypatch, words, message):
    monkeypatch.setattr("signal.signal", lambda *_: None)
    assert main(["serve", str(tiny_model), "--port", "0", "--device", "cpu", "--num-kv-blocks", "8", *words]) == 2
    assert message in capsys.readouterr().err
