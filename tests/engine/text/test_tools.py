import json
import shutil

import pytest
from scripted_model import TEMPLATE, WEATHER, save_scripted

from engine import RequestError, SamplingParams, StructuredOutputsParams
from engine.text.chat import Chat, Conversation

QUESTION = [{"role": "user", "content": "Weather?"}]
PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
GREEDY = SamplingParams(temperature=0, max_tokens=200)
CALL = {"id": "1", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Paris"}'}}
HISTORY = [
    *QUESTION,
    {"role": "assistant", "content": None, "reasoning": "Hm", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "1", "content": "Rain"},
]


@pytest.fixture
def start(load):
    return lambda folder: load(folder, skip_tokenizer_init=False)


def calls_of(output):
    return [(call.name, json.loads(call.arguments)) for call in output.tool_calls]


def test_auto_finds_reasoning_text_and_calls(start, caller_model):
    llm = start(caller_model)
    (result,) = llm.chat(HISTORY, GREEDY, tools=[WEATHER])
    (output,) = result.outputs
    assert (output.reasoning, output.content, output.finish_reason) == ("Two cities.", "Looking.", "tool_calls")
    assert calls_of(output) == [("weather", {"city": "Paris"}), ("weather", {"city": "Köln"})]
    assert '<think>Hm</think><tool_call>{"name": "weather", "arguments": {"city": "Paris"}}' in result.prompt
    (output,) = llm.chat(QUESTION, GREEDY, tools=[WEATHER], tool_choice="none")[0].outputs
    assert (output.tool_calls, output.finish_reason, "Paris" in output.content) == ([], "stop", True)


def test_a_tokenizers_own_response_template_comes_first(start, tmp_path):
    folder = save_scripted(tmp_path, ["<c>", '{"name": "weather", "arguments": {}}', "</c>"], TEMPLATE)
    field = {"open": "<c>", "close": "</c>", "content": "json", "repeats": True}
    template = {"start_anchor": "<go>", "fields": {"content": {}, "tool_calls": field}}
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"response_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert calls_of(start(folder).chat(QUESTION, GREEDY, tools=[WEATHER])[0].outputs[0]) == [("weather", {})]


def test_a_template_that_knows_no_tools_is_told_of_them_in_text(start, caller_model):
    (result,) = start(caller_model).chat(HISTORY, GREEDY, tools=[WEATHER], chat_template=PLAIN + "<go>")
    assert len(result.outputs[0].tool_calls) == 2
    for part in ('"enum": ["Paris", "Köln"]', '{"city": "Paris"}', "[user]<tool_response>\nRain"):
        assert part in result.prompt


ONE_CALL = (
    "{{ tools[0].function.description + '' }}{% for m in messages %}{% if m.tool_calls %}"
    "{{ raise_exception('id') if m.tool_calls[0].id | length != 9 }}<tool_call>{{ m.tool_calls[0].function.arguments }}"
    "{% else %}{{ m.content or raise_exception('empty') }}{% endif %};{% endfor %}<go>"
)


def test_a_history_takes_back_whatever_a_reply_may_hold(start, caller_model):
    cut = CALL | {"id": "2", "function": {"name": "weather", "arguments": '{"city": "Pa'}}
    results = [{"role": "tool", "tool_call_id": id, "content": f"Result {id}"} for id in "21"]
    history = [
        *QUESTION,
        {"role": "assistant", "content": ""},
        *QUESTION,
        {"role": "assistant", "tool_calls": [CALL, cut]},
    ]
    (result,) = start(caller_model).chat([*history, *results], GREEDY, tools=[WEATHER], chat_template=ONE_CALL)
    assert """{'invalid_json': '{"city": "Pa'};Result 2;<tool_call>{'city': 'Paris'};Result 1;""" in result.prompt


def test_a_stop_string_in_the_reasoning_does_not_count(start, caller_model):
    (output,) = start(caller_model).chat(QUESTION, SamplingParams(temperature=0, stop=["i", "\n"]))[0].outputs
    assert (output.reasoning, output.content, output.stop_reason) == ("Two cities.", "Look", "i")


@pytest.mark.parametrize("form", [None, StructuredOutputsParams(choice=["yes"])])
@pytest.mark.parametrize(
    ("parser", "start_of_reply", "closing"),
    [("qwen3", "<think>", "</think>"), ("mistral", "[THINK]", "[/THINK]")],
)
def test_a_closing_tag_of_many_tokens_is_forced_at_the_budget(start, tiny_model, form, parser, start_of_reply, closing):
    llm = start(tiny_model)
    chat = Chat(llm._model.tokenizer, PLAIN + start_of_reply, None, parser)
    params = SamplingParams(
        n=2, max_tokens=20, logit_bias={llm.get_tokenizer().vocab["a"]: 100}, structured_outputs=form
    )
    requests = llm._prepare([Conversation(QUESTION, reasoning_budget=5)], params, None, chat=chat)
    for output in llm._run(requests, use_tqdm=False)[0].outputs:
        assert (output.reasoning, output.content.strip()[:3]) == ("aaaaa", "yes" if form else "aaa")
        assert closing in output.text


def test_required_and_named_calls_fit_their_schemas_on_a_random_model(start, tiny_model):
    llm, tools = start(tiny_model), [WEATHER, {"type": "function", "function": {"name": "now"}}]
    possible = [("now", {}), ("weather", {"city": "Paris"}), ("weather", {"city": "Köln"})]

    def answers(**options):
        params = SamplingParams(n=8, seed=0, temperature=100, max_tokens=400)
        outputs = llm.chat(QUESTION, params, tools=tools, chat_template=PLAIN, **options)[0].outputs
        assert {(output.finish_reason, output.content) for output in outputs} == {("tool_calls", "")}
        assert all(call in possible for output in outputs for call in calls_of(output))
        return [[call.name for call in output.tool_calls] for output in outputs]

    assert max(map(len, answers(tool_choice="required"))) > 1
    assert set(map(tuple, answers(tool_choice="required", parallel_tool_calls=False))) == {("now",), ("weather",)}
    assert answers(tool_choice={"type": "function", "function": {"name": "now"}}) == [["now"]] * 8


def test_with_a_schema_and_tools_a_reply_is_one_or_the_other(start, tiny_model):
    structure = StructuredOutputsParams(json={"const": {"a": 1}})
    params = SamplingParams(n=8, seed=0, temperature=100, max_tokens=99, structured_outputs=structure)
    options = {"tools": [WEATHER], "chat_template": PLAIN, "parallel_tool_calls": False}
    outputs = start(tiny_model).chat(QUESTION, params, **options)[0].outputs
    assert {(each.content.replace(" ", ""), len(each.tool_calls)) for each in outputs} == {('{"a":1}', 0), ("", 1)}


def test_auto_is_refused_where_the_form_of_calls_is_unknown(start, caller_model):
    with pytest.raises(RequestError, match="not known"):
        start(caller_model).chat(QUESTION, tools=[WEATHER], chat_template="{{ tools }}")


def test_a_tool_whose_arguments_are_no_object_is_refused(start, caller_model):
    tool = {"type": "function", "function": {"name": "now", "parameters": {"type": "string"}}}
    with pytest.raises(RequestError, match="tool now have the type 'string'"):
        start(caller_model).chat(QUESTION, tools=[tool], tool_choice="required")


def test_ids_of_calls_are_all_different_and_the_same_in_every_process(start, caller_model):
    def ids(llm):
        results = llm.chat([QUESTION, QUESTION], GREEDY, tools=[WEATHER])
        return [call.id for result in results for call in result.outputs[0].tool_calls]

    first = ids(start(caller_model))
    assert (len(set(first)), first) == (4, ids(start(caller_model)))


def test_a_tokenizers_faulty_form_of_calls_gives_way_to_the_templates(start, caller_model, tmp_path):
    folder = shutil.copytree(caller_model, tmp_path / "model")
    template = {"start_anchor": "<go>", "fields": {"content": {}, "tool_calls": {"open_pattern": "("}}}
    settings = json.loads((folder / "tokenizer_config.json").read_text()) | {"response_template": template}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    assert len(start(folder).chat(QUESTION, GREEDY, tools=[WEATHER])[0].outputs[0].tool_calls) == 2
