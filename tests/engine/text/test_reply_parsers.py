"""Each family's way of writing calls and reasoning, read at once and a character at a time."""

import json
import re

import pytest

from engine.text.reply_parsers import CallListParser, TemplateParser
from engine.text.response_forms import call_form, reasoning_form, response_template

PARAMETERS = {"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("f", "g")]
BOTH = [("f", {"s": "a}; é", "n": 1}), ("g", {})]
ARGUMENTS = '{"s": "a}; é", "n": 1}'
F, G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name": "g", "arguments": {}}'
REPLIES = {
    "hermes": f"<tool_call>\n{F}\n</tool_call>\n<tool_call>\n{G}\n</tool_call>\n",
    "qwen3_xml": "<tool_call>\n<function=f>\n<parameter=s>\na}; é\n</parameter>\n<parameter=n>\n1\n</parameter>\n"
    "</function>\n</tool_call>\n<tool_call>\n<function=g>\n</function>\n</tool_call>",
    "llama3_json": f"{F}; {G}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS] [{F}, {G}]",
    "mistral_args": f"[TOOL_CALLS]f[ARGS]{ARGUMENTS}[TOOL_CALLS]g[CALL_ID]abc123def[ARGS]{{}}",
    "gemma4": '<|tool_call>call:f{s:<|"|>a}; é<|"|>,n:1}<tool_call|><|tool_call>call:g{}<tool_call|>',
}


def gather(parser, pieces):
    deltas = [parser.read(piece, last=index == len(pieces) - 1) for index, piece in enumerate(pieces)]
    calls = {}
    for piece in (piece for delta in deltas for piece in delta.calls):
        calls.setdefault(piece.index, [piece.name, ""])[1] += piece.arguments
    texts = "".join(delta.content for delta in deltas), "".join(delta.reasoning for delta in deltas)
    return *texts, [(name, json.loads(arguments)) for name, arguments in calls.values()]


def read(text, calls="hermes", reasoning=None, prompt="Use <think> and <tool_call>.", **options):
    template, hidden = response_template(calls, reasoning), re.compile(re.escape("<|python_tag|>"))
    whole, streamed = (gather(TemplateParser(template, prompt, TOOLS, hidden, **options), p) for p in ([text], text))
    assert whole == streamed
    return whole


@pytest.mark.parametrize("form", REPLIES)
def test_parallel_calls_are_found(form):
    assert read(REPLIES[form], form) == ("", "", BOTH)
    assert read(" Just {text}; <b> [1]\n", form) == (" Just {text}; <b> [1]\n", "", [])


@pytest.mark.parametrize("form", ["hermes", "llama3_json", "mistral", "mistral_args", "gemma4"])
def test_a_call_that_is_cut_off_anywhere_comes_back_as_text(form):
    for end in range(1, REPLIES[form].index("1}") + 1, 3):
        text = REPLIES[form][:end]
        assert read(text, form) == (text, "", [])


def test_an_xml_call_that_is_cut_off_comes_back_as_text():
    text = REPLIES["qwen3_xml"].partition("é")[0]
    assert read(text, "qwen3_xml") == (text, "", [])


@pytest.mark.parametrize(
    "call", ["{oops}", "[]", "3", '{"name": "other"}', '{"name": "f", "arguments": [1]}', F.replace("1}", "NaN}")]
)
def test_a_malformed_call_comes_back_as_text_beside_a_good_one(call):
    bad = f"So <tool_call>{call}</tool_call>"
    assert read(f"{bad}<tool_call>{G}</tool_call>") == (bad, "", BOTH[1:])


def test_a_second_call_is_text_where_only_one_is_allowed():
    second = f"<tool_call>{G}</tool_call>"
    assert read(f"<tool_call>{F}</tool_call>{second}", parallel=False) == (second, "", BOTH[:1])


def test_llamas_tag_may_follow_text():
    assert read(f"Well.<|python_tag|>{G}", "llama3_json") == ("Well.", "", BOTH[1:])


def test_reasoning_has_a_field_of_its_own():
    assert read("<think>\nHm, so.\n</think>\n\nYes. ", reasoning="qwen3") == ("Yes. ", "Hm, so.", [])
    assert read("Hm</think>Yes", reasoning="qwen3", prompt="Q<think>\n") == ("Yes", "Hm", [])
    assert read("Yes", reasoning="qwen3", prompt="Q<think>\n\n</think>\n\n") == ("Yes", "", [])
    assert read("<think>Cut \n", reasoning="qwen3") == ("", "Cut", [])
    assert read("[THINK]Hm[/THINK]Yes", "mistral", "mistral") == ("Yes", "Hm", [])
    assert read(f"<|channel>thought\nHm<channel|>{REPLIES['gemma4']}", "gemma4", "gemma4") == ("", "Hm", BOTH)


def test_a_template_shows_its_forms():
    assert [call_form(reply) for form, reply in REPLIES.items() if form != "llama3_json"] == [
        form for form in REPLIES if form != "llama3_json"
    ]
    assert (call_form("<|start_header_id|>ipython"), call_form("{{ tools }}")) == ("llama3_json", None)
    assert (reasoning_form("content.split('</think>')"), reasoning_form("think")) == ("qwen3", None)


def test_a_list_of_held_calls_is_read_in_any_pieces():
    text = f"[{F}, {G}]"
    assert gather(CallListParser(), [text]) == gather(CallListParser(), text) == ("", "", BOTH)
    assert gather(CallListParser(), [text, "</s>"]) == ("", "", BOTH)
    assert gather(CallListParser(), [text[:40]]) == (text[:40], "", [])
    assert gather(CallListParser(), '{"answer": 1}') == ('{"answer": 1}', "", [])


@pytest.mark.parametrize(("end", "reason"), [(40, "stop"), (None, "tool_calls")])
def test_a_streamed_call_that_a_stop_string_cut_off_is_not_offered_to_be_run(end, reason):
    parser = CallListParser()
    assert [call.name for call in parser.read(f"[{F}]"[:end], last=False).calls] == ["f"]
    parser.read("", last=True)
    assert parser.finish_reason("stop") == reason
