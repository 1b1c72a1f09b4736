"""Tells a chat reply's text from its reasoning and its tool calls, a piece at a time."""

import json
import random
import re
import string
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from engine.text.response_forms import Template

_CALLS, _REASONING = "tool_calls", ("thinking", "reasoning", "reasoning_content")
_HEAD = re.compile(r'\[?,? ?\{"name": "([^"]+)", "arguments": ')
_LIST_START = '[{"name": "'


@dataclass
class CallPiece:
    """Only a call's first piece has its id and name."""

    index: int
    arguments: str
    id: str = ""
    name: str = ""
    last: bool = True


@dataclass
class Delta:
    content: str = ""
    reasoning: str = ""
    calls: list[CallPiece] = field(default_factory=list)


class ReplyParser:
    """This one finds only text. A reply that is read all at once has each of its calls in one piece."""

    def __init__(self, hidden: re.Pattern[str] | None = None) -> None:
        self._hidden = hidden
        self._calls = 0
        self.ids = random.Random()
        """What the calls' ids are drawn from."""

    def read(self, text: str, *, last: bool) -> Delta:
        return Delta(text)

    def visible(self, text: str) -> str:
        """Without the special tokens, which were decoded only for the parser."""
        return self._hidden.sub("", text) if self._hidden else text

    def finish_reason(self, reason: str) -> str:
        return "tool_calls" if self._calls and reason == "stop" else reason

    def _new_call(self, name: str, arguments: str) -> CallPiece:
        self._calls += 1
        # Mistral's templates take no other form of id.
        id_ = "".join(self.ids.choices(string.ascii_letters + string.digits, k=9))
        return CallPiece(self._calls - 1, arguments, id_, name)


class CallListParser(ReplyParser):
    """Reads what `tools.call_grammar` allows. Arguments are passed on as they come, since they cannot be malformed."""

    def __init__(self) -> None:
        super().__init__()
        self._rest = ""
        self._is_list: bool | None = None
        self._sent: int | None = None
        """How much of an open call's arguments has been passed on."""

    def read(self, text: str, *, last: bool) -> Delta:
        self._rest += text
        if self._is_list is None and not _LIST_START.startswith(self._rest):
            self._is_list = self._rest.startswith(_LIST_START)
        delta = Delta()
        while self._is_list and (head := _HEAD.match(self._rest)):
            end = _end_of_value(self._rest, head.end())
            if end is None and last and self._sent is None:
                break
            arguments = self._rest[head.end() : end]
            if self._sent is None:
                delta.calls.append(self._new_call(head[1], arguments))
            else:
                delta.calls.append(CallPiece(self._calls - 1, arguments[self._sent :]))
            delta.calls[-1].last = end is not None
            self._sent = len(arguments)
            if end is None:
                break
            self._rest, self._sent = self._rest[end + 1 :], None
        closed = self._is_list and self._rest.startswith("]")  # Only an end token can follow.
        if self._is_list is False or (last and self._sent is None and not closed):
            delta.content, self._rest = self._rest, ""
        return delta

    def finish_reason(self, reason: str) -> str:
        """A call that a stop string cut off must not be run."""
        return super().finish_reason(reason) if self._sent is None else reason


def _end_of_value(text: str, start: int) -> int | None:
    """Where a JSON value ends, once the brace of its call has followed it."""
    try:
        end = json.JSONDecoder().raw_decode(text, start)[1]
    except (ValueError, RecursionError):
        return None
    return end if end < len(text) else None


class TemplateParser(ReplyParser):
    """transformers' parser raises at a bad call and forgets its text. So it first only finds the regions, and each
    call is then parsed on its own."""

    def __init__(
        self,
        template: Template,
        prompt: str,
        tools: Sequence[Mapping[str, Any]],
        hidden: re.Pattern[str] | None,
        *,
        parallel: bool = True,
    ) -> None:
        from transformers.utils.chat_parsing import ResponseParser

        super().__init__(hidden)
        self._template, self._tools, self._parallel = template, tools, parallel
        self._regions = ResponseParser(_regions_only(template, calls=bool(tools)), prefix=prompt)
        self._space = ""
        """White space is held back, and dropped if it turns out to lie beside a call or the reasoning."""
        self._at_edge = bool(self._regions.initial_events)

    def read(self, text: str, *, last: bool) -> Delta:
        events = self._regions.feed(text) + (self._regions.finalize()[1] if last else [])
        delta = Delta()
        for event in events:
            kind, name = event["type"], event["field"]
            if name == _CALLS:
                if kind == "region_close":
                    self._close_call("".join(event["value"]), delta, closed=bool(event["value"][-1]))
            elif kind == "region_chunk":
                if name in _REASONING:
                    delta.reasoning += self._settle(event["text"])
                else:
                    delta.content += self._settle(event["text"])
            elif name in _REASONING:
                self._space, self._at_edge = "", True
        if last:
            delta.content += self._space
        return delta

    def _settle(self, text: str) -> str:
        text = self._space + self.visible(text)
        if self._at_edge:
            text = text.lstrip()
            self._at_edge = not text
        settled = text.rstrip()
        self._space = text[len(settled) :]
        return settled

    def _close_call(self, raw: str, delta: Delta, *, closed: bool) -> None:
        form = self._template["fields"][_CALLS]
        # JSON shows by itself whether it is whole. Half a list of tags would pass for a call with fewer arguments.
        whole = closed or form.get("content") == "json" or not _pattern(form, "close")
        calls = self._parse(raw) if whole else []
        if not calls or (not self._parallel and self._calls + len(calls) > 1):
            delta.content += self._settle(raw)
            return
        delta.calls += [self._new_call(*call) for call in calls]
        self._space, self._at_edge = "", True

    def _parse(self, raw: str) -> list[tuple[str, str]]:
        """Names and arguments, or nothing unless all are calls of the tools on offer."""
        from transformers.utils.chat_parsing import parse_response

        names, calls = [tool["function"]["name"] for tool in self._tools], []
        alone = self._template | {"fields": {_CALLS: self._template["fields"][_CALLS]}}
        try:
            for call in _flattened(parse_response(raw, alone, prefix="", tools=[*map(dict, self._tools)])[_CALLS]):
                function = call.get("function", call)
                arguments = function.get("arguments", function.get("parameters", {}))
                arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
                if function["name"] not in names or not isinstance(arguments, dict):
                    return []
                calls.append((function["name"], json.dumps(arguments, ensure_ascii=False, allow_nan=False)))
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):  # A model can write anything.
            return []
        return calls


def _flattened(value: Any) -> list[Any]:
    return [leaf for item in value for leaf in _flattened(item)] if isinstance(value, list) else [value]


def _regions_only(template: Template, *, calls: bool) -> Template:
    """The same delimiters around plain text. A call's value is its text, delimiters included."""
    fields: dict[str, Template] = {}
    for name, given in template["fields"].items():
        kept = {f"{side}_pattern": pattern for side in ("open", "close") if (pattern := _pattern(given, side))}
        if name != _CALLS:
            fields[name] = kept | {"transform": "{content}"}
        elif calls:
            # An empty group stands in for a closing delimiter that never comes.
            kept["open_pattern"] = f"(?P<opening>{kept['open_pattern']})(?P<closing>)"
            if "close_pattern" in kept:
                kept["close_pattern"] = f"(?P<closing>{kept['close_pattern']})"
            whole = ["{opening}", "{content}", "{closing}"]
            fields[name] = {**kept, "content_args": {"strip": False}, "transform": whole}
    return template | {"fields": fields}


def _pattern(field: Template, side: str) -> str:
    literals = [field[side]] if isinstance(field.get(side), str) else field.get(side, [])
    return field.get(f"{side}_pattern") or "|".join(map(re.escape, sorted(literals, key=len, reverse=True)))
