"""A model that writes in gpt-oss's channels, through a call and its result on each of the three APIs."""

import json

import pytest
from agent_model import save_agent
from scripted_model import CITY, WEATHER
from server_process import NAME, Server

pytestmark = pytest.mark.slow

# A script's tokens must differ, so a tag that comes again is spelled out.
TURNS = [
    [
        *("<|channel|>", "analysis", "<|message|>", "One city.", "<|end|>", "<|start|>"),
        *("assistant to=functions.weather<|channel|>commentary ", "<|constrain|>", 'json<|message|>{"city": "Paris"}'),
    ],
    ["<|chan", "nel|>final<|message|>", "Rain."],
]
TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}<|start|>{{ m.role }}{% for c in m.tool_calls %}"
    "<|channel|>analysis<|message|>{{ m.thinking }}<|end|> to=functions.{{ c.function.name }}"
    "{% else %}<|message|>{{ m.content }}<|end|>{% endfor %}{% endfor %}<go>"
)
QUESTION = {"role": "user", "content": "Weather?"}
CALLING = ("One city.", "weather", {"city": "Paris"})


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = save_agent(tmp_path_factory.mktemp("channels"), TURNS, template=TEMPLATE)
    with Server(folder, "--num-kv-blocks", 256, "--enable-log-requests") as server:
        yield server


def assert_the_call_was_shown(server):
    prompt = [line for line in server.log.splitlines() if " prompt: " in line][-1]
    assert "analysis<|message|>One city.<|end|> to=functions.weather<|start|>tool<|message|>Wet" in prompt


def test_chat(server):
    def ask(*history):
        return server.chat(messages=[QUESTION, *history], tools=[WEATHER]).choices[0].message

    reply = ask()
    (call,) = reply.tool_calls
    assert (reply.reasoning, call.function.name, json.loads(call.function.arguments)) == CALLING
    assert ask(reply, {"role": "tool", "tool_call_id": call.id, "content": "Wet"}).content == "Rain."
    assert_the_call_was_shown(server)


def test_responses(server):
    def ask(*history):
        tools = [{"type": "function", **WEATHER["function"]}]
        with server.client.responses.stream(model=NAME, input=[QUESTION, *history], tools=tools) as stream:
            return stream.get_final_response()

    reply = ask()
    reasoning, call = reply.output
    assert (reasoning.content[0].text, call.name, json.loads(call.arguments)) == CALLING
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Wet"}
    assert ask(*reply.output, result).output_text == "Rain."
    assert_the_call_was_shown(server)


def test_messages(server):
    def ask(*history):
        fields = {"tools": [{"name": "weather", "input_schema": CITY}], "thinking": {"type": "adaptive"}}
        body = {"model": NAME, "max_tokens": 99, "messages": [QUESTION, *history], **fields}
        return server.post("/v1/messages", json=body).json()["content"]

    thinking, call = reply = ask()
    assert (thinking["thinking"], call["name"], call["input"]) == CALLING
    result = {"type": "tool_result", "tool_use_id": call["id"], "content": "Wet"}
    (answer,) = ask({"role": "assistant", "content": reply}, {"role": "user", "content": [result]})
    assert answer["text"] == "Rain."
    assert_the_call_was_shown(server)
