"""The Messages API on the wire. test_harnesses.py drives it with the anthropic client."""

import json

import pytest
from scripted_model import CITY
from server_process import NAME

TOOL = {"name": "weather", "input_schema": CITY | {"additionalProperties": False}, "cache_control": {"type": "x"}}
QUESTION = [{"role": "user", "content": "Weather?"}]
ASK = {"model": NAME, "messages": QUESTION, "max_tokens": 200}


def events_of(answer):
    names, payloads = answer.content.splitlines()[::3], answer.content.splitlines()[1::3]
    events = [json.loads(payload.removeprefix(b"data: ")) for payload in payloads]
    assert [name.decode() for name in names] == [f"event: {event['type']}" for event in events]
    return events


def message_of(server, stream, **fields):
    headers = {"Authorization": None, "x-api-key": server.key}
    answer = server.post("/v1/messages", json=ASK | fields | {"stream": stream}, headers=headers)
    assert answer.status_code == 200, answer.text
    if not stream:
        return answer.json()
    first, *events, last, stop = events_of(answer)
    assert (first["type"], last["type"], stop["type"]) == ("message_start", "message_delta", "message_stop")
    blocks = [event["content_block"] for event in events if event["type"] == "content_block_start"]
    for event in events:
        for name in event.get("delta", {}).keys() - {"type"}:
            blocks[event["index"]][name] = blocks[event["index"]].get(name, "") + event["delta"][name]
    for block in blocks:
        if "partial_json" in block:
            block["input"] = json.loads(block.pop("partial_json"))
    return first["message"] | last["delta"] | {"content": blocks, "usage": last["usage"]}


@pytest.mark.parametrize(("stream", "display"), [(False, "omitted"), (True, "summarized")])
def test_a_loop_of_calls_takes_its_own_output_back(agent, stream, display):
    history, replies = list(QUESTION), []
    fields = {"tools": [TOOL], "system": [{"type": "text", "text": "Be brief."}]}
    fields["thinking"] = {"type": "adaptive", "display": display}
    for _ in range(3):
        replies.append(reply := message_of(agent, stream, messages=history, **fields))
        count = agent.post("/v1/messages/count_tokens", json={"model": NAME, "messages": history, **fields}).json()
        assert count["input_tokens"] == reply["usage"]["input_tokens"] + reply["usage"]["cache_read_input_tokens"]
        result = {"type": "tool_result", "tool_use_id": reply["content"][-1].get("id"), "content": "Rain"}
        history += [{"role": "assistant", "content": reply["content"]}, {"role": "user", "content": [result]}]
    thinking, text, call = replies[0]["content"]
    assert thinking["thinking"] == ("" if display == "omitted" else "Two cities.")
    assert (text["text"], call["name"], call["input"]) == ("Looking.", "weather", {"city": "Paris"})
    assert [each["stop_reason"] for each in replies] == ["tool_use", "tool_use", "end_turn"]
    assert (reply["content"][0]["text"], reply["usage"]["cache_read_input_tokens"] > 0) == ("Rain in both.", True)
    prompt = [line for line in agent.log.splitlines() if " prompt: " in line][-1]
    assert "[system]Be brief.[user]Weather?[assistant]<think>Two cities.</think>Looking.<tool_call>" in prompt


@pytest.mark.parametrize("stream", [False, True])
def test_each_way_to_end_has_its_reason(agent, cramped, stream):
    stopped = message_of(agent, stream, stop_sequences=["ing."])
    assert (stopped["stop_reason"], stopped["stop_sequence"]) == ("stop_sequence", "ing.")
    assert message_of(agent, stream, max_tokens=2)["stop_reason"] == "max_tokens"
    full = message_of(cramped, stream, max_tokens=64_000, ignore_eos=True, allowed_token_ids=[9])
    assert full["stop_reason"] == "model_context_window_exceeded"


def test_thinking_ends_at_its_budget_and_the_reply_goes_on(agent):
    cut, whole = (message_of(agent, False, thinking={"type": "enabled", "budget_tokens": n}) for n in (1, 2))
    assert [block["type"] for block in cut["content"]] == ["text"]
    assert (whole["content"][0]["thinking"], whole["content"][1:]) == ("Two cities.", cut["content"])


def test_a_last_message_of_the_assistants_is_continued(agent):
    message_of(agent, False, messages=[*QUESTION, {"role": "assistant", "content": "It is"}])
    assert "[assistant]It is'\n" in agent.log


def test_a_schema_and_a_named_tool_hold(tiny):
    form = {"format": {"type": "json_schema", "schema": TOOL["input_schema"]}}
    (text,) = message_of(tiny, False, output_config=form)["content"]
    (call,) = message_of(tiny, False, tools=[TOOL], tool_choice={"type": "tool", "name": "weather"})["content"]
    assert {json.loads(text["text"])["city"], call["input"]["city"]} <= {"Paris", "Köln"}


@pytest.mark.parametrize(
    ("fields", "status", "kind", "words"),
    [
        ({"max_tokens": None}, 400, "invalid_request_error", "max_tokens"),
        ({"system": "a" * 9000}, 400, "invalid_request_error", "8192"),
        ({"stop_sequence": ["a"]}, 400, "invalid_request_error", "Did you mean stop_sequences"),
        ({"messages": [{"role": "user", "content": [{"type": "image"}]}]}, 400, "invalid_request_error", "'image'"),
        ({"tools": [{"type": "bash_20250124", "name": "bash"}]}, 400, "invalid_request_error", "tools[0].type"),
        ({"thinking": {"type": "enabled", "budget_tokens": 0}}, 400, "invalid_request_error", "thinking.budget_tokens"),
        ({"truncate_prompt_tokens": -1}, 400, "invalid_request_error", "shorten the messages"),
        ({"model": "other"}, 404, "not_found_error", "does not exist"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_error_has_anthropics_shape(agent, fields, status, kind, words):
    answer = agent.post("/v1/messages", json=ASK | fields)
    assert (answer.status_code, answer.json()["type"], answer.json()["error"]["type"]) == (status, "error", kind)
    assert words in answer.json()["error"]["message"]


def test_a_failure_in_mid_stream_is_an_error_event(cramped):
    fields = {"messages": [{"role": "user", "content": "!"}], "stream": True}
    assert events_of(cramped.post("/v1/messages", json=ASK | fields))[-1]["error"]["type"] == "api_error"
