"""Other people's tools, from locks/harness-*.txt, against the server."""

import json
import subprocess
import sys

import pytest
from checkout import LOCKS, ROOT
from server_process import NAME, Server

from build_tools.fetch.environments import locked_environment

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1500)]

QUESTIONS = [
    {"question": "The capital of France is", "choices": ["Rome", "Paris", "a small café"], "answer": 1},
    {"question": "Two plus two makes", "choices": ["four", "nine hundred", "fish"], "answer": 0},
    {"question": "At night, the sky is", "choices": ["made of cheese", "loud", "dark"], "answer": 2},
    {"question": "A llama 🦙 is a kind of", "choices": ["animal", "car", "soup"], "answer": 0},
    {"question": "The opposite of hot is", "choices": ["hot", "cold", "Tuesday"], "answer": 1},
]
# With these, the clients speak to the server alone.
QUIET = {"LANGSMITH_TRACING": "false", "LANGCHAIN_TRACING_V2": "false", "OTEL_SDK_DISABLED": "true"}
QUIET |= {"PYDANTIC_AI_NO_BANNER": "1", "NO_PROXY": "127.0.0.1", "OPENAI_AGENTS_DISABLE_TRACING": "1"}
QUIET |= {f"LITELLM_LOCAL_{name}": "True" for name in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS")}
QUIET |= {"HF_HUB_OFFLINE": "1", "HF_UPDATE_DOWNLOAD_COUNTS": "0"}


@pytest.fixture(scope="module")
def harness():
    return locked_environment(LOCKS, "harness")


def run(harness, folder, *command, **variables):
    environment = {**harness.variables(), "OMP_NUM_THREADS": "1", **variables}
    result = subprocess.run(list(map(str, command)), cwd=folder, env=environment, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def test_lm_eval_scores_a_task_as_it_does_with_transformers(harness, smol, smollm2, tmp_path):
    (tmp_path / "questions.jsonl").write_text("\n".join(map(json.dumps, QUESTIONS)))
    task = {
        "task": "quiz",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": "questions.jsonl"}, "cache_dir": "datasets"},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "{{question}}",
        "doc_to_choice": "choices",
        "doc_to_target": "answer",
        "metric_list": [{"metric": "acc"}, {"metric": "acc_norm"}],
    }
    (tmp_path / "quiz.yaml").write_text(json.dumps(task))

    def evaluate(backend, arguments):
        options = ["--model", backend, "--model_args", arguments, "--tasks", "quiz.yaml", "--batch_size", 4]
        options += ["--device", "cpu", "--log_samples", "--output_path", backend]
        # Otherwise `datasets` reports each load of a local file to its makers.
        run(harness, tmp_path, "lm_eval", *options, HF_UPDATE_DOWNLOAD_COUNTS="0")
        (results,), (samples,) = ((tmp_path / backend).rglob(name) for name in ("results_*", "samples_*"))
        answers = [pair for line in samples.read_text().splitlines() for pair in json.loads(line)["filtered_resps"]]
        return json.loads(results.read_text())["results"], [float(p) for p, _ in answers], [g for _, g in answers]

    address = f"base_url={smol.url}/v1/completions,tokenizer_backend=huggingface"
    scores, likelihoods, greedy = evaluate("local-completions", f"model={NAME},tokenizer={smollm2},{address}")
    expected = evaluate("hf", f"pretrained={smollm2},dtype=float32")
    assert (scores, likelihoods, greedy) == (expected[0], pytest.approx(expected[1], abs=1e-3), expected[2])
    assert (len(likelihoods), len(set(greedy))) == (15, 2)


@pytest.mark.skipif(sys.version_info < (3, 11), reason="schemathesis needs Python 3.11")
def test_schemathesis_finds_no_server_error(harness, tiny_model, template, tmp_path):
    with Server(tiny_model, "--chat-template", template, "--max-model-len", 64) as server:
        document = server.get("/openapi.json").json()
        # The same routes twice would halve the search, and a random model name would end it at the 404.
        document["paths"] = {path: route for path, route in document["paths"].items() if "openai" not in path}
        schemas = document["components"]["schemas"]
        for body in ("CompletionBody", "ChatBody", "ResponsesBody", "MessagesBody", "CountBody"):
            schemas[body]["properties"]["model"]["enum"] = [NAME]
        # An empty prompt or message would end it too, before any option is looked at.
        for form in schemas["CompletionBody"]["properties"]["prompt"]["anyOf"]:
            form["minLength" if form["type"] == "string" else "minItems"] = 1
        schemas["Message"]["required"].append("content")
        schemas["Message"]["properties"]["content"]["examples"] = ["Hello"]
        (tmp_path / "openapi.json").write_text(json.dumps(document))
        options = ["--url", server.url, "--checks", "not_a_server_error", "--max-examples", 100, "--seed", 0]
        options += ["--suppress-health-check", "all", "--request-timeout", 120, "--phases", "coverage,fuzzing"]
        run(harness, tmp_path, "schemathesis", "run", "openapi.json", *options)
        for route in ("completions", "chat/completions"):
            assert server.log.count(f"POST /v1/{route} 200") > 10
            assert server.log.count(f"POST /v1/{route} 400") > 10
        assert "Traceback" not in server.log
        server.wait_until_idle()


@pytest.mark.skipif(sys.version_info < (3, 11), reason="langchain-openai needs Python 3.11")
def test_langchain_and_pydantic_ai_get_typed_results_and_calls(harness, smol, caller_model, tmp_path):
    with Server(caller_model, "--num-kv-blocks", 64) as scripted:
        script = ROOT / "tests/support/framework_clients.py"
        printed = run(harness, tmp_path, "python", script, f"{smol.url}/v1", f"{scripted.url}/v1", NAME, **QUIET)
    report = json.loads(printed.splitlines()[-1])
    assert list(report.pop("types").values()) == ["Place"] * 6
    assert report == {"forced": ["Place"], "answered": True, "free": [{"city": "Paris"}, {"city": "Köln"}]}


@pytest.mark.skipif(sys.version_info < (3, 11), reason="the clients are locked from Python 3.11 on")
def test_agents_clients_each_finish_a_streamed_loop_of_two_calls(harness, agent, tmp_path):
    script = ROOT / "tests/support/agent_clients.py"
    report = json.loads(run(harness, tmp_path, "python", script, agent.url, agent.key, NAME, **QUIET).splitlines()[-1])
    assert report == {name: ["Paris", "Köln", "Rain in both."] for name in report}
    assert len(report) == 11


@pytest.mark.skipif(sys.version_info < (3, 11), reason="guidellm is locked from Python 3.11 on")
def test_guidellm_finishes_a_benchmark(harness, smol, smollm2, tmp_path):
    options = ["--backend", f"kind=openai_http,target={smol.url}", "--profile", "kind=synchronous"]
    options += ["--data", "kind=synthetic_text,prompt_tokens=16,output_tokens=4"]
    options += ["--tokenizer", f"kind=huggingface_auto,model={smollm2}", "--constraint", "kind=max_requests,count=3"]
    run(harness, tmp_path, "guidellm", "run", *options, **QUIET)
    (benchmark,) = json.loads((tmp_path / "benchmarks.json").read_text())["benchmarks"]
    requests = benchmark["requests"]
    assert ([each["output_tokens"] for each in requests["successful"]], requests["errored"]) == ([4] * 3, [])
