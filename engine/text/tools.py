"""The tools that a chat request offers, and the calls in its history."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from engine.common.sampling_params import check
from engine.common.schemas import Shape
from engine.common.structured_outputs import MAX_GRAMMAR_CHARACTERS
from engine.errors import RequestError

MAX_TOOLS = 128
_NAME = re.compile(r"[\w.:-]{1,128}", re.ASCII)

Tool = dict[str, Any]
Message = dict[str, Any]


@dataclass(frozen=True)
class Offer:
    tools: Sequence[Tool] = ()
    """As the prompt shows them."""
    callable: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """Functions, by name."""
    forced: bool = False
    parallel: bool = True
    _shapes: dict[str, Shape] = field(default_factory=dict, compare=False)

    @classmethod
    def of(cls, tools: Any, choice: Any, *, parallel: bool) -> "Offer":
        """From OpenAI's `tools`, `tool_choice` and `parallel_tool_calls`."""
        check.flag("parallel_tool_calls", parallel)
        named = _by_name([] if tools is None else tools)
        functions = {name: tool["function"] for name, tool in named.items()}
        offered = [
            tool | {"function": {key: value for key, value in tool["function"].items() if key != "strict"}}
            for tool in named.values()
        ]
        if choice in (None, "auto", "none"):
            return cls(offered, {} if choice == "none" else functions, parallel=parallel)
        if not offered:
            raise RequestError("This tool_choice needs tools. Give some, or leave it out.", "tool_choice")
        if choice == "required":
            return cls(offered, functions, forced=True, parallel=parallel)
        if (name := _name_of(choice)) not in named:
            forms = 'auto, required, none, or {"type": "function", "function": {"name": ...}} with a name from tools'
            check.refuse("tool_choice", forms, name or choice)
        return cls(offered, {name: functions[name]}, forced=True, parallel=False)

    def is_strict(self, name: str) -> bool:
        return self.callable[name].get("strict") is True

    def shape(self, name: str) -> Shape:
        """Of a function's arguments."""
        return self._shapes.setdefault(name, Shape({"type": "object", **(self.callable[name].get("parameters") or {})}))


def _name_of(given: object) -> str:
    match given:
        case {"type": "function", "function": {"name": str(name)}} if _NAME.fullmatch(name):
            return name
    return ""


def _by_name(tools: object) -> dict[str, Tool]:
    if not isinstance(tools, list | tuple) or len(tools) > MAX_TOOLS:
        check.refuse("tools", f"a list of at most {MAX_TOOLS} tools", tools)
    named: dict[str, Tool] = {}
    for index, tool in enumerate(tools):
        if not (name := _name_of(tool)) or not isinstance(tool["function"].get("parameters") or {}, Mapping):
            raise RequestError(
                f'tools[{index}] must be {{"type": "function", "function": {{"name": ..., "parameters": {{...}}}}}}, '
                "with a name of 1 to 128 letters, digits and _.:-",
                "tools",
            )
        if (kind := (tool["function"].get("parameters") or {}).get("type", "object")) != "object":
            raise RequestError(f'The parameters of the tool {name} have the type {kind!r}. Use "object".', "tools")
        if name in named:
            raise RequestError(f"Two tools have the name {name}. Rename one.", "tools")
        named[name] = dict(tool)
    try:
        size = len(json.dumps(tools))
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"tools is not valid JSON: {error}.", "tools") from None
    if size > MAX_GRAMMAR_CHARACTERS:
        raise RequestError(f"tools has {size} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}.", "tools")
    return named


def with_decoded_calls(message: Message) -> Message:
    """OpenAI sends arguments as text, and templates take them as a dictionary."""
    calls = message.get("tool_calls")
    if not calls:  # Some templates only ask whether the key is there.
        return {key: value for key, value in message.items() if key != "tool_calls"}
    try:
        return message | {"tool_calls": [_decoded(call) for call in calls]}
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
        raise RequestError(
            'Each of tool_calls must be {"function": {"name": ..., "arguments": ...}}.',
            "messages",
        ) from None


def _decoded(call: Mapping[str, Any]) -> dict[str, Any]:
    name, arguments = call["function"]["name"], call["function"].get("arguments") or {}
    if isinstance(text := arguments, str):
        try:
            arguments = {**json.loads(text)}
            json.dumps(arguments, ensure_ascii=False).encode()
        except (ValueError, TypeError, RecursionError):  # A call that was cut off is a part of the history too.
            arguments = {"invalid_json": text}
    return {"type": "function", **call, "function": {"name": name, "arguments": {**arguments}}}


def one_call_each(messages: Sequence[Message]) -> list[Message]:
    """For a template that shows only a message's first call: each call in a message of its own, before its result."""
    split: list[Message] = []
    due: list[Message] = []
    for message in messages:
        calls = message.get("tool_calls", ())
        if message["role"] == "tool" and due:
            ids = [each["tool_calls"][0].get("id") for each in due]
            split += [
                due.pop(ids.index(message.get("tool_call_id")) if message.get("tool_call_id") in ids else 0),
                message,
            ]
        elif len(calls) > 1:
            split += due
            due = [
                (message if not at else {"role": "assistant", "content": ""}) | {"tool_calls": [call]}
                for at, call in enumerate(calls)
            ]
        else:
            split += [*due, message]
            due = []
    return split + due


def with_short_ids(message: Message) -> Message:
    """Mistral's older templates refuse an id that has not nine letters and digits."""

    def short(holder: Message, key: str) -> Message:
        given = str(holder.get(key))
        fits = len(given) == 9 and given.isalnum()
        return holder | {key: given if fits else hashlib.sha256(given.encode(errors="replace")).hexdigest()[:9]}

    if "tool_calls" in message:
        return message | {"tool_calls": [short(call, "id") for call in message["tool_calls"]]}
    return short(message, "tool_call_id") if message["role"] == "tool" else message


def in_plain_text(messages: Sequence[Message], offer: Offer, *, as_list: bool) -> list[Message]:
    """For a template that knows no tools: the offer, the calls and their results, in the Hermes form."""
    plain: list[Message] = []
    for previous, message in zip([{}, *messages], messages, strict=False):
        text = message["content"]
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        if message["role"] == "tool":
            # Templates that want the roles to alternate take a run of results as one message.
            before = plain.pop()["content"] + "\n" if previous.get("role") == "tool" else ""
            plain.append({"role": "user", "content": f"{before}<tool_response>\n{text}\n</tool_response>"})
        else:
            parts = [text, *(f"<tool_call>\n{call}\n</tool_call>" for call in calls)]
            rest = {key: value for key, value in message.items() if key != "tool_calls"}
            plain.append(rest | {"content": "\n".join(filter(None, parts))})
    if offer.callable:
        functions = (tool["function"] for tool in offer.tools if tool["function"]["name"] in offer.callable)
        listing = "\n".join(json.dumps(function, ensure_ascii=False) for function in functions)
        call = '{"name": NAME, "arguments": {...}}'
        form = f"[{call}]" if as_list else f"<tool_call>\n{call}\n</tool_call>"
        # Not a system message of its own, which some templates refuse.
        plain[0]["content"] = (
            f"You can call these tools:\n{listing}\nTo call one, write:\n{form}\n\n{plain[0]['content']}"
        )
    return plain
