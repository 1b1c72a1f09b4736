"""No damaged body of the Responses or the Messages API, and no wild reply, is a fault of the server."""

import json
from contextlib import closing

import pytest
from agent_model import save_agent
from mutations import mutated_settings, outcomes
from scripted_model import CITY

from engine import RequestError
from engine.config import EngineConfig
from engine.loop.core import Engine
from engine.loop.stream import End, Piece, Usage
from engine.server.api.errors import ApiError
from engine.server.api.fields import parse
from engine.server.api.messages import MessagesBody
from engine.server.api.models import Models
from engine.server.api.responses import ResponsesBody
from engine.server.config import ServerConfig
from engine.text.events import Arguments, Call, CallEnd

CUSTOM = {"type": "custom", "name": "c", "format": {"type": "grammar", "syntax": "regex", "definition": "a"}}
RESPONSES = {
    "input": [
        {"role": "developer", "content": [{"type": "input_text", "text": "a"}]},
        {"type": "reasoning", "summary": [{"type": "summary_text", "text": "b"}]},
        {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
        {"type": "function_call_output", "call_id": "1", "output": "c"},
    ],
    "tools": [
        {"type": "namespace", "name": "n", "tools": [{"type": "function", "name": "f", "parameters": CITY}]},
        CUSTOM,
    ],
    "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": [{"type": "custom", "name": "c"}]},
    "text": {"format": {"type": "json_schema", "name": "s", "schema": CITY}},
}
CALL = {"type": "tool_use", "id": "1", "name": "f", "input": {"a": 1}}
MESSAGES = {
    "max_tokens": 5,
    "messages": [
        {"role": "assistant", "content": [{"type": "thinking", "thinking": "", "signature": "pinion:YQ=="}, CALL]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "c"}]},
    ],
    "tools": [{"name": "f", "input_schema": CITY, "strict": True}],
    "tool_choice": {"type": "tool", "name": "f"},
    "context_management": {"edits": [{"keep": "all"}]},
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    config = EngineConfig(save_agent(tmp_path_factory.mktemp("agent")), device="cpu", num_kv_blocks=512)
    with closing(Engine.load(config)) as engine:
        yield Models(engine, ServerConfig(["m"]))


@pytest.mark.parametrize(("kind", "body"), [(ResponsesBody, RESPONSES), (MessagesBody, MESSAGES)])
def test_a_mutated_body_is_accepted_or_refused(models, kind, body):
    def attempt(chance):
        mutated = mutated_settings(json.loads(json.dumps(body | {"model": "m", "stream": True})), chance)
        parse(kind, json.dumps(mutated).encode()).answer(models).opening()

    assert outcomes(range(600), attempt, (RequestError, ApiError)) == {None, "refused"}


@pytest.mark.parametrize("number", ["1e999", "9" * 5000], ids=["float", "integer"])
def test_a_number_too_large_to_send_is_a_string_in_a_messages_call(models, number):
    reply, usage = parse(MessagesBody, json.dumps(MESSAGES | {"model": "m"})).answer(models), Usage(1, 0, 1, 0)
    events = [Call(0, "1", "f"), Arguments(0, f'{{"a": {number}, "b": 7}}'), CallEnd(0)]
    piece = Piece(0, reply.requests[0], True, events, [], [], usage, End("tool_calls", None))
    assert json.loads(reply.whole([piece], usage))["content"][0]["input"] == {"a": number, "b": 7}
