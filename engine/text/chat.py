"""From a conversation and its tools to a prompt, and to how its reply is read."""

import functools
import inspect
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from engine.common.sampling_params import SamplingParams
from engine.common.structured_outputs import StructuredOutputsParams
from engine.errors import RequestError
from engine.text import response_forms, tools
from engine.text.reply_parsers import CallListParser, ReplyParser, TemplateParser
from engine.text.tokenizer import Conversation, Tokenizer, check_messages
from engine.text.tools import Offer

_NO_TOOLS = Offer()
_UPGRADE = "The installed transformers has no response parser. Upgrade it to 5.27 or later."

logger = logging.getLogger(__name__)


class ChatPrompt(NamedTuple):
    text: str
    tokens: list[int]
    params: SamplingParams
    parser: Callable[[], ReplyParser] | None
    new_message: bool
    holds_calls: bool
    """The grammar in `params` was made from the tools."""


class Chat:
    """The forms of calls and reasoning are those given, else the tokenizer's, else what the template shows."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        template: str | None = None,
        call_form: str | None = None,
        reasoning_form: str | None = None,
    ) -> None:
        self._tokenizer, self._template = tokenizer, template
        source = str(template or tokenizer.wrapped.chat_template)
        self.template_words = set(re.findall(r"\w+", source))
        self._knows_tools = bool(re.search(r"\{[{%][^}]*\btools\b", source))
        shipped = getattr(tokenizer.wrapped, "response_template", None)
        if shipped and self._knows_tools and not (template or call_form or reasoning_form) and _is_usable(shipped):
            self._response = shipped
        else:
            calls = call_form or (response_forms.call_form(source) if self._knows_tools else "hermes")
            reasoning = reasoning_form or response_forms.reasoning_form(source)
            self._response = response_forms.response_template(calls, reasoning)
        self._reasons = bool(self._response["fields"].keys() - {"content", "tool_calls"})

    def render(
        self,
        messages: Conversation,
        offer: Offer = _NO_TOOLS,
        variables: Mapping[str, Any] | None = None,
        *,
        as_list: bool = False,
        **options: bool,
    ) -> tuple[str, list[int]]:
        check_messages(messages)
        history = [_with_reasoning(tools.with_decoded_calls(dict(message))) for message in messages]
        # Some templates show past calls and their results, and know nothing of an offer.
        if not self._knows_tools and (offer.callable or not {"tool_calls", "tool"} & self.template_words):
            history = tools.in_plain_text(history, offer, as_list=as_list)
        offered = offer.tools if self._knows_tools else ()
        return self._tokenizer.render_chat(history, self._template, variables, tools=offered, **options)

    def prompt(
        self,
        messages: Conversation,
        params: SamplingParams,
        offer: Offer = _NO_TOOLS,
        variables: Mapping[str, Any] | None = None,
        *,
        add_special_tokens: bool = False,
        **options: bool,
    ) -> ChatPrompt:
        constrained = offer.forced or bool(offer.callable and params.structured_outputs)
        text, tokens = self.render(messages, offer, variables, as_list=constrained, **options)
        if add_special_tokens:
            tokens = self._tokenizer.encode(text)
        new_message = not options.get("continue_final_message")
        parser: Callable[[], ReplyParser] | None = None
        if constrained:
            params, parser = replace(params, structured_outputs=_call_structure(offer, params)), CallListParser
        elif not params.structured_outputs and self._parses(offer):
            hidden = self._tokenizer.special_tokens if params.skip_special_tokens else None
            parser = functools.partial(
                TemplateParser, self._response, text, offer.callable, hidden, parallel=offer.parallel
            )
            params = replace(params, skip_special_tokens=False)
        return ChatPrompt(text, tokens, params, parser, new_message, constrained)

    def _parses(self, offer: Offer) -> bool:
        if not offer.callable:
            return self._reasons and _has_parser()
        if not _has_parser():
            raise RequestError(f'{_UPGRADE} Until then, use the tool_choice "required" or a name.', "tool_choice")
        if not self._response["fields"].get("tool_calls", {}).keys() & {"open", "open_pattern"}:
            raise RequestError(
                'How this model writes tool calls is not known. Use the tool_choice "required" or a name, or start '
                "the server with --tool-call-parser.",
                "tool_choice",
            )
        return True


def _call_structure(offer: Offer, params: SamplingParams) -> StructuredOutputsParams:
    kind, answer = params.structured_outputs.source if params.structured_outputs else ("json", None)
    if kind != "json":
        raise RequestError(f"tools cannot be combined with a {kind}. Leave out one of the two.", "tools")
    try:
        return StructuredOutputsParams(grammar=tools.call_grammar(offer, None if offer.forced else answer))
    except RequestError as error:
        raise RequestError(str(error), "tools") from None


def _with_reasoning(message: dict[str, Any]) -> dict[str, Any]:
    """Clients and templates differ in what they call it."""
    names = ("reasoning", "reasoning_content", "thinking")
    reasoning = next(filter(None, map(message.get, names)), None)
    return message | dict.fromkeys(names, reasoning) if reasoning else message


def _is_usable(template: Any) -> bool:
    try:
        if _has_parser():
            TemplateParser(template, "", [{"function": {"name": "any"}}], None)
    except (ValueError, LookupError, TypeError, AttributeError, re.error) as error:
        logger.warning("The tokenizer's response_template is not applied, because it is faulty: %r.", error)
        return False
    return _has_parser()


@functools.cache
def _has_parser() -> bool:
    try:
        from transformers.utils.chat_parsing import parse_response

        if "tools" in inspect.signature(parse_response).parameters:
            return True
    except ImportError:
        pass
    logger.warning("%s Until then, reasoning stays in a reply's text.", _UPGRADE)
    return False
