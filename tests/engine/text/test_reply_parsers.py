"""Each family's way of writing calls and reasoning, mistakes included, read at once and a character at a time."""

import itertools
import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from engine.text.events import Arguments, CallEnd, collect, merged
from engine.text.reply_parsers import LONG_CALL, ChatParser, Syntax
from engine.text.response_forms import CALL_FORMS, REASONING_FORMS, call_form, reasoning_form
from engine.text.tools import Offer
from engine.text.transcript import Transcript

SEAT = {"$ref": "#/$defs/Seat"}
PROPERTIES = {
    "s": {"type": "string"},
    "n": {"type": "integer"},
    "seat": {"anyOf": [SEAT, {"type": "null"}]},
    "seats": {"type": "array", "items": {"allOf": [SEAT]}},
    "note": {"type": ["string", "null"]},
    "mixed": {"enum": [1, "2"]},
    "loop": {"$ref": "#/properties/loop"},
}
PARAMETERS = {"properties": PROPERTIES, "$defs": {"Seat": {"properties": {"row": {"type": "integer"}}}}}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": PARAMETERS}} for name in ("f", "g")]
BOTH = [("f", {"s": "a}; é", "n": 1}), ("g", {})]
ARGUMENTS = '{"s": "a}; é", "n": 1}'
F, G = f'{{"name": "f", "arguments": {ARGUMENTS}}}', '{"name": "g", "arguments": {}}'
XML = "<tool_call>\n<function=f>\n{}</function>\n</tool_call>"
SHAPES = {
    "hermes": [
        '<tool_call>\n{"name": "f", "arguments": {"s": "@", "n": 1}}\n</tool_call>',
        f"<tool_call>{G}</tool_call>",
    ],
    "qwen3_xml": [
        XML.format("<parameter=s>\n@\n</parameter>\n<parameter=n>\n1\n</parameter>\n"),
        "<tool_call>\n<function=g>\n</function>\n</tool_call>",
    ],
    "llama3_json": ['{"name": "f", "parameters": {"s": "@", "n": 1}}', f"<|python_tag|>{G}"],
    "mistral": [
        '[TOOL_CALLS] [{"name": "f", "arguments": {"s": "@", "n": 1}, "id": "abc123def"}]',
        f"[TOOL_CALLS][{G}]",
    ],
    "mistral_args": ['[TOOL_CALLS]f[ARGS]{"s": "@", "n": 1}', "[TOOL_CALLS]g[CALL_ID]abc123def[ARGS]{}"],
    "gemma4": ['<|tool_call>call:f{s:<|"|>@<|"|>,n:1}<tool_call|>', "<|tool_call>call:g{}<tool_call|>"],
}
CALLS = {form: [first.replace("@", "a}; é"), second] for form, (first, second) in SHAPES.items()}


def parse(pieces, calls="hermes", reasoning=None, *, stop=(), parallel=True, ended=True, special=(), **syntax):
    offer = Offer.of(TOOLS, "auto", parallel=parallel)
    forms = CALL_FORMS[calls], REASONING_FORMS.get(reasoning)
    parser = ChatParser(source := Transcript(stop), Syntax(offer, *forms, tags=dict(enumerate(special)), **syntax))
    for piece in pieces:
        if not source.finished:
            source.append(piece, piece if piece in special else "")
            parser.read()
    source.finished = True
    parser.read(ended_itself=ended)
    return parser


def result(parser):
    content, reasoning, calls = collect(parser.events)
    return content, reasoning, [(call.name, json.loads(call.arguments)) for call in calls]


def read(text, *forms, **options):
    whole, streamed = (parse(pieces, *forms, **options) for pieces in ([text], text))
    assert merged(whole.events) == merged(streamed.events)
    return result(whole)


@pytest.mark.parametrize("form", CALLS)
def test_calls_are_found_alone_and_beside_prose(form):
    first, second = CALLS[form]
    assert read(first + second, form) == read(f"\n{first}\n{second}\n", form) == ("", "", BOTH)
    assert read(f"First.\n{first} Then. {second}\nDone.", form) == ("First.\nThen. Done.", "", BOTH)
    prose = ' Just {text}; <b> [1] call: me {"name": "Bob"} {"a": {"name": "f", "arguments": {}}}\n'
    assert read(prose, form) == (prose, "", [])


@pytest.mark.parametrize("form", CALLS)
def test_a_short_call_that_is_cut_off_anywhere_comes_back_as_text(form):
    call = CALLS[form][0]
    for end in range(1, re.search(r"1}|</function", call).end()):
        assert read(call[:end], form, ended=False) == (call[:end], "", [])


@pytest.mark.parametrize("form", CALLS)
def test_a_long_call_streams_and_is_never_valid_before_its_end(form):
    text = "word " * LONG_CALL
    call = SHAPES[form][0].replace("@", text)
    assert read(call, form) == ("", "", [("f", {"s": text, "n": 1})])
    assert sum(isinstance(event, Arguments) for event in parse(call, form).events) > LONG_CALL
    cut = call[: call.rindex("1") + 1]
    parser = parse(cut, form, ended=False)
    _, sent, end = merged(parser.events)
    assert (end, parser.finish_reason("stop"), result(parser)) == (CallEnd(0, cut), "stop", (cut, "", []))
    with pytest.raises(json.JSONDecodeError):
        json.loads(sent.text)


@pytest.mark.parametrize("form", CALLS)
def test_a_tag_inside_a_string_is_part_of_it(form):
    text = "<tool_call> </tool_call> <parameter=n> </parameter> and </function> <function=g> "
    text += "[TOOL_CALLS] <tool_call|> </think>."
    found = read("<think>Hm " + SHAPES[form][0].replace("@", text), form, "qwen3")
    assert found[2] == ([("f", {"s": text, "n": 1})] if form != "llama3_json" else [])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", f"<tool_call>{F}<tool_call>{G}"),
        ("hermes", f"{F}\n</tool_call>\n{G}</tool_call>"),
        ("hermes", f"<tool_call>{F}\n{G}</tool_call>"),
        ("hermes", f"<tool_call>[{F}, {G}]</tool_call>"),
        ("hermes", f"<tool_call>{F[:-1]}\n</tool_call><tool_call>{{{G}}}</tool_call>"),
        ("hermes", f'<tool_call>{{"arguments": {ARGUMENTS}, "name": "f"}}</tool_call><tool_call>{{"name": "g"}}'),
        ("hermes", "<tool_call>{'name': 'f', 'args': {'s': 'a}; \\xe9', 'n': '1',}}</tool_call>" + G),
        ("hermes", "<tool_call>" + json.dumps({"name": "f", "arguments": ARGUMENTS}) + f"</tool_call>{G}</tool_call>"),
        ("llama3_json", f'{{"type": "function", "function": {F}}}; <function=g>{{}}</function>'),
        ("mistral", f"[{F}, {G}]"),
        ("mistral", f"[TOOL_CALLS][{F}, {G}"),
        ("mistral_args", f"f[ARGS]{ARGUMENTS}[TOOL_CALLS]g{{}}"),
        ("qwen3_xml", "<function=f>\n<parameter=s>\na}; é\n<parameter=n>\n1\n</function>\n<function=g>\n</tool_call>"),
        (
            "qwen3_xml",
            f"<tool_call><function=f><parameter=s>a}}; é</parameter><parameter=n>1</parameter><tool_call>{G}",
        ),
        ("gemma4", 'call:f{s:<|"|>a}; é<|"|>, n: 1}<tool_call|><|tool_call>call:g{}'),
    ],
)
def test_what_models_get_wrong_is_still_read(form, text):
    assert read(text, form) == ("", "", BOTH)


def test_a_value_may_quote_a_whole_call():
    text = f"Write:\n{CALLS['qwen3_xml'][0]}\nand wait."
    assert read(SHAPES["qwen3_xml"][0].replace("@", text), "qwen3_xml") == ("", "", [("f", {"s": text, "n": 1})])


def test_keys_and_strings_may_hold_anything():
    expected = [("f", {"a-b c.é": 'x"\\d\n', "$top": [True, None]})]
    assert read('<|tool_call>call:f{a-b c.é:<|"|>x"\\d\n<|"|>,$top:[true,None]}', "gemma4")[2] == expected
    assert read('<tool_call>{"name": "f", "arguments": {"a-b c.é": "x\\"\\d\n", "$top": (True, null)}}')[2] == expected
    body = '<parameter=a-b c.é>\nx"\\d\n\n</parameter>\n<parameter=$top>\n[True, None]\n</parameter>\n'
    assert read(XML.format(body), "qwen3_xml")[2] == expected


@pytest.mark.parametrize(
    ("written", "text"),
    [
        (r"\ud83d\uDE42", "🙂"),
        (r"a\ud83d", "a\ufffd"),
        (r"\ude42\ud83d\ud83d\ude42", "\ufffd\ufffd🙂"),
        (r"\ud83d\u00e9\ud83d\ud", "\ufffdé\ufffd\\ud"),
    ],
)
def test_half_of_a_surrogate_pair_becomes_text_that_can_be_sent_back(written, text):
    call = f'<tool_call>{{"name": "f", "arguments": {{"s": "{written}", "{written}": 1}}}}</tool_call>'
    assert read(call)[2] == [("f", {"s": text, text: 1})]


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("s", "12", "12"),
        ("s", "null", "null"),
        ("s", '  "quoted"  ', '  "quoted"  '),
        ("n", "many", "many"),
        ("seat", "{'row': '7'}", {"row": 7}),
        ("seat", "None", None),
        ("seats", '[{"row": "7"}]', [{"row": 7}]),
        ("note", "null", None),
        ("note", "true", "true"),
        ("mixed", "1", 1),
        ("mixed", "2", "2"),
        ("loop", "3", 3),
    ],
)
def test_arguments_take_their_types_from_the_whole_schema(key, text, value):
    assert read(XML.format(f"<parameter={key}>\n{text}\n</parameter>\n"), "qwen3_xml")[2] == [("f", {key: value})]


@pytest.mark.parametrize(
    "call",
    ["{oops}", "[]", "3", '{"name": "other"}', '{"name": "f", "arguments": [1]}', F.replace("1}", "NaN}"), "[" * 999],
)
def test_a_malformed_call_comes_back_as_text_beside_a_good_one(call):
    bad = f"So <tool_call>{call}</tool_call>"
    assert read(f"{bad}<tool_call>{G}</tool_call>") == (bad, "", BOTH[1:])


def test_deep_nesting_is_no_call():
    text = '<tool_call>{"arguments": ' + "[" * 5000
    assert result(parse([text])) == (text, "", [])


def test_an_example_without_tags_is_no_call():
    text = f"You would write {G} for that."
    assert read(text) == (text, "", [])


def test_a_second_call_is_text_where_only_one_is_allowed():
    second = f"<tool_call>{G}</tool_call>"
    assert read(f"<tool_call>{F}</tool_call>{second}", parallel=False) == (second, "", BOTH[:1])


def test_reasoning_comes_first_or_not_at_all():
    assert read("<think>\nHm, so.\n</think>\n\nYes. ", reasoning="qwen3") == ("Yes. ", "Hm, so.", [])
    assert read("Hm</think>A </think><think>", reasoning="qwen3", reasoning_open=True) == (
        "A </think><think>",
        "Hm",
        [],
    )
    assert read(" A <think>b</think>", reasoning="qwen3") == (" A <think>b</think>", "", [])
    assert read("<think>Cut \n", reasoning="qwen3") == ("", "Cut", [])
    assert read("[THINK]Hm[/THINK]Yes", "mistral", "mistral") == ("Yes", "Hm", [])
    assert read(f"<|channel>thought\nHm<channel|>{CALLS['gemma4'][0]}", "gemma4", "gemma4") == ("", "Hm", BOTH[:1])


def test_a_call_may_come_before_the_reasoning_is_closed():
    start = "<think>Use <tool_call> tags.\n" + "\n".join(CALLS["hermes"])
    assert read(start, reasoning="qwen3") == ("", "Use <tool_call> tags.", BOTH)
    assert read(f"{start}\n</think>\n\nSo </think>", reasoning="qwen3") == (
        "So </think>",
        "Use <tool_call> tags.",
        BOTH,
    )


def test_a_stop_string_counts_only_in_the_answer():
    assert read("<think>a\nb</think>\n\nc\nd", reasoning="qwen3", stop=["\n", "<"]) == ("c", "a\nb", [])
    assert read("<b>", reasoning="qwen3", stop=["<"]) == ("", "", [])


def test_only_the_token_is_a_tag_where_it_is_special():
    special = ("[THINK]", "[/THINK]", "[TOOL_CALLS]", '<|"|>')
    pieces = ["[THINK]", "a [/THINK] b", "[/THINK]", "c [TOOL_CALLS] d", "[TOOL_CALLS]", " e ", "[THINK]"]
    parser = parse(pieces, "mistral", "mistral", special=special)
    assert result(parser) == ("c [TOOL_CALLS] d e [THINK]", "a [/THINK] b", [])
    assert parser.text == "a [/THINK] bc [TOOL_CALLS] d e "
    pieces = ["<|tool_call>call:f{s:", '<|"|>', 'a<|"|>b', '<|"|>', "}"]
    assert result(parse(pieces, "gemma4", special=special))[2] == [("f", {"s": 'a<|"|>b'})]


def test_channels_are_reasoning_text_and_calls():
    forms, then = ("openai", "openai_gptoss"), "<|end|><|start|>assistant"
    start = f"<|channel|>analysis<|message|>Hm.{then}"
    assert read(f"{start}<|channel|>final<|message|>Yes.", *forms, stop=["m"]) == ("Yes.", "Hm.", [])
    for header in (
        "<|channel|>commentary to=functions.f <|constrain|>json",
        " to=functions.f<|channel|>commentary json",
    ):
        text = f"{start}<|channel|>commentary<|message|>Looking.{then}{header}<|message|>{ARGUMENTS}"
        assert read(text, *forms) == ("Looking.", "Hm.", BOTH[:1])
    assert read("No header.", *forms) == ("No header.", "", [])


@pytest.mark.parametrize(
    ("forms", "text", "expected"),
    [
        (("hermes", "qwen3"), "<think>Hm</thi", True),
        (("hermes", "qwen3"), "<think>Hm</think>", False),
        (("hermes", "qwen3"), f"<think>Hm<tool_call>{F[:20]}", False),
        (("openai", "openai_gptoss"), "<|channel|>analysis<|message|>Hm", True),
        (("openai", "openai_gptoss"), "<|channel|>analysis<|message|>Hm<|end|>", False),
        (("openai", "openai_gptoss"), "<|channel|>final<|message|>Yes", False),
    ],
)
def test_a_budget_may_close_only_open_reasoning_and_never_a_call(forms, text, expected):
    syntax = Syntax(Offer.of(TOOLS, "auto", parallel=True), CALL_FORMS[forms[0]], REASONING_FORMS[forms[1]])
    parser = ChatParser(source := Transcript(), syntax)
    source.append(text)
    parser.read()
    assert parser.is_reasoning == expected


def test_a_template_shows_its_forms():
    for form in CALLS.keys() - {"llama3_json"}:
        assert call_form(CALLS[form][0]) == CALL_FORMS[form]
    assert (call_form("<|start_header_id|>ipython"), call_form("{{ tools }}")) == (CALL_FORMS["llama3_json"], None)
    assert (reasoning_form("content.split('</think>')"), reasoning_form("think")) == (REASONING_FORMS["qwen3"], None)


def test_a_held_reply_is_a_list_of_calls_or_an_answer():
    text = f"[{F}, {G}]"
    assert read(text, held=True) == ("", "", BOTH)
    assert read(f"<think><tool_call>{G}</think>\n\n{text}", reasoning="qwen3", held=True) == (
        "",
        f"<tool_call>{G}",
        BOTH,
    )
    assert read(text[:40], held=True, ended=False) == (text[:40], "", [])
    assert read(f" {G} ", held=True) == (f" {G} ", "", [])


@st.composite
def replies(draw):
    """Calls and parts of calls, among words that are numbered so that each can be looked for."""
    form = draw(st.sampled_from([*SHAPES, "openai"]))
    reasoning = "openai_gptoss" if form == "openai" else "qwen3"
    header = "<|channel|>commentary to=functions.f<|message|>"
    shapes = SHAPES.get(form, [header + '{"s": "@"}', "<|end|><|start|>assistant<|channel|>final<|message|>"])
    parts = []
    for number in range(draw(st.integers(1, 6))):
        word = f"w{number}w"
        call = draw(st.sampled_from(shapes)).replace("@", word + " x" * draw(st.sampled_from([0, LONG_CALL])))
        cuts = st.integers(0, len(call))
        odd = ["<think>", "</think>", "\n", " ", '"', "'", "\\", "{", "}", "[", ";", "STOP"]
        parts.append(draw(st.sampled_from([call, call, f" {word} ", call[: draw(cuts)], call[draw(cuts) :], *odd])))
    return form, reasoning, "".join(parts)


@settings(max_examples=300, derandomize=True, deadline=None)
@given(replies(), st.lists(st.integers(0, 400)), st.sampled_from([(), ("STOP", "w\n")]), st.booleans())
def test_any_way_of_cutting_a_reply_gives_the_same_result_and_loses_no_text(reply, cuts, stop, ended):
    *forms, text = reply
    cuts = sorted([0, *cuts, len(text)])
    pieces = [text[start:end] for start, end in itertools.pairwise(cuts)]
    first, *others = (parse(each, *forms, stop=stop, ended=ended) for each in ([text], text, pieces))
    assert all((merged(other.events), other.text) == (merged(first.events), first.text) for other in others)
    content, reasoning, calls = result(first)
    if forms[0] != "openai":  # Its headers are no text.
        assert all(word in f"{content} {reasoning} {calls}" for word in re.findall(r"w\dw", first.text))
    if not (calls or "<think>" in text or "<|channel|>" in text or "<|start|>" in text):
        assert content == first.text


def test_pythons_last_comma_and_bare_decimal_point_are_read():
    call = "<tool_call>{'name': 'f', 'arguments': {'x': [.5, -.5, 5.], 's': .5},\n}</tool_call>"
    assert read(call) == ("", "", [("f", {"x": [0.5, -0.5, 5.0], "s": ".5"})])
