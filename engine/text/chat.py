"""From a conversation and its tools to a prompt, and to how its reply is read."""

import inspect
import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby
from typing import Any

from engine.common.decoding import as_text
from engine.common.sampling_params import SamplingParams, check
from engine.common.structured_outputs import Composed, rewriting
from engine.errors import ContextLengthError, RequestError
from engine.text import response_forms as forms
from engine.text import tools
from engine.text.limits import bounded_templates
from engine.text.reply_grammars import ReplyGrammar
from engine.text.reply_parsers import Syntax
from engine.text.tokenizer import Tokenizer
from engine.text.tools import Message, Offer

Messages = Sequence[Mapping[str, Any]]

_MESSAGE_BODIES = {"content", "tool_calls"}
_SWITCHES = ("add_generation_prompt", "continue_final_message")
_INSTRUCTING = {"system", "developer"}
_REQUIRE = 'Use the tool_choice "required" or a name, or start the server with --tool-call-parser.'

logger = logging.getLogger(__name__)


@dataclass
class Conversation:
    """What `LLM.chat` and every API turn their messages, tools and wishes for reasoning into."""

    messages: Messages
    offer: Offer = field(default_factory=Offer)
    variables: Mapping[str, Any] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    effort: str | None = None
    """The template must be able to apply it."""
    hints: Mapping[str, Any] = field(default_factory=dict)
    """Variables that ask for no more than a model does by default, so that a template need not read them."""
    reasoning_budget: int | None = None


class Chat:
    """The forms of calls and reasoning are those given, else the tokenizer's, else what the template shows."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None = None,
        call_form: str | None = None,
        reasoning_form: str | None = None,
    ) -> None:
        if template is not None and not is_jinja(template):
            check.refuse("chat_template", "the text of a Jinja template", template)
        self._tokenizer, self._template = tokenizer, template and as_text(template)
        # transformers takes its own options and the template's variables in one set of keywords.
        self._reserved = {"messages", *inspect.signature(tokenizer.wrapped.apply_chat_template).parameters}
        source = str(template or tokenizer.wrapped.chat_template)
        self._words = set(re.findall(r"\w+", source))
        self._knows_tools = bool(re.search(r"\{[{%][^}]*\btools\b", source))
        self._one_call = "tool_calls[0]" in source
        self._short_ids = bool(re.search(r"length *!= *9", source))
        calls = forms.call_form(source) if self._knows_tools else forms.CALL_FORMS["hermes"]
        reasoning = forms.reasoning_form(source)
        shipped = getattr(tokenizer.wrapped, "response_template", None)
        if shipped and self._knows_tools and not (template or call_form or reasoning_form):
            try:
                calls, reasoning = forms.shipped_forms(shipped)
            except (ImportError, ValueError, LookupError, TypeError, AttributeError) as error:
                logger.warning(
                    "The tokenizer's response_template cannot be read, so the chat template decides: %r.", error
                )
        self._calls = forms.CALL_FORMS[call_form] if call_form else calls
        self._reasoning = forms.REASONING_FORMS[reasoning_form] if reasoning_form else reasoning
        if self._reasoning == forms.HARMONY or self._calls == forms.CALL_FORMS["openai"]:
            self._calls, self._reasoning = forms.CALL_FORMS["openai"], forms.HARMONY

    def render(self, given: Conversation, params: SamplingParams | None = None) -> str:
        messages, offer, wrapped = given.messages, given.offer, self._tokenizer.wrapped
        if self._template is None and wrapped.chat_template is None:
            cure = "Use plain completion, or put a chat_template.jinja in its folder."
            raise RequestError(f"This model has no chat template. {cure}", "messages")
        if not isinstance(messages, Sequence) or not messages or not all(map(_is_message, messages)):
            raise RequestError('messages must be a non-empty list of {"role": ..., "content": ...}.', "messages")
        size = sum(len(str(value)) for message in messages for key, value in message.items() if key != "role")
        if size > (most := self._tokenizer.limit.characters):
            raise ContextLengthError(f"The messages have {size} characters, and the limit is {most}.", "messages")
        history = [self._as_the_template_has_it(tools.with_decoded_calls(dict(message))) for message in messages]
        history = tools.one_call_each(history) if self._one_call else history
        history = list(map(tools.with_short_ids, history)) if self._short_ids else history
        # Some templates show past calls and their results, and know nothing of an offer.
        if not self._knows_tools and (offer.callable or not {"tool_calls", "tool"} & self._words):
            history = tools.in_plain_text(history, offer, as_list=_lists_calls(offer, params))
        options = self._variables(given) | {name: check.flag(name, getattr(given, name)) for name in _SWITCHES}
        options |= {"chat_template": self._template, "tokenize": False}
        for (shown, offered), _ in groupby(_attempts(history, list(offer.tools) if self._knows_tools else [])):
            try:
                with bounded_templates():
                    return str(wrapped.apply_chat_template(shown, **options | ({"tools": offered} if offered else {})))
            except Exception as error:  # A template is a program, and can fail in any way.
                refusal = error
        raise RequestError(f"The chat template refused these messages: {refusal}", "messages") from refusal

    def prompt(self, given: Conversation, params: SamplingParams) -> tuple[str, SamplingParams, Syntax]:
        """Its text, the parameters with any grammar for the whole reply, and how to read that."""
        text, offer, listed = self.render(given, params), given.offer, _lists_calls(given.offer, params)
        answer = params.structured_outputs.source if params.structured_outputs else None
        if answer and offer.callable and answer[0] != "json":
            raise RequestError(f"tools cannot be combined with a {answer[0]}. Leave out one of the two.", "tools")
        syntax = self._syntax(given, text, held=listed or bool(answer))
        strict = not listed and any(map(offer.is_strict, offer.callable))
        if offer.callable and not listed and not self._calls:
            raise RequestError(f"How this model writes tool calls is not known. {_REQUIRE}", "tool_choice")
        if strict and self._calls and self._calls.shipped:
            raise RequestError(f"This model's own form of calls cannot be held to a strict schema. {_REQUIRE}", "tools")
        # A grammar that names the closing tag makes room for the reasoning itself.
        reasons = syntax.reasoning and not (answer and answer[0] == "grammar" and syntax.reasoning.closing in answer[1])
        if listed or strict or (answer and reasons):
            grammar = ReplyGrammar(syntax, self._unmatched(syntax))
            try:
                with rewriting():
                    source = grammar.strict_calls() if strict else grammar.whole(None if offer.forced else answer)
            except RequestError as error:
                raise RequestError(str(error), "tools") from None
            except (TypeError, ValueError, AttributeError, RecursionError) as error:
                raise RequestError(f"A tool's parameters are not a valid schema: {error}.", "tools") from None
            parameter = "tools" if listed or strict else "structured_outputs"
            params = replace(params, structured_outputs=Composed(parts=source, parameter=parameter))
        return text, params, syntax

    def _variables(self, given: Conversation) -> dict[str, Any]:
        effort, variables = given.effort, {} if given.variables is None else given.variables
        check.instance("chat_template_kwargs", variables, Mapping)
        free = {"documents"} if self._knows_tools and given.offer.tools else {"documents", "tools"}
        if taken := sorted(variables.keys() & self._reserved - free):
            raise RequestError(f"chat_template_kwargs may not set {', '.join(taken)}.", "chat_template_kwargs")
        if effort and "reasoning_effort" not in (words := self._words):
            # A mere switch is off, or on at OpenAI's default. With none, a model always thinks or never does.
            possible = ["none", "medium"] if "enable_thinking" in words else [] if "think" in words else ["none"]
            if effort not in possible:
                others = "".join(f', or send "{value}"' for value in possible)
                message = f'This model\'s chat template cannot apply the reasoning effort "{effort}". Leave it out'
                raise RequestError(f"{message}{others}.", "reasoning_effort")
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"} if effort else {}
        for name, value in implied.items():
            if variables.get(name, value) != value:
                message = f"The reasoning effort contradicts {name} in chat_template_kwargs. Leave out one of the two."
                raise RequestError(message, "reasoning_effort")
        return {**given.hints, **variables, **implied}

    def _syntax(self, given: Conversation, prompt: str, *, held: bool) -> Syntax:
        offer, goes_on = given.offer, given.continue_final_message
        begun = _text_of(given.messages[-1].get("content")) if goes_on else ""
        reasoning, calls, opened = self._reasoning, self._calls if offer.callable and not held else None, False
        if reasoning == forms.HARMONY:
            reasoning, calls = None if begun else reasoning, self._calls
        elif reasoning:
            end = prompt[-200:].rstrip()
            opened = end.endswith(reasoning.opening) or (reasoning.opening in begun and reasoning.closing not in begun)
            reasoning = reasoning if opened or not (begun or end.endswith(reasoning.closing)) else None
        words = " ".join([*(reasoning or ()), *((calls.opening, calls.closing, *calls.other_tags) if calls else ())])
        added = self._tokenizer.added_tokens.items()
        tags = {token: each.content for token, each in added if each.special and each.content in words}
        return Syntax(offer, calls, reasoning, opened, held, tags, not goes_on, given.reasoning_budget)

    def _unmatched(self, syntax: Syntax) -> dict[str, int]:
        """llguidance takes an added token in angle brackets for a special one too."""
        return {
            each.content: token
            for token, each in self._tokenizer.added_tokens.items()
            if token in syntax.tags or (not each.special and each.content[0] + each.content[-1] == "<>")
        }

    def _as_the_template_has_it(self, message: Message) -> Message:
        """Clients and templates differ in what they call instructions and reasoning."""
        message["content"] = _text_of(message.get("content"))
        if message["role"] == "developer" and "developer" not in self._words:
            message["role"] = "system"
        names = ["reasoning", "reasoning_content", "thinking"]
        if reasoning := next(filter(None, map(message.get, names)), None):
            message |= dict.fromkeys(names, reasoning)
        if self._reasoning == forms.HARMONY and message["content"] and "tool_calls" in message:
            # Its template shows either as the analysis, and refuses both.
            message["content"] = "\n".join(filter(None, [message.pop("thinking", None), message["content"]]))
        return message


def is_jinja(template: object) -> bool:
    """Jinja would take any other text too, such as a file's name, and make that the whole prompt."""
    return isinstance(template, str) and ("{{" in template or "{%" in template)


def _text_of(content: object) -> str:
    """A template would print a list of parts as Python does."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, Sequence) and all(
        isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content
    ):
        return "\n".join(part["text"] for part in content)
    raise RequestError('Only text is supported: a string, or a list of {"type": "text", "text": ...}.', "messages")


def _lists_calls(offer: Offer, params: SamplingParams | None) -> bool:
    """Whether a grammar will hold any calls to a JSON list."""
    return offer.forced or bool(offer.callable and params and params.structured_outputs)


def _is_message(given: object) -> bool:
    return isinstance(given, Mapping) and isinstance(given.get("role"), str) and bool(given.keys() & _MESSAGE_BODIES)


def _attempts(history: list[Message], offered: list[tools.Tool]) -> Iterator[tuple[list[Message], list[tools.Tool]]]:
    """What was sent, and then ever plainer forms of it, for a template that refuses. Some may be equal."""
    yield history, offered
    described = list(map(_described, offered))
    yield _filled(history), described
    if (moved := _instructions_first(history)) != history:
        yield moved, offered
        yield _filled(moved), described


def _filled(history: list[Message]) -> list[Message]:
    """Some templates refuse an empty reply, such as one that was cut off while reasoning, or a user after a tool."""
    filled: list[Message] = []
    for previous, message in zip([{}, *history], history, strict=False):
        if previous.get("role") == "tool" and message["role"] == "user":
            filled.append({"role": "assistant", "content": " "})
        empty = message["role"] == "assistant" and not (message.get("content") or "tool_calls" in message)
        filled.append(message | {"content": " "} if empty else message)
    return filled


def _instructions_first(history: list[Message]) -> list[Message]:
    """Some templates take one system message, at the start. Later instructions then join the user's turn."""
    moved: list[Message] = []
    for previous, message in zip([{}, *history], history, strict=False):
        role = message["role"]
        if role in _INSTRUCTING:
            role = "user" if moved and moved[-1]["role"] != "system" else "system"
        if moved and moved[-1]["role"] == role and {previous["role"], message["role"]} & _INSTRUCTING:
            moved[-1]["content"] = f"{moved[-1]['content']}\n\n{message['content']}"
        else:
            moved.append(message | {"role": role})
    return moved


def _described(tool: tools.Tool) -> tools.Tool:
    """Some templates fail on a tool that lacks these."""
    function = tool["function"]
    parameters = {"type": "object", "properties": {}, **(function.get("parameters") or {})}
    return tool | {"function": function | {"description": function.get("description") or "", "parameters": parameters}}
