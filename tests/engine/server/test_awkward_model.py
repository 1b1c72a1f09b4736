"""A SentencePiece model with a NaN in its weights, a template that reads reasoning_effort, and a small cache."""

import json
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from server_process import NAME

from engine import LLM, SamplingParams
from engine.config import EngineConfig
from engine.errors import RequestError
from engine.loop.core import Engine
from engine.server.api.chat import ChatBody
from engine.server.api.fields import parse
from engine.server.api.models import Models
from engine.server.api.responses import ResponsesBody
from engine.server.config import ServerConfig

GREETING = {"max_tokens": 2, "logit_bias": {"258": 100}}
QUESTION = [{"role": "user", "content": "greet me"}]
BEGUN = [*QUESTION, {"role": "assistant", "content": "Oh"}]
CONTINUE = {"continue_final_message": True, "add_generation_prompt": False}


def test_a_served_chat_reply_starts_with_no_space_and_a_continuation_keeps_its_own(cramped):
    assert cramped.chat(**GREETING).choices[0].message.content == "Hi Hi"
    assert "".join(chunk.choices[0].delta.content for chunk in cramped.chat(stream=True, **GREETING)) == "Hi Hi"
    assert cramped.chat(messages=BEGUN, extra_body=CONTINUE, **GREETING).choices[0].message.content == " Hi Hi"
    assert cramped.complete(**GREETING).choices[0].text == " Hi Hi"


def test_so_does_an_offline_one(awkward_model):
    params = SamplingParams(temperature=0, max_tokens=2, logit_bias={258: 100})
    with LLM(awkward_model, device="cpu", num_kv_blocks=16) as llm:
        results = llm.chat(QUESTION, params) + llm.chat(BEGUN, params, **CONTINUE) + llm.generate("Oh", params)
    assert [result.outputs[0].text for result in results] == ["Hi Hi", " Hi Hi", " Hi Hi"]


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("route", ["complete", "chat"])
def test_logits_that_are_not_finite_fail_that_request_alone(cramped, route, stream):
    sound = {"max_tokens": 100, "logit_bias": {"257": -100}, "extra_body": {"ignore_eos": True}}
    alone = cramped.complete(**sound).choices
    with ThreadPoolExecutor() as pool:
        neighbour = pool.submit(cramped.complete, **sound)
        with pytest.raises(openai.APIError, match=r"NaN or infinite logits.*float16") as caught:
            list(getattr(cramped, route)("Hello!", stream=stream, n=2, max_tokens=5))
    assert (caught.value.code, caught.value.type) == ("generation_failed", "server_error")
    assert stream or caught.value.status_code == 500
    assert neighbour.result().choices == alone
    assert cramped.get("/health").status_code == 200
    cramped.wait_until_idle()
    assert "Traceback" not in cramped.log


def test_one_failed_prompt_fails_its_request_and_frees_the_others(cramped):
    with pytest.raises(openai.InternalServerError, match="NaN"):
        cramped.complete(["Hello", "Hello!"], max_tokens=200, echo=True, logprobs=1)
    cramped.wait_until_idle()


def test_a_client_that_retries_does_not_send_such_a_request_again(cramped):
    before = cramped.metrics().get("sequences_ended_total:error", 0)
    with pytest.raises(openai.InternalServerError, match="NaN"):
        cramped.client.with_options(max_retries=2).completions.create(model=NAME, prompt="!")
    cramped.wait_until_idle()
    assert cramped.metrics()["sequences_ended_total:error"] == before + 1


def test_the_reported_context_is_one_that_the_cache_holds(cramped):
    context = cramped.client.models.retrieve(NAME).max_model_len
    assert context == cramped.metrics()["kv_blocks"] * 16 < 512
    assert cramped.complete([5] * (context - 2), **GREETING).usage.total_tokens == context


def test_reasoning_effort_reaches_a_served_template(cramped):
    def prompt_tokens(**options):
        return cramped.chat(**GREETING, **options).usage.prompt_tokens

    assert prompt_tokens(reasoning_effort="medium") == prompt_tokens() + len("medium")


@pytest.fixture(scope="module")
def engine(awkward_model):
    loaded = Engine.load(EngineConfig(awkward_model, device="cpu", num_kv_blocks=16))
    yield loaded
    loaded.close()


@pytest.mark.parametrize(
    ("template", "effort", "variables", "expected"),
    [
        ("{{ reasoning_effort }}", "low", {}, "low"),
        ("{{ reasoning_effort }}", "low", {"reasoning_effort": "high"}, "contradicts reasoning_effort"),
        ("{{ enable_thinking }}", "none", {}, "False"),
        ("{{ enable_thinking }}", "medium", {"enable_thinking": True}, "True"),
        ("{{ enable_thinking }}", "none", {"enable_thinking": True}, "contradicts enable_thinking"),
        ("{{ enable_thinking }}", "high", {}, 'or send "none", or send "medium"'),
        ("{{ 'plain' }}", "none", {}, "plain"),
        ("{{ 'plain' }}", "medium", {}, 'or send "none".'),
        ("{{ '<think>' }}", "none", {}, "Leave it out."),
    ],
)
def test_reasoning_effort_is_applied_or_refused(engine, template, effort, variables, expected):
    fields = {"reasoning_effort": effort, "chat_template_kwargs": variables}
    body = json.dumps({"model": NAME, "messages": QUESTION, **fields})
    models = Models(engine, ServerConfig([NAME], chat_template=template))
    if " " not in expected:
        assert parse(ChatBody, body).answer(models).requests[0].prompt == expected
        return
    with pytest.raises(RequestError, match=expected) as caught:
        parse(ChatBody, body).answer(models)
    assert caught.value.parameter == "reasoning_effort"


@pytest.mark.parametrize("role", ["system", "developer"])
@pytest.mark.parametrize(("kind", "field"), [(ChatBody, "messages"), (ResponsesBody, "input")])
def test_late_instructions_join_the_users_turn_only_if_the_template_refuses_them(engine, template, kind, field, role):
    roles = ["system", role, "user", "assistant", role, "user"]
    body = json.dumps({"model": NAME, field: [{"role": each, "content": str(at)} for at, each in enumerate(roles)]})

    def prompt(source):
        return parse(kind, body).answer(Models(engine, ServerConfig([NAME], chat_template=source))).requests[0].prompt

    assert prompt(template.read_text()) == "system:0\n\n1\nuser:2\nassistant:3\nuser:4\n\n5\n"
    assert prompt(None).endswith("[assistant]3[system]4[user]5")
