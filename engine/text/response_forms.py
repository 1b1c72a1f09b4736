"""How model families write tool calls and reasoning, as fields of transformers' response templates."""

import re
from typing import Any

Template = dict[str, Any]

_WHOLE = {"type": "function", "function": "{content}"}
_NAMED = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
_NAME = r"(?P<name>[\w.:-]+)"

# Each has the marks by which a chat template gives it away. The first that fits is taken.
_CALLS: dict[str, tuple[tuple[str, ...], Template]] = {
    "gemma4": (
        ("<|tool_call>",),
        {
            "open_pattern": rf"<\|tool_call>call:{_NAME}",
            "close": "<tool_call|>",
            "content_args": {"unquoted_keys": True, "string_delims": [['<|"|>', '<|"|>']]},
            "transform": _NAMED,
        },
    ),
    "qwen3_xml": (
        ("<tool_call>", "<function="),
        {
            "open_pattern": rf"<tool_call>\s*<function={_NAME}>",
            "close": "</tool_call>",
            "content": "xml-inline",
            "content_args": {"tag_pattern": r"<parameter=(?P<key>[^>]+)>\n?(?P<value>.*?)\n?</parameter>"},
            "transform": _NAMED,
        },
    ),
    "hermes": (("<tool_call>",), {"open": "<tool_call>", "close": "</tool_call>"}),
    "mistral_args": (
        ("[TOOL_CALLS]", "[ARGS]"),
        {
            "open_pattern": rf"\[TOOL_CALLS\]{_NAME}(?:\[CALL_ID\]\w+)?\[ARGS\]",
            "close_pattern": r"(?=\[TOOL_CALLS\])",
            "transform": _NAMED,
        },
    ),
    "mistral": (("[TOOL_CALLS]",), {"open": "[TOOL_CALLS]", "transform": "{content}"}),
    # Bare JSON, at the start of the reply or after a tag, with semicolons between calls.
    "llama3_json": (
        ("<|start_header_id|>", "ipython"),
        {
            "open_pattern": r'(?:\A|<\|python_tag\|>|;)\s*(?=\{\s*"(?:name|type)")',
            "close_pattern": r'(?<=\})(?=;\s*\{\s*"(?:name|type)")',
        },
    ),
}
_ALIASES = {"qwen3_coder": "qwen3_xml"}
CALL_FORMS = (*_CALLS, *_ALIASES)

_REASONING = {
    "qwen3": ("<think>", "</think>"),
    "deepseek_r1": ("<think>", "</think>"),
    "gemma4": ("<|channel>thought", "<channel|>"),
    "mistral": ("[THINK]", "[/THINK]"),
}
REASONING_FORMS = tuple(_REASONING)


def call_form(chat_template: str) -> str | None:
    return next((name for name, (marks, _) in _CALLS.items() if all(mark in chat_template for mark in marks)), None)


def reasoning_form(chat_template: str) -> str | None:
    return next((name for name, (_, end) in _REASONING.items() if end in chat_template), None)


def response_template(calls: str | None, reasoning: str | None) -> Template:
    fields: dict[str, Template] = {"content": {}}
    opened = ""
    if calls:
        field = _CALLS[_ALIASES.get(calls, calls)][1]
        fields["tool_calls"] = {"content": "json", "repeats": True, "transform": _WHOLE, **field}
    if reasoning:
        start, end = _REASONING[reasoning]
        fields["thinking"] = {"open": start, "close": end}
        opened = rf"(?:{re.escape(start)}\s*)?"
    # All of a prompt that belongs to the reply is a mark that opens its reasoning.
    return {"start_anchor_pattern": rf"\A.*?(?={opened}\Z)", "fields": fields}
