"""Schemas and tools through the openai client and its helpers."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
from scripted_model import WEATHER
from server_process import NAME, Server, wait_until

QUESTION = [{"role": "user", "content": "Weather?"}]
ASK = {"model": NAME, "messages": QUESTION, "max_tokens": 300, "seed": 0}
# A grammar "slow..." takes for as long as it has a file in the folder.
SLOW_COMPILER = """
import os, sys, tempfile, time
from engine.text import grammars
def has_news(self, seconds, real=grammars.Worker.has_news):
    if self.source[1].startswith("slow") and not self.first_mask:
        path = tempfile.mkstemp(dir=os.environ["GATE"])[1]
        while os.path.exists(path):
            time.sleep(0.01)
        seconds = 60
    return real(self, seconds)
grammars.Worker.has_news = has_news
del sys.argv[:2]
import engine.__main__
"""


class Forecast(pydantic.BaseModel):
    city: Literal["Paris", "Köln"]
    rain: bool


def test_parse_gives_typed_choices_streamed_or_not(tiny):
    whole = tiny.client.chat.completions.parse(**ASK, response_format=Forecast, n=3)
    with tiny.client.chat.completions.stream(**ASK, response_format=Forecast, n=3) as stream:
        streamed = stream.get_final_completion()
    parsed = [choice.message.parsed for choice in whole.choices]
    assert [type(each) for each in parsed] == [Forecast] * 3
    assert [choice.message.parsed for choice in streamed.choices] == parsed


def test_a_completion_takes_structured_outputs_and_json_mode(tiny):
    assert tiny.complete(extra_body={"structured_outputs": {"choice": ["on", "off"]}}).choices[0].text in ("on", "off")
    assert tiny.chat(response_format={"type": "json_object"}, max_tokens=2).choices[0].message.content[0] == "{"


@pytest.mark.parametrize("name", ["regexp", "cls"])
def test_an_unknown_kind_of_structured_output_is_refused_by_name(tiny, name):
    with pytest.raises(openai.BadRequestError, match=f"has no option {name}"):
        tiny.complete(extra_body={"structured_outputs": {name: "a"}})


def test_a_named_call_is_typed_and_can_be_sent_back(tiny):
    choice = {"type": "function", "function": {"name": "Forecast"}}
    ask = ASK | {"tools": [strict(WEATHER), openai.pydantic_function_tool(Forecast)], "tool_choice": choice}
    (whole,) = tiny.client.chat.completions.parse(**ask).choices
    with tiny.client.chat.completions.stream(**ask) as stream:
        (streamed,) = stream.get_final_completion().choices
    for reply in (whole, streamed):
        (call,) = reply.message.tool_calls
        assert (reply.finish_reason, type(call.function.parsed_arguments)) == ("tool_calls", Forecast)
        result = {"role": "tool", "tool_call_id": call.id, "content": "Sun"}
        for message in (reply.message, reply.message.model_dump()):
            assert tiny.chat(messages=[*QUESTION, message, result], max_tokens=1).usage.completion_tokens == 1
    assert whole.message.tool_calls[0].function.arguments == streamed.message.tool_calls[0].function.arguments


def test_a_required_call_that_is_cut_off_is_text(tiny):
    (choice,) = tiny.chat(tools=[WEATHER], tool_choice="required", max_tokens=40).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("length", None)
    assert choice.message.content.startswith('[{"name": "weather", "arguments": {"')


@pytest.mark.slow
def test_slow_grammars_hold_up_no_other_request(tiny_model, tmp_path):
    options = {"launcher": ("-c", SLOW_COMPILER), "variables": {"GATE": str(tmp_path)}}
    with ThreadPoolExecutor(8) as pool, Server(tiny_model, "--num-kv-blocks", 64, **options) as server:

        def text(regex):
            return server.complete(extra_body={"structured_outputs": {"regex": regex}}).choices[0].text

        waiting = [pool.submit(text, f"slow{number}") for number in range(8)]
        wait_until(lambda: len(list(tmp_path.iterdir())) == 8)
        assert (text("new"), server.complete(max_tokens=1).usage.completion_tokens) == ("new", 1)
        for gate in tmp_path.iterdir():
            gate.unlink()
        assert [each.result() for each in waiting] == [f"slow{number}" for number in range(8)]


@pytest.mark.slow
def test_auto_gives_reasoning_text_and_parallel_calls(caller_model):
    ask = ASK | {"tools": [WEATHER], "temperature": 0}
    # A grammar that forced the rest of a listed city's name would take the model off its script.
    parameters = WEATHER["function"]["parameters"] | {"properties": {"city": {"type": "string"}}}
    any_city = WEATHER | {"function": WEATHER["function"] | {"parameters": parameters}}
    with Server(caller_model, "--num-kv-blocks", 64) as server:
        (whole,) = server.client.chat.completions.create(**ask).choices
        with server.client.chat.completions.stream(**ask | {"tools": [strict(any_city)]}) as stream:
            (streamed,) = stream.get_final_completion().choices
        (cut,) = server.client.chat.completions.create(**ask | {"max_tokens": 6}).choices
        prompt = server.post("/tokenize", json={"messages": [*QUESTION, whole.message.model_dump()]}).json()["tokens"]
        assert "<think>Two cities.</think>" in server.post("/detokenize", json={"tokens": prompt}).json()["prompt"]
    for choice in (whole, streamed):
        message = choice.message
        assert (message.reasoning, message.content, choice.finish_reason) == ("Two cities.", "Looking.", "tool_calls")
        assert [json.loads(call.function.arguments)["city"] for call in message.tool_calls] == ["Paris", "Köln"]
        assert len({call.id for call in message.tool_calls}) == 2
    assert (cut.finish_reason, cut.message.tool_calls, cut.message.content[-3:]) == ("length", None, '"Pa')


def strict(tool):
    return tool | {"function": tool["function"] | {"strict": True}}


@pytest.mark.parametrize("stream", [False, True])
def test_a_grammar_that_fails_in_mid_output_is_the_requests_own_fault(tiny, stream):
    dead_end = {"structured_outputs": {"grammar": 'start: "a" /[bc]/ never\nnever: never "d"'}}
    with pytest.raises(openai.APIError, match="could not be followed") as caught:
        list(tiny.chat(extra_body=dead_end, stream=stream, max_tokens=9))
    error = caught.value
    assert (error.type, error.code, error.param) == ("invalid_request_error", "generation_failed", "structured_outputs")
    assert stream or error.status_code == 400
