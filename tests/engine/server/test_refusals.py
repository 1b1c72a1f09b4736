"""Each mistake reaches the openai client as its own exception, with the parameter's name."""

import json
import typing

import openai
import pytest
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import response_create_params
from openai.types.shared import ErrorObject
from server_process import NAME

from engine.server.api.chat import ChatBody
from engine.server.api.completions import CompletionBody
from engine.server.api.fields import near_miss
from engine.server.api.responses import ResponsesBody

USER = {"role": "user", "content": "Hello"}
IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


def tool(name, **parameters):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def schema(**fields):
    return {"type": "json_schema", "json_schema": {"name": "s", "schema": fields}}


def error_of(response, status):
    assert response.status_code == status
    assert response.headers["x-request-id"]
    return ErrorObject.model_validate(response.json()["error"], strict=True)


@pytest.mark.parametrize(
    ("parameter", "value", "words"),
    [
        ("prompt", "", "empty"),
        ("prompt", [], "empty"),
        ("prompt", None, "required"),
        ("prompt", [[1], [259]], "Prompt 1: Each token id"),
        ("prompt", [1, "a"], "list of token ids"),
        ("prompt", [True], "list of token ids"),
        ("prompt", [5] * 32_768, "32768"),
        ("prompt", ["a"] * 9, "limit is 8"),
        ("max_tokens", 32_767, "maximum context length is 32768"),
        ("max_tokens", -1, "at least 0"),
        ("max_tokens", "3", "integer"),
        ("temperature", -1, "from 0"),
        ("temperature", 10**400, "number"),
        ("top_p", 1.1, "from 0 to 1"),
        ("n", 129, "128"),
        ("n", 5, "max_num_seqs"),
        ("seed", 2**64, "integer"),
        ("logprobs", 21, "20"),
        ("stop", ["a"] * 65, "at most 64"),
        ("stop", "", "1 to 1024"),
        ("logit_bias", {"x": 1}, "token ids"),
        ("logit_bias", {"259": 1}, "258"),
        ("logit_bias", {"1": "high"}, "number"),
        ("suffix", "end", "not supported"),
        ("best_of", 2, "not supported"),
        ("temprature", 1, "Did you mean temperature"),
        ("maxTokens", 1, "Did you mean max_tokens"),
        ("guided_json", {"type": "object"}, "not supported"),
        ("tools", [tool("f")], "not supported"),
        ("stop_regex", "a+", "not supported"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_completion_is_a_400_that_names_the_parameter(tiny, parameter, value, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        tiny.complete(extra_body={parameter: value})
    assert (caught.value.param, caught.value.type) == (parameter, "invalid_request_error")


@pytest.mark.parametrize(
    ("fields", "parameter", "words"),
    [
        ({"messages": []}, "messages", "at least 1"),
        ({"messages": [USER, {"role": "system", "content": "taboo"}]}, "messages", "no taboos"),
        ({"messages": [{"role": "user", "content": "a" * 32_768}]}, "messages", "32768"),
        ({"messages": [{"role": "user", "content": [IMAGE]}]}, "messages[0].content[0].type", "image_url"),
        ({"messages": [USER, {"role": "user"}]}, "messages[1].content", "required"),
        ({"messages": [USER | {"tool_call_id": "1"}]}, "messages[0].tool_call_id", "role tool"),
        ({"tools": [{"type": "custom", "function": {"name": "f"}}]}, "tools[0].type", "function"),
        ({"tools": [tool("a b")]}, "tools", "letters"),
        ({"tools": [tool("f"), tool("f")]}, "tools", "Two tools"),
        ({"tools": [tool("f", type="nope")], "tool_choice": "required"}, "tools", "nope"),
        ({"tools": [tool("f")], "tool_choice": tool("g")}, "tool_choice", "name from tools"),
        ({"tool_choice": "required"}, "tool_choice", "needs tools"),
        ({"tool_choice": "any"}, "tool_choice", "auto, required"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "go together"),
        ({"response_format": schema(type="array", uniqueItems=True)}, "response_format", "uniqueItems"),
        ({"response_format": schema(description="a" * 300_000)}, "response_format", "limit is 262144"),
        ({"structured_outputs": {"regex": "("}}, "structured_outputs", "unclosed group"),
        ({"structured_outputs": {"regexp": "a"}}, "structured_outputs", "no option regexp"),
        ({"stream_options": {"include_usag": True}}, "stream_options.include_usag", "include_usage"),
        ({"messages": [USER | {"tool_call": []}]}, "messages[0].tool_call", "tool_calls"),
        ({"include_reasoning": False}, "include_reasoning", "not supported"),
        ({f"label{n}": 1 for n in range(300)}, "label256", "unknown fields"),
        ({"top_logprobs": 2}, "top_logprobs", "needs logprobs"),
        ({"max_completion_tokens": -1}, "max_completion_tokens", "at least 0"),
        ({"max_completion_tokens": 40_000}, "max_completion_tokens", "context length"),
        ({"chat_template_kwargs": {"chat_template": "{{ 1 }}"}}, "chat_template_kwargs", "may not set chat_template"),
        ({"stream": True, "prompt_logprobs": 1}, "prompt_logprobs", "cannot be streamed"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_chat_is_a_400_that_names_the_parameter(tiny, fields, parameter, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        tiny.chat(extra_body=fields)
    assert caught.value.param == parameter


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b'{"prompt": "\\ud800"}', b'{"temperature": NaN}', b"[" * 100_000, b"1" * 100_000],
    ids=lambda body: repr(body[:20]),
)
def test_a_body_that_is_no_json_object_is_a_400(tiny, body):
    assert "JSON" in error_of(tiny.post("/v1/completions", data=body), 400).message


HARMLESS = {
    *("prediction", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention", "safety_identifier"),
    *("service_tier", "store", "access_programs", "background_options", "image", "max_tool_calls", "storage_routing"),
    *("stream_options", "user"),
}


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (completion_create_params.CompletionCreateParamsStreaming, CompletionBody),
        (chat_create_params.CompletionCreateParamsStreaming, ChatBody),
        (response_create_params.ResponseCreateParamsStreaming, ResponsesBody),
    ],
)
def test_every_field_of_the_openai_client_is_served_refused_by_name_or_harmless(theirs, ours):
    others = typing.get_type_hints(theirs).keys() - ours.model_fields.keys() - ours.lacking.keys() - {"conversation"}
    assert others <= HARMLESS
    assert not any(near_miss(name, (*ours.model_fields, *ours.lacking)) for name in others)


def test_a_harmless_field_is_accepted_at_any_depth_and_logged_once(tiny):
    part = {"type": "text", "text": "Hello", "cache_control": {"type": "ephemeral"}}
    fields = {"messages": [{"role": "user", "content": [part], "provider_specific_fields": {"a": 1}}], "store": True}
    fields |= {"stream_options": {"tracing": 1}, "priority": 3, "use_beam_search": False}
    expected = tiny.chat(max_tokens=3).choices
    assert [tiny.chat(max_tokens=3, extra_body=fields).choices for _ in "ab"] == [expected] * 2
    assert [tiny.log.count(f"the field '{name}'") for name in ("provider_specific_fields", "tracing")] == [1, 1]


def test_what_is_too_long_has_the_code_that_makes_clients_shorten_it(tiny):
    def code(call, *prompt, **options):
        with pytest.raises(openai.BadRequestError) as caught:
            call(*prompt, **options)
        return caught.value.code

    assert code(tiny.chat, "a" * 32_768) == "context_length_exceeded"
    assert code(tiny.chat, max_completion_tokens=32_768) == "context_length_exceeded"
    assert code(tiny.complete, [[5], [5] * 32_768]) == "context_length_exceeded"
    assert code(tiny.complete, "") is None


def test_a_reply_of_too_many_prompt_scores_is_refused(tiny):
    with pytest.raises(openai.BadRequestError, match="5040672 log-probabilities") as caught:
        tiny.complete([[5] * 30_000] * 2, n=4, echo=True, logprobs=20, max_tokens=4)
    assert caught.value.param == "logprobs"


def test_null_and_default_values_of_lacking_features_are_accepted(tiny):
    tiny.complete(suffix=None, best_of=1, stop=None, user="someone", max_tokens=1)
    tiny.chat(tools=[], tool_choice="none", audio=None, store=False, response_format={"type": "text"}, max_tokens=1)
    tiny.chat(reasoning_effort="none", max_tokens=1)


def test_an_unknown_model_is_a_404(tiny):
    for call in (tiny.complete, tiny.chat, tiny.client.models.retrieve):
        with pytest.raises(openai.NotFoundError) as caught:
            call(model="other")
        assert caught.value.code == "model_not_found"
    error_of(tiny.get("/v2/models/other/ready"), 404)


def test_an_unknown_route_or_method_has_the_error_object(tiny):
    assert "/v1/embeddings" in error_of(tiny.post("/v1/embeddings"), 404).message
    error_of(tiny.get("/v1/completions"), 405)


def test_a_body_over_the_limit_is_a_413_however_it_is_sent(tiny):
    with pytest.raises(openai.APIStatusError) as caught:
        tiny.complete("a" * 4_000_000)
    assert (caught.value.status_code, caught.value.code) == (413, "request_too_large")
    error_of(tiny.post("/v1/completions", data=iter([b" " * 2_100_000] * 2)), 413)
    with tiny.send_raw("", length=10**12) as connection:
        assert connection.recv(12) == b"HTTP/1.1 413"


def test_every_model_route_needs_the_key_and_no_probe_does(tiny):
    with pytest.raises(openai.AuthenticationError):
        tiny.connect(api_key="sesam").models.list()
    guarded = []
    for path, methods in tiny.get("/openapi.json").json()["paths"].items():
        (method,) = methods
        for header in (None, "sesame", "Bearer ", "Bearer é"):
            url = tiny.url + path.format(model=NAME)
            response = tiny.http.request(method, url, headers={"Authorization": header})
            if "/v1/" in path or "tokenize" in path or "cache" in path:
                assert (response.status_code, response.json()["error"]["type"]) == (401, "authentication_error")
                guarded.append(path)
            else:
                assert response.status_code == 200
    assert len(set(guarded)) == 17


def test_the_request_id_is_in_the_header_and_the_log_and_the_prompt_is_not(tiny):
    given = tiny.complete("a private matter", extra_headers={"x-request-id": "from-the-client"})._request_id
    made = tiny.post("/v1/completions", data=json.dumps({"a private matter": 1})).headers["x-request-id"]
    tiny.wait_until_idle()
    assert given == "from-the-client"
    assert f"{given} POST /v1/completions 200" in tiny.log
    assert f"{made} POST /v1/completions 400" in tiny.log
    assert "private" not in tiny.log


def test_a_path_cannot_forge_a_line_of_the_log(tiny):
    tiny.get("/a%0Aforged")
    tiny.wait_until_idle()
    assert "/a%0Aforged 404" in tiny.log


def test_a_nested_field_that_shapes_the_reply_at_other_servers_is_refused(tiny):
    with pytest.raises(openai.BadRequestError, match=r"response_format\.schema is not supported"):
        tiny.chat(response_format={"type": "json_object", "schema": {"type": "object"}})
    with pytest.raises(openai.BadRequestError, match=r"messages\[0\]\.prefix is not supported"):
        tiny.chat(messages=[{"role": "assistant", "content": "a", "prefix": True}])
