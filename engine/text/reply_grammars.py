"""Grammars for chat replies, which leave the model free to reason and hold its answer or its calls."""

import json
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from engine.common.schemas import Shape
from engine.common.structured_outputs import check_rewritten, schema_text
from engine.text import arguments
from engine.text import response_forms as forms
from engine.text.grammars import Source
from engine.text.reply_parsers import Syntax

_TEXT = "/(?s:.*)/"
_SPACE = r"/[ \n]{0,2}/"
_NO_PARAMETERS = {"properties": {}, "additionalProperties": False}
_VALUE_TAGS = (
    arguments.FUNCTION,
    arguments.PARAMETER,
    arguments.PARAMETER_END,
    arguments.FUNCTION_END,
    arguments.TOOL_CALL_END,
)


class ReplyGrammar:
    """Writes rules in llguidance's Lark. Its methods return expressions."""

    def __init__(self, syntax: Syntax, added: Mapping[str, int]) -> None:
        """`added` has the tokens that a pattern cannot match, and that the reply shows."""
        self._syntax, self._offer, self._added = syntax, syntax.offer, added
        self._rules: list[str] = []
        self._size = 0

    def whole(self, answer: Source | None) -> Source:
        """Any reasoning, and then an answer in the given form or a JSON list of calls, which any model can write."""
        endings = ["@answer"] if answer else []
        if self._offer.callable:
            heads = {name: _text(f'{{"name": "{name}", "arguments": ') for name in self._offer.callable}
            call = self._rule(f'{head} {self._json(self._parameters(name))} "}}"' for name, head in heads.items())
            more = f'(", " {call})*' if self._offer.parallel else ""
            endings.append(f'"[" {call} {more} "]"')
        return self._source(f"{self._reasoning()} {self._rule(endings)}", answer)

    def strict_calls(self) -> Source:
        """Any text, in which a call in the model's own form is held from its opening tag or its name on."""
        form, reasoning = self._syntax.calls, self._syntax.reasoning
        assert form is not None
        calls, bare, brace = [], [], r"[{][ \n]{0,8}" if form.body in ("json", "list") else ""
        for name in self._offer.callable:
            head, rest = forms.held_head(form, name), self._arguments(form, name)
            if form.body in ("args", "harmony"):
                calls.append(f"{_text(name)} {rest}")
            else:
                calls.append(f"{_pattern(brace + head)} {rest}")
                bare += [f"{self._lazy(f'{_TEXT} {_pattern(head)}')} {rest}"] if self._offer.is_strict(name) else []
        call = self._rule(calls)
        if form.body == "list":
            call = f'"[" {call} (/, ?/ {call})* "]"'
        tagged = f"{self._up_to(form.opening)} {_SPACE * (form.body not in ('args', 'harmony'))} {call}"
        if not reasoning or reasoning == forms.HARMONY:
            return self._source(self._free([tagged, *bare], form.opening))
        # Reasoning may speak of the tag.
        answer, opening = self._free([tagged, *bare], form.opening), self._tag(reasoning.opening)
        thought = f"{self._free(bare, reasoning.closing)} ({self._up_to(reasoning.closing)} {answer})?"
        if self._syntax.reasoning_open:
            return self._source(thought)
        return self._source(f"{opening} {thought} | {answer}" if reasoning.opening in self._added else answer)

    def _source(self, start: str, answer: Source | None = None) -> Source:
        return "lark", "\n".join([f"start: {start}", *self._rules]), *(answer or ())

    def _reasoning(self) -> str:
        form = self._syntax.reasoning
        if form is None:
            return ""
        if form == forms.HARMONY:
            channel, message, end = self._tag(forms.CHANNEL), self._tag(forms.MESSAGE), forms.MESSAGE_END
            thought = (
                f'{channel} "analysis" {message} {self._thought(end)} {self._tag(forms.MESSAGE_START)} "assistant"'
            )
            return f'({thought})? {channel} "final" (" "? {self._tag(forms.CONSTRAIN)} "json")? {message}'
        thought = f"{self._thought(form.closing)} /\\n{{0,2}}/"
        return thought if self._syntax.reasoning_open else f'("\\n"? {self._tag(form.opening)} {thought})?'

    def _thought(self, closing: str) -> str:
        return f"{self._free([], closing)} {self._up_to(closing)}"

    def _parameters(self, name: str) -> dict[str, Any]:
        return {"type": "object", **(self._offer.callable[name].get("parameters") or _NO_PARAMETERS)}

    def _arguments(self, form: forms.CallForm, name: str) -> str:
        """What follows the head of a call. A tool that is not strict is held only to the form."""
        strict = self._offer.is_strict(name)
        schema = self._parameters(name) if strict else {"type": "object"}
        if form.body == "tags":
            end = _text(arguments.FUNCTION_END)
            return self._rule([f'"\\n" {self._members(Shape(schema), self._parameter, "")} {end}']) if strict else ""
        if form.body == "gemma":
            members = self._members(Shape(schema), self._gemma_member, '","', sorted)
            return self._rule([f'{members} "}}"']) if strict else ""
        value = self._json(schema)
        if form.body == "args":
            return f"({self._tag(forms.CALL_ID)} /[A-Za-z0-9]{{1,32}}/)? {self._tag(forms.ARGS)} {value}"
        if form.body == "harmony":
            channel, constrain = self._tag(forms.CHANNEL), self._tag(forms.CONSTRAIN)
            kind = f'(" " | " json" | " "? {constrain} "json")?'
            return f"({channel} /commentary|analysis/)? {kind} {self._tag(forms.MESSAGE)} {value}"
        return f'" "? {value} {_SPACE} "}}"'

    def _members(
        self, shape: Shape, member: Callable[[str, Shape], str], between: str, order: Callable[..., list[str]] = list
    ) -> str:
        """An object's properties, of which those that are not required may be left out."""
        objects = []
        for option in shape.options:
            required, properties = option.get("required", ()), option.get("properties", {})
            first = later = ""
            for key in reversed(order({**properties, **dict.fromkeys(required)})):
                if properties.get(key) is not False:
                    one, optional = member(key, Shape(properties.get(key, True), shape.root)), key not in required
                    first = self._rule([f"{one} {later}", *[first] * optional])
                    later = self._rule([f"{between} {one} {later}", *[later] * optional])
            objects.append(first)
        return self._rule(objects)

    def _parameter(self, key: str, shape: Shape) -> str:
        start, end = _text(f"{arguments.PARAMETER}{key}>\n"), _text(f"\n{arguments.PARAMETER_END}")
        if (options := shape.bare_text()) is None:
            return self._rule([f'{start} {self._part(shape)} {end} "\\n"'])
        free = f"({_TEXT} ({' | '.join(map(_text, _VALUE_TAGS))}) {_TEXT})"
        texts = [f"({_lengths(each)} & ~{free})" for each in options if _is_free_text(each)]
        texts += [_text(each if isinstance(each, str) else json.dumps(each)) for each in _listed(options)]
        value = self._lazy(f"({' | '.join(texts)}) {end}")
        return self._rule([f'{start} {value} "\\n"'])

    def _gemma_member(self, key: str, shape: Shape) -> str:
        """Gemma's quotes are for plain strings. Anything else is JSON, which its parser reads too."""
        quote, values = arguments.GEMMA_QUOTE, [self._part(shape)]
        if quote in self._added and (options := shape.bare_text()) is not None:
            texts = [_lengths(each) for each in options if _is_free_text(each)]
            texts += [_text(each) for each in _listed(options) if isinstance(each, str)]
            values.append(f"{self._tag(quote)} {self._rule(texts)} {self._tag(quote)}")
        return self._rule([f"{_text(f'{key}:')} {self._rule(values)}"])

    def _part(self, shape: Shape) -> str:
        """A part of a schema, in which references still start from the whole."""
        text = json.dumps(shape.schema)
        if '"$ref"' not in text:
            return self._json({"allOf": [shape.schema]})
        moved = json.dumps({"allOf": [shape.schema], "$defs": {"whole": shape.root}})
        return self._json(json.loads(moved.replace('"$ref": "#', '"$ref": "#/$defs/whole')))

    def _json(self, schema: Any) -> str:
        return self._rule([f"%json {schema_text(schema)}"])

    def _free(self, held: list[str], but: str) -> str:
        tokens = ",".join(str(token) for text, token in self._added.items() if text != but)
        return self._rule(["/(?s:.+)/", *[f"<[{tokens}]>"] * bool(tokens), *held]) + "*"

    def _up_to(self, tag: str) -> str:
        """Any text, and then the tag. Only one that is no special token may also be spelled out."""
        spelled = [] if tag in self._syntax.tags.values() else [self._lazy(f"{_TEXT} {_text(tag)}")]
        return self._rule([*spelled, *([f"{_TEXT} {self._tag(tag)}"] if tag in self._added else [])])

    def _tag(self, tag: str) -> str:
        token = next(filter(tag.startswith, self._added), None)
        if token is None:
            return _text(tag)
        return f"(<[{self._added[token]}]> {_text(rest) if (rest := tag.removeprefix(token)) else ''})"

    def _lazy(self, pattern: str) -> str:
        self._size += len(pattern)
        self._rules.append(f"R{len(self._rules)}: {pattern}")
        return self._rule([f"R{len(self._rules) - 1}"], "[lazy]")

    def _rule(self, options: Iterable[str], attribute: str = "") -> str:
        body = " | ".join(option.strip() or '""' for option in options)
        self._size += len(body)
        check_rewritten(self._size)
        self._rules.append(f"r{len(self._rules)}{attribute}: {body}")
        return f"r{len(self._rules) - 1}"


def _text(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


def _pattern(pattern: str) -> str:
    return f"/{pattern}/"


def _is_free_text(option: Mapping[str, Any]) -> bool:
    return "enum" not in option and "string" in Shape(option).types


def _lengths(option: Mapping[str, Any]) -> str:
    return f"/(?s:.{{{int(option.get('minLength', 0))},{option.get('maxLength', '')}}})/"


def _listed(options: list[dict[str, Any]]) -> list[Any]:
    return [each for option in options for each in option.get("enum", [None] * ("null" in Shape(option).types))]
