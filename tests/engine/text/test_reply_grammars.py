"""What the grammars let through, tried on the real workers with texts and with seeded random walks."""

import datetime
import decimal
import enum
import ipaddress
import json
import pathlib
import random
import re
from typing import Annotated, Literal

import jsonschema
import numpy as np
import pydantic
import pytest
import tokenizers
import transformers

from engine import RequestError, SamplingParams, StructuredOutputsParams
from engine.common.schemas import Shape
from engine.text.chat import Chat, Conversation
from engine.text.detokenizer import Detokenizer
from engine.text.events import collect
from engine.text.grammar_program import START
from engine.text.grammars import Grammars
from engine.text.reply_parsers import ChatParser
from engine.text.tokenizer import Tokenizer
from engine.text.tools import Offer

HARMONY = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|constrain|>"]
GEMMA = ["<|tool_call>", "<tool_call|>", '<|"|>', "<|channel>", "<channel|>"]
SPECIAL = ["</s>", "<|python_tag|>", "[TOOL_CALLS]", "[ARGS]", "[THINK]", "[/THINK]", *GEMMA, *HARMONY]
ADDED = ["<think>", "</think>", "<tool_call>", "</tool_call>"]
TEMPLATE = "{{ tools | tojson }}{{ messages[0].content }}"


class Colour(enum.Enum):
    RED = "red"
    BLUE = "blue"


class Cat(pydantic.BaseModel, extra="forbid"):
    kind: Literal["cat"] = "cat"


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"] = "dog"
    colour: Colour


class Order(pydantic.BaseModel, extra="forbid"):
    note: str | None = pydantic.Field(None, max_length=5)
    count: int = pydantic.Field(ge=0, le=9)
    colour: Colour
    dog: Dog | None = None
    code: str = pydantic.Field("a", pattern="^[a-c]{1,3}$")


def tool(name, parameters, **more):
    return {"type": "function", "function": {"name": name, "parameters": parameters, **more}}


TOOLS = [tool("order", Order.model_json_schema(), strict=True), tool("order_all", {}, strict=True), tool("free", {})]


class World:
    def __init__(self, folder):
        alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
        backend = tokenizers.Tokenizer(tokenizers.models.BPE({entry: id for id, entry in enumerate(alphabet)}, []))
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        backend.add_special_tokens(SPECIAL)
        backend.add_tokens(ADDED)
        transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="</s>").save_pretrained(folder)
        self.tokenizer, self.end = Tokenizer(folder), len(alphabet)
        self.grammars = Grammars(self.tokenizer, 0, frozenset([self.end]))
        self.closers = self.tokenizer.encode('"}]')

    def write(self, source, text="", seed=None):
        """The text's tokens if all are allowed, and then the end or, with a seed, a random way there."""
        self.grammars.check(source)
        worker, tokens, wanted = self.grammars.take(source), [], self.tokenizer.encode(text)
        mask, draw = worker.first_mask, random.Random(seed)
        try:
            while len(tokens) < 2000:
                while worker.owed and worker.has_news(60):
                    mask = dict(worker.answers()).get(0 if tokens else START, mask)
                allowed = np.flatnonzero(np.unpackbits(np.frombuffer(mask, np.uint8), bitorder="little")).tolist()
                if len(tokens) < len(wanted) or seed is None:
                    token = [*wanted, self.end][len(tokens)]
                elif self.end in allowed:
                    token = self.end
                else:
                    closing = [each for each in self.closers if each in allowed]
                    token = draw.choice(closing if closing and draw.random() < 0.3 else allowed)
                if token not in allowed or token == self.end:
                    return tokens if token in allowed else None
                tokens.append(token)
                worker.ask([0, token])
        finally:
            self.grammars.give_back(worker)
        raise AssertionError(self.tokenizer.decode(tokens))

    def reply(self, forms, text, seed=None, *, prompt="Hi", tools=None, tool_choice=None, **form):
        params = SamplingParams(structured_outputs=StructuredOutputsParams(**form) if form else None)
        offer, messages = Offer.of(tools, tool_choice, parallel=True), [{"role": "user", "content": prompt}]
        prompt, held, syntax = Chat(self.tokenizer, TEMPLATE, *forms).prompt(Conversation(messages, offer), params)
        assert "strict" not in prompt
        if (tokens := self.write(held.structured_outputs.source, text, seed)) is None:
            return None
        parser = ChatParser(source := Detokenizer(self.tokenizer, [], params, tags=syntax.tags), syntax)
        for token in tokens:
            source.add(token)
        source.finish()
        parser.read(ended_itself=True)
        content, reasoning, calls = collect(parser.events)
        return content, reasoning, [(call.name, json.loads(call.arguments)) for call in calls]

    def instances(self, schema, count=6):
        source = StructuredOutputsParams(json=schema).source
        return [self.tokenizer.decode(self.write(source, seed=seed)) for seed in range(count)]


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    yield (world := World(tmp_path_factory.mktemp("tokenizer")))
    world.grammars.close()


THOUGHTS = {
    "qwen3": ("<think>\n", "\n</think>\n\n"),
    "mistral": ("[THINK]", "[/THINK]"),
    "gemma4": ("<|channel>thought\n", "<channel|>"),
    "openai_gptoss": ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant<|channel|>final<|message|>"),
}


@pytest.mark.parametrize("name", THOUGHTS)
def test_a_model_reasons_before_a_held_answer_and_cannot_stop_there(world, name):
    forms, (start, end) = ("hermes", name), THOUGHTS[name]
    thought = f"{start}Use <tool_call> é{end}"
    for form, answer in [
        ({"json": {"const": [1]}}, "[1]"),
        ({"regex": " a+"}, " aa"),
        ({"grammar": 'root ::= "b"'}, "b"),
    ]:
        assert world.reply(forms, thought + answer, **form) == (answer, "Use <tool_call> é", [])
        assert world.reply(forms, f"{thought}no", **form) is world.reply(forms, f"{start}Hm", **form) is None
    calls = world.reply(forms, thought, seed=0, tools=TOOLS[1:2], tool_choice="required")[2]
    assert set(map(str, calls)) == {str(("order_all", {}))}


def test_the_prompt_decides_whether_there_is_reasoning(world):
    forms, form = ("hermes", "qwen3"), {"choice": ["yes"]}
    assert world.reply(forms, "yes", **form) == ("yes", "", [])
    assert world.reply(forms, "Hm</think>yes", prompt="<think>\n", **form) == ("yes", "Hm", [])
    assert world.reply(forms, "yes", prompt="<think>\n", **form) is None
    assert world.reply(forms, "<think>", 0, prompt="<think></think>\n", tools=TOOLS, tool_choice="required") is None


JSON = '{"count": 3, "colour": "red"}'
NATIVE = {
    "hermes": ("<tool_call>", f'\n{{"name": "order", "arguments": {JSON}}}\n</tool_call>'),
    "llama3_json": ("<|python_tag|>", f'{{"name": "order", "parameters": {JSON}}}'),
    "mistral": ("[TOOL_CALLS]", f'[{{"name": "order", "arguments": {JSON}}}]'),
    "mistral_args": ("[TOOL_CALLS]", f"order[ARGS]{JSON}"),
    "qwen3_xml": (
        "<tool_call>",
        "\n<function=order>\n<parameter=count>\n3\n</parameter>\n<parameter=colour>\nred\n</parameter>\n</function>\n"
        "</tool_call>",
    ),
    "gemma4": ("<|tool_call>", 'call:order{colour:<|"|>red<|"|>,count:3}<tool_call|>'),
    "openai": ("<|channel|>commentary to=functions.", f"order <|constrain|>json<|message|>{JSON}"),
}


@pytest.mark.parametrize("name", NATIVE)
def test_a_strict_call_is_held_once_it_begins(world, name):
    (tag, call), forms = NATIVE[name], (name, "qwen3")
    calls = [("order", json.loads(JSON))]
    assert world.reply(forms, "Only {text}.", tools=TOOLS) == ("Only {text}.", "", [])
    assert world.reply(forms, tag + call, tools=TOOLS) == ("", "", calls)
    assert world.reply(forms, tag + call.replace("3", "33"), tools=TOOLS) is None
    # Without its tag it is held too, or else is no call.
    assert not (world.reply(forms, call.replace("3", "33"), tools=TOOLS) or [[]])[-1]
    if name != "openai":
        reply = world.reply(forms, f"<think>A <tool_call>?</think>So {tag}{call} ok", tools=TOOLS)
        assert reply == ("So ok", "A <tool_call>?", calls)
    for seed in range(8):
        for _, arguments in world.reply(forms, tag, seed, tools=TOOLS[:1])[2] or [(0, None)]:
            jsonschema.validate(arguments, Order.model_json_schema())
    assert world.reply(forms, tag + call.replace("order", "free"), tools=TOOLS)[2] == [("free", json.loads(JSON))]


@pytest.mark.parametrize(
    "kind",
    [
        *(pydantic.UUID4, pydantic.Base64Bytes, pydantic.IPvAnyAddress, ipaddress.IPv4Interface, pydantic.SecretStr),
        *(pathlib.Path, datetime.date, decimal.Decimal, set[Colour], tuple[bool, Colour], dict[Colour, bool]),
        *(
            dict[pydantic.UUID4, bool],
            dict[datetime.date, bool],
            dict[Annotated[str, pydantic.Field(max_length=2)], bool],
        ),
        Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
    ],
    ids=str,
)
def test_pydantic_accepts_what_its_schemas_give(world, kind):
    adapter = pydantic.TypeAdapter(kind)
    for text in world.instances(adapter.json_schema()):
        jsonschema.validate(json.loads(text), adapter.json_schema())
        if kind is not decimal.Decimal:
            adapter.validate_json(text)


def text(**more):
    return {"type": "string", **more}


def closed(**more):
    return {"type": "object", "additionalProperties": False, **more}


@pytest.mark.parametrize(
    "schema",
    [
        text(format="email", pattern=r"^(?!\.)(?!.*\.\.)([A-Za-z0-9_'+\-\.]*)[a-z]@([a-z]\.)+[a-z]{2}$"),
        text(
            format="duration", pattern=r"^P(?:(\d+W)|(?!.*W)(?=\d|T\d)(\d+Y)?(\d+M)?(\d+D)?(T(\d+H)?(\d+M)?(\d+S)?)?)$"
        ),
        text(format="time", pattern=r"^[01]\d:[0-5]\d$"),
        *(text(pattern=f"^a{literal}b{{2,3}}c$") for literal in ('"', r"\\", "\n", r"\t", '["]', r"\x22", r"\u005c")),
        closed(patternProperties={'^"[ab]{2}$': {"const": 1}}, minProperties=1),
        text(format="starts_with", pattern="^ab.*"),
        {"type": "number", "minimum": -1.7976931348623157e308, "maximum": 1.7976931348623157e308},
        {"anyOf": [{"not": {}}, {"type": "null"}]},
        {"anyOf": [{"type": "integer"}, text(pattern=r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$")]},
        {"type": "object", "propertyNames": text(), "additionalProperties": {"type": "null"}},
        {
            "type": "object",
            "propertyNames": text(enum=["a", "b"]),
            "additionalProperties": {"const": 1},
            "required": ["a"],
        },
        closed(properties={"format": {"const": {"format": "x"}}, "not": {}, "uniqueItems": {"const": 1}}),
        closed(properties={"a": {"const": 1}}, required=["a"], patternProperties={"^[ab]$": {"const": 1}}),
    ],
)
def test_zods_schemas_and_others_give_instances(world, schema):
    for each in world.instances(schema):
        jsonschema.validate(json.loads(each), schema)


@pytest.mark.parametrize(
    ("schema", "words"),
    [
        (closed(properties={"a": {}}, patternProperties={"^a$": {}}), "admits no key"),
        (closed(properties={"a": {}, "b": {}}, patternProperties={"^(a|b)$": {}}), "admits no key"),
        (closed(required=["a"], patternProperties={"^a$": {}}), "admits no key"),
        ({"allOf": [{"properties": {"a": {}}}, closed(patternProperties={"^a$": {}})]}, "admits no key"),
        ({"type": "array", "uniqueItems": True}, "uniqueItems"),
        (text(pattern="^(?!a)"), "look-around"),
    ],
)
def test_what_cannot_be_held_is_refused_at_the_start(world, schema, words):
    with pytest.raises(RequestError, match=words):
        world.instances(schema)
    with pytest.raises(RequestError, match=words):
        world.reply(("hermes",), "", tools=[tool("f", closed(properties={"p": schema}))], tool_choice="required")


LOOP = {"$ref": "#/$defs/loop"}


@pytest.mark.parametrize(
    "loop",
    [
        LOOP,
        {"anyOf": [LOOP]},
        closed(properties={"a": LOOP}, required=["a"]),
        {"type": "array", "items": LOOP, "minItems": 1},
    ],
)
def test_a_reference_needs_a_way_out(world, loop):
    with pytest.raises(RequestError, match="no way to end"):
        world.instances(closed(properties={"p": LOOP}) | {"$defs": {"loop": loop}})
    assert world.instances(closed(properties={"p": LOOP}) | {"$defs": {"loop": {"anyOf": [loop, {"const": 1}]}}})


def test_fixed_text_may_spell_a_special_token(world):
    source = StructuredOutputsParams(choice=["a </s> <think> b"]).source
    assert re.fullmatch(
        "a </s> <think> b", world.tokenizer.decode(world.write(source, seed=0), skip_special_tokens=True)
    )


def test_a_small_schema_that_spells_out_to_any_size_is_refused(world, monkeypatch):
    choices, records = {"$defs": {"e": {"enum": [letter * 1000 for letter in "abcdefgh"]}}}, text()
    sets = {str(name): {"uniqueItems": True, "items": {"$ref": "#/$defs/e"}} for name in range(50)}
    with pytest.raises(RequestError, match="over 4194304 characters"):
        StructuredOutputsParams(json=choices | {"properties": sets})
    references = {"properties": {str(name): {"$ref": "#/$defs/long"} for name in range(100)}}
    tools = [tool("f", references | {"$defs": {"long": {"const": 1, "title": "a" * 10**5}}}, strict=True)]
    with pytest.raises(RequestError, match="over 4194304 characters"):
        world.reply(("qwen3_xml", None), "", tools=tools)
    for _ in range(12):
        records = {"propertyNames": {"enum": list("abcdefgh")}, "additionalProperties": records}
    monkeypatch.setattr("engine.common.structured_outputs.REWRITING_SECONDS", 0.05)
    with pytest.raises(RequestError, match="took over"):
        world.reply(("hermes", None), "", tools=[tool("f", records)], tool_choice="required")


def test_a_shape_that_is_costly_to_work_out_says_nothing():
    either = [{"anyOf": [{"title": "a"}, {"title": "b"}]}] * 8
    assert Shape({"allOf": [{"type": "integer"}, *either]}).types == {"integer"}
    assert Shape({"allOf": [{"type": "integer"}, *either, *[{}] * 50_000]}).options == [{"allOf": []}]
    wide = {"anyOf": [{"properties": {f"{kind}{name}": text() for name in range(20)}} for kind in range(200)]}
    assert Shape({"$ref": "#/$defs/wide", "$defs": {"wide": wide}}).at("19919").types == {"string"}
