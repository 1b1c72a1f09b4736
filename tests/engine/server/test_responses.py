"""The Responses API, held to the openai client's types."""

import json
import re
from typing import Literal

import openai
import pydantic
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from scripted_model import WEATHER
from server_process import NAME

FUNCTION = {"type": "function", **WEATHER["function"]}
CUSTOM = {"type": "custom", "name": "weather"}
GRAMMAR = {"type": "grammar", "syntax": "lark"}
HOSTED = {"type": "web_search", "filters": {"allowed_domains": []}}
QUESTION = [{"role": "user", "content": "Weather?"}]
EVENT = pydantic.TypeAdapter(ResponseStreamEvent)


class Place(pydantic.BaseModel):
    city: Literal["Paris", "Köln"]


def respond(server, stream, **fields):
    answer = server.post("/v1/responses", json={"model": NAME, "input": QUESTION, "stream": stream, **fields})
    assert answer.status_code == 200, answer.text
    if not stream:
        return Response.model_validate(answer.json())
    events = [EVENT.validate_json(line[6:]) for line in answer.content.splitlines() if line.startswith(b"data: ")]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.item for event in events if event.type == "response.output_item.done"] == events[-1].response.output
    return events[-1].response


def last_prompt(server):
    return [line for line in server.log.splitlines() if " prompt: " in line][-1]


@pytest.mark.parametrize("stream", [False, True])
def test_a_loop_of_calls_takes_its_own_output_back(agent, stream):
    history, kinds = list(QUESTION), []
    for _ in range(3):
        response = respond(agent, stream, input=history, tools=[FUNCTION, HOSTED], instructions="Be brief.")
        kinds.append([item.type for item in response.output])
        history += [item.model_dump() for item in response.output]
        calls = (item for item in response.output if item.type == "function_call")
        history += [{"type": "function_call_output", "call_id": each.call_id, "output": "Rain"} for each in calls]
    assert kinds == [["reasoning", "message", "function_call"], ["function_call"], ["message"]]
    assert (response.output_text, response.status, len(response.tools)) == ("Rain in both.", "completed", 1)
    prompt = last_prompt(agent)
    assert "[system]Be brief.[user]Weather?[assistant]<think>Two cities.</think>Looking.<tool_call>" in prompt
    assert ("Köln" in prompt.split("[tool]")[1], "web_search" in prompt) == (True, False)


def test_the_clients_stream_adds_up_and_counts_the_reasoning(agent):
    with agent.client.responses.stream(model=NAME, input="Weather?", tools=[FUNCTION]) as stream:
        deltas = "".join(event.delta for event in stream if event.type.endswith(".delta"))
        response = stream.get_final_response()
    assert deltas == f"Two cities.Looking.{response.output[-1].arguments}"
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens


@pytest.mark.parametrize("stream", [False, True])
def test_namespaces_and_custom_tools_come_back_as_they_were_offered(agent, stream):
    group = {"type": "namespace", "name": "sky", "description": "Outdoors", "tools": [FUNCTION]}
    call = respond(agent, stream, tools=[group]).output[-1]
    assert (call.namespace, call.name, json.loads(call.arguments)) == ("sky", "weather", {"city": "Paris"})

    choice = {"type": "function", "namespace": "sky", "name": "weather"}
    call = respond(agent, stream, tools=[CUSTOM, group], tool_choice=choice).output[-1]
    assert (call.type, call.namespace, call.name) == ("function_call", "sky", "weather")


@pytest.mark.parametrize("stream", [False, True])
def test_a_custom_tool_gets_free_text(tiny, stream):
    quote = tiny.post("/tokenize", json={"prompt": 'x"', "add_special_tokens": False}).json()["tokens"]
    bias = {"logit_bias": {quote[0]: 100, quote[1]: 97}, "frequency_penalty": 2, "temperature": 0}
    (call,) = respond(tiny, stream, tools=[CUSTOM], tool_choice=CUSTOM, max_output_tokens=300, **bias).output
    assert (call.type, call.name, set(call.input)) == ("custom_tool_call", "weather", {"x"})
    result = {"type": "custom_tool_call_output", "call_id": call.call_id, "output": "Rain"}
    respond(tiny, stream, input=[*QUESTION, call.model_dump(), result], tools=[CUSTOM], max_output_tokens=1)


@pytest.mark.parametrize(
    ("syntax", "definition"),
    [("lark", 'start: LINE~2\nLINE: /["\\\\a]{3}/ "\\n"'), ("regex", r'^(["\\a]{3}\n){2}$')],
)
def test_a_custom_tools_grammar_holds_its_input(tiny, syntax, definition):
    tool = CUSTOM | {"format": GRAMMAR | {"syntax": syntax, "definition": definition}}
    for seed in range(3):
        response = respond(tiny, False, tools=[tool], tool_choice=CUSTOM, max_output_tokens=300, seed=seed)
        assert re.fullmatch(r'(["\\a]{3}\n){2}', response.output[0].input)
    assert response.tools[0].format.definition == definition


@pytest.mark.parametrize("stream", [False, True])
def test_a_call_that_is_cut_off_is_incomplete_and_can_be_sent_back(tiny, stream):
    response = respond(tiny, stream, tools=[FUNCTION], tool_choice="required", max_output_tokens=40, temperature=0)
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [item.status for item in response.output] == ["incomplete"]
    history = [*QUESTION, *(item.model_dump() for item in response.output), *QUESTION]
    respond(tiny, stream, input=history, tools=[FUNCTION], max_output_tokens=1)


def test_late_instructions_are_the_users_where_the_template_takes_them_only_first(tiny):
    def prompt_tokens(role):
        items = [*QUESTION, {"role": role, "content": "Be brief."}]
        return respond(tiny, False, input=items, max_output_tokens=1).usage.input_tokens

    assert prompt_tokens("developer") == prompt_tokens("user")


def test_parse_gives_a_typed_result(tiny):
    response = tiny.client.responses.parse(model=NAME, input="Where?", text_format=Place, max_output_tokens=99)
    assert isinstance(response.output_parsed, Place)


@pytest.mark.parametrize(
    ("fields", "parameter", "words"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id", "whole conversation"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input[0].id", "whole conversation"),
        ({"input": [{"role": "user", "content": [{"type": "input_image"}]}]}, "input[0].content[0].type", "image"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0].call_id", "required"),
        ({"input": "a" * 9000}, "input", "8192"),
        ({"max_output_tokens": 9000}, "max_output_tokens", "context length"),
        ({"max_tokens": 5}, "max_tokens", "not supported"),
        ({"tools": [HOSTED], "tool_choice": {"type": "web_search"}}, "tool_choice", "hosted"),
        ({"tools": [HOSTED], "tool_choice": "required"}, "tool_choice", "hosted"),
        ({"tools": [FUNCTION | {"type": "fuction"}]}, "tools[0].type", "Did you mean function"),
        ({"text": {"format": {"type": "json_schema", "schema": {"type": "x"}}}}, "text.format", "schema"),
        ({"tools": [CUSTOM | {"format": GRAMMAR}]}, "tools[0].format.definition", "required"),
        ({"tools": [CUSTOM | {"format": GRAMMAR | {"definition": 'start: "a" start?'}}]}, "tools", "recursive"),
        ({"tools": [CUSTOM | {"format": GRAMMAR | {"definition": "start: /(?=a)/"}}]}, "tools", "look-around"),
        ({"reasoning": {"effort": "high"}}, "reasoning.effort", "cannot apply"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_request_is_a_400_that_names_the_parameter(agent, fields, parameter, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        agent.client.responses.create(model=NAME, input="Hi", extra_body=fields)
    assert caught.value.param == parameter


@pytest.mark.parametrize("stream", ["false", "true"])
@pytest.mark.parametrize(
    ("parameter", "value"),
    [("metadata", '{"a": 1e999}'), ("tools", '[{"type": "function", "name": "f", "parameters": {"default": -1e999}}]')],
)
def test_a_number_that_cannot_be_sent_back_is_refused(agent, parameter, value, stream):
    body = f'{{"model": "{NAME}", "input": "Hi", "stream": {stream}, "{parameter}": {value}}}'
    response = agent.post("/v1/responses", data=body)
    assert (response.status_code, response.json()["error"]["param"]) == (400, parameter)


def test_a_failure_in_mid_stream_is_raised(cramped):
    with pytest.raises(openai.APIError, match="NaN"):
        list(cramped.client.responses.create(model=NAME, input="!", stream=True))
