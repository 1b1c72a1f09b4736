"""How model families write tool calls and reasoning."""

import json
import re
from typing import Any, NamedTuple

from engine.text.arguments import FUNCTION, GEMMA_QUOTE, TOOL_CALL, TOOL_CALL_END

ARGS, CALL_ID, GEMMA_CALL = "[ARGS]", "[CALL_ID]", "call:"
CHANNEL, MESSAGE, MESSAGE_END, MESSAGE_START = "<|channel|>", "<|message|>", "<|end|>", "<|start|>"
CONSTRAIN, RECIPIENT = "<|constrain|>", "to=functions."
_THOUGHTS = ("thinking", "reasoning", "reasoning_content")


class CallForm(NamedTuple):
    signs: tuple[str, ...]
    """What gives it away in a chat template."""
    body: str
    """What follows the opening tag: json, list, tags, args, gemma, harmony, or what only `shipped` can read."""
    opening: str
    closing: str = ""
    bare: tuple[str, ...] = ()
    """How a call may begin that lacks its opening tag."""
    other_tags: tuple[str, ...] = ()
    shipped: Any = None
    """A tokenizer's `response_template`."""


class ReasoningForm(NamedTuple):
    opening: str
    closing: str


# The first that fits a template is taken.
_CALLS = {
    "openai": CallForm((CHANNEL, MESSAGE), "harmony", RECIPIENT, other_tags=(MESSAGE_END, MESSAGE_START, CONSTRAIN)),
    "gemma4": CallForm(("<|tool_call>",), "gemma", "<|tool_call>", "<tool_call|>", (GEMMA_CALL,), (GEMMA_QUOTE,)),
    "qwen3_xml": CallForm((TOOL_CALL, FUNCTION), "tags", TOOL_CALL, TOOL_CALL_END, (FUNCTION,)),
    "hermes": CallForm((TOOL_CALL,), "json", TOOL_CALL, TOOL_CALL_END, ("{",)),
    "mistral_args": CallForm(("[TOOL_CALLS]", ARGS), "args", "[TOOL_CALLS]", other_tags=(ARGS, CALL_ID)),
    "mistral": CallForm(("[TOOL_CALLS]",), "list", "[TOOL_CALLS]", other_tags=(ARGS, CALL_ID)),
    "llama3_json": CallForm(("<|start_header_id|>", "ipython"), "json", "<|python_tag|>", bare=("{", FUNCTION)),
}
CALL_FORMS = _CALLS | {"qwen3_coder": _CALLS["qwen3_xml"]}

HARMONY = ReasoningForm(CHANNEL, MESSAGE)
REASONING_FORMS = {
    "qwen3": ReasoningForm("<think>", "</think>"),
    "deepseek_r1": ReasoningForm("<think>", "</think>"),
    "gemma4": ReasoningForm("<|channel>thought", "<channel|>"),
    "mistral": ReasoningForm("[THINK]", "[/THINK]"),
    "openai_gptoss": HARMONY,
}


def call_form(chat_template: str) -> CallForm | None:
    return next((form for form in _CALLS.values() if all(sign in chat_template for sign in form.signs)), None)


def reasoning_form(chat_template: str) -> ReasoningForm | None:
    return next((form for form in REASONING_FORMS.values() if form.closing in chat_template), None)


def held_head(form: CallForm, name: str) -> str:
    """A pattern, for Python and llguidance alike, of what comes just before the arguments that a grammar holds."""
    name, space = name.replace(".", r"\."), r"[ \n]{0,8}"
    return {
        "tags": f"{FUNCTION}{name}>",
        "gemma": f"{GEMMA_CALL}{name}[{{]",
        "args": rf"\[TOOL_CALLS\]{name}(\[CALL_ID\]\w+)?\[ARGS\]",
        "harmony": rf"to=functions\.{name}.*",
    }.get(form.body, space.join(['"name"', ":", f'"{name}"', ",", '"(arguments|parameters)"', ":"]))


def shipped_forms(template: Any) -> tuple[CallForm | None, ReasoningForm | None]:
    """From a tokenizer's `response_template`. Where it describes one of our forms, we read that ourselves."""
    from transformers.utils.chat_parsing import parse_response

    parse_response("", template, prefix="", tools=[])  # It raises at a faulty one.
    fields, words = template["fields"], json.dumps(template).replace("\\", "")
    if reasoning_form(words) == HARMONY:
        return _CALLS["openai"], HARMONY
    thought: dict[str, Any] = next((fields[name] for name in _THOUGHTS if name in fields), {})
    reasoning = ReasoningForm(_tag(thought, "open"), _tag(thought, "close"))
    calls, field = None, fields.get("tool_calls", {})
    if field.keys() & {"open", "open_pattern"}:
        calls = call_form(words)
        if not calls or (calls.body == "json" and field.get("content") != "json"):
            calls = CallForm((), "shipped", _tag(field, "open"), _tag(field, "close"), (), (words,), template)
    return calls, reasoning if all(reasoning) else None


def _tag(field: dict[str, Any], side: str) -> str:
    """The fixed text that a delimiter begins with."""
    if given := field.get(side):
        return str(given if isinstance(given, str) else given[0]).strip()
    fixed = re.match(r"(?:\\s\*)?((?:(?:\\\W|[^\\.^$*+?{}\[\]|()])(?![*?{]))*)", field.get(f"{side}_pattern", ""))
    return re.sub(r"\\(.)", r"\1", fixed[1]) if fixed else ""
