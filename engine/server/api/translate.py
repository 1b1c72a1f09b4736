"""From a body to the engine's requests. All of it is safe on any thread, and none of it belongs on the event loop."""

import re
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from jinja2 import TemplateSyntaxError

from engine.common.sampling_params import SamplingParams, check
from engine.common.structured_outputs import StructuredOutputsParams
from engine.errors import ConfigError, ContextLengthError, RequestError
from engine.loop.chat import Chat
from engine.loop.core import Engine
from engine.loop.request import Request
from engine.scheduling.adapters import Adapter
from engine.server.api import limits
from engine.server.api.bodies import (
    Body,
    ChatBody,
    CompletionBody,
    DetokenizeBody,
    Message,
    Sampling,
    TokenizeBody,
    Tool,
)
from engine.text.tokenizer import text_of
from engine.text.tools import Offer

_COMPLETION_TOKENS = 16
_CHAT_ONLY = ("messages", "tools", "add_generation_prompt", "continue_final_message", "chat_template_kwargs")
_TOKEN_ID = re.compile(r"[0-9]{1,10}")


class Translator:
    def __init__(
        self,
        engine: Engine,
        chat_template: str | None,
        max_choices: int,
        call_form: str | None = None,
        reasoning_form: str | None = None,
    ) -> None:
        assert engine.tokenizer is not None
        self.tokenizer = engine.tokenizer
        self._intake, self._context = engine.intake, engine.limits.max_model_len
        self._defaults, self._max_choices = engine.generation.defaults, max_choices
        self._template = chat_template
        self._vocab_size = engine.limits.vocab_size
        self._chat = Chat(engine.intake, self.tokenizer, chat_template, call_form, reasoning_form)
        if chat_template is not None:
            self._check_template()

    def completion(self, body: CompletionBody, adapter: Adapter | None = None) -> list[Request]:
        several = isinstance(body.prompt, list) and len(body.prompt) > 0 and not isinstance(body.prompt[0], int)
        prompts = cast(Sequence[str | list[int]], body.prompt if several else [body.prompt])
        options: dict[str, Any] = {"logprobs": body.logprobs}
        if body.echo and body.logprobs is not None:
            options["prompt_logprobs"] = max(body.logprobs, body.prompt_logprobs or 0)
        params = self._params(body, len(prompts), _COMPLETION_TOKENS, options)
        requests, tokens = [], 0
        for index, prompt in enumerate(prompts):
            try:
                fields = {
                    "prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt,
                    "cache_salt": body.cache_salt,
                }
                request = self._intake.prepare(
                    fields, params, add_special_tokens=body.add_special_tokens, adapter=adapter
                )
                requests.append(self._checked(request, body, body.max_tokens))
            except RequestError as error:
                raise error.about(f"Prompt {index}") if several else error from None
            limits.check_prompt_tokens(tokens := tokens + body.n * len(request.prompt_token_ids))
        if body.echo:
            echoed = Counter(token for request in requests for token in request.prompt_token_ids)
            limits.check_spelling(self.tokenizer, Counter({k: count * body.n for k, count in echoed.items()}), "echo")
        name = "logprobs" if body.prompt_logprobs is None else "prompt_logprobs"
        return self._within_score_limit(requests, body, body.max_tokens, name)

    def chat(self, body: ChatBody, adapter: Adapter | None = None) -> list[Request]:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        options: dict[str, Any] = {"logprobs": body.top_logprobs if body.logprobs else None}
        names, asked = {"prompt": "messages"}, body.max_tokens
        if body.max_completion_tokens is not None:
            names["max_tokens"] = "max_completion_tokens"
            asked = options["max_tokens"] = check.integer("max_completion_tokens", body.max_completion_tokens, 0)
        with _known_as(names):
            params = self._params(body, 1, None, options)
            request = self._chat.prepare(
                self._messages(body.messages),
                params,
                _offer(body.tools, body.tool_choice, parallel=body.parallel_tool_calls),
                self._template_variables(body),
                cache_salt=body.cache_salt,
                adapter=adapter,
                add_special_tokens=body.add_special_tokens,
                add_generation_prompt=body.add_generation_prompt,
                continue_final_message=body.continue_final_message,
            )
            limits.check_prompt_tokens(body.n * len(request.prompt_token_ids))
            name = "top_logprobs" if body.prompt_logprobs is None else "prompt_logprobs"
            return self._within_score_limit([self._checked(request, body, asked)], body, asked, name)

    def tokenize(self, body: TokenizeBody) -> dict[str, Any]:
        if body.messages is not None and body.prompt is None:
            text, _ = self._chat.render(
                self._messages(body.messages),
                _offer(body.tools),
                body.chat_template_kwargs,
                add_generation_prompt=body.add_generation_prompt,
                continue_final_message=body.continue_final_message,
            )
        elif body.prompt is not None and body.model_fields_set.isdisjoint(_CHAT_ONLY):
            text = body.prompt
        else:
            raise RequestError("Send either prompt, or messages with the fields of a chat.", "prompt")
        special = body.messages is None if body.add_special_tokens is None else body.add_special_tokens
        tokens = self.tokenizer.encode(text, add_special_tokens=special)
        names = self.tokenizer.wrapped.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        return {
            "count": len(tokens),
            "max_model_len": self._intake.longest_cached,
            "tokens": tokens,
            "token_strs": names,
        }

    def detokenize(self, body: DetokenizeBody) -> dict[str, Any]:
        for token in (min(body.tokens, default=0), max(body.tokens, default=0)):
            check.integer("tokens", token, 0, self._vocab_size - 1)
        if len(body.tokens) > (most := self.tokenizer.limit.tokens):
            raise RequestError(f"There are {len(body.tokens)} tokens, and the limit is {most}. Send fewer.", "tokens")
        limits.check_spelling(self.tokenizer, Counter(body.tokens), "tokens")
        return {"prompt": self.tokenizer.decode(body.tokens)}

    def _params(self, body: Body, prompts: int, max_tokens: int | None, options: Mapping[str, Any]) -> SamplingParams:
        if prompts * body.n > self._max_choices:
            raise RequestError(
                f"The request asks for {prompts * body.n} choices (prompts times n), and the limit is "
                f"{self._max_choices}. Split it.",
                "n" if body.n > 1 else "prompt",
            )
        if body.stream and body.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed. Leave out one of the two.", "prompt_logprobs")
        given = {name: getattr(body, name) for name in body.model_fields_set & Sampling.model_fields.keys()}
        if body.logit_bias:
            given["logit_bias"] = {_token_id(token): bias for token, bias in body.logit_bias.items()}
        given["structured_outputs"] = _structure(body)
        params = SamplingParams(**{"max_tokens": max_tokens, **self._defaults, **given, **options})
        limits.check_entries(params, prompts)
        return params

    def _within_score_limit(self, requests: list[Request], body: Body, asked: int | None, name: str) -> list[Request]:
        if most := limits.tokens_within_scores(requests, name, streamed=body.stream, asked=asked is not None):
            for request in requests:
                sequence = request.completions[0].sequence
                own = sequence.max_length - sequence.prompt_length
                request.params = replace(request.params, max_tokens=max(request.params.min_tokens, min(most, own)))
                self._intake.rewind(request)
        return requests

    def _checked(self, request: Request, body: Body, asked: int | None) -> Request:
        """`asked` is the client's own limit of output tokens."""
        # A grammar is refused only when it is compiled, and then under the name of the field that brought it.
        if request.constraint and request.constraint.parameter != "tools" and not body.structured_outputs:
            request.constraint.parameter = "response_format"
        # The engine would cut the output short at the end of the context, where OpenAI refuses.
        if (length := len(request.prompt_token_ids)) + (asked or 0) > self._context:
            raise ContextLengthError(
                f"The model's maximum context length is {self._context} tokens, and the prompt has {length}. "
                f"Shorten it, or ask for at most {self._context - length} tokens.",
                "max_tokens",
            )
        return request

    def _messages(self, given: list[Message]) -> list[dict[str, Any]]:
        messages = [self._message(message) for message in given]
        size = sum(len(str(value)) for message in messages for key, value in message.items() if key != "role")
        if size > (most := self.tokenizer.limit.characters):
            raise ContextLengthError(f"The messages have {size} characters, and the limit is {most}.", "messages")
        return messages

    def _template_variables(self, body: ChatBody) -> dict[str, Any]:
        given, effort, words = body.chat_template_kwargs, body.reasoning_effort, self._chat.template_words
        if effort is None:
            return given
        if "reasoning_effort" not in words:
            # A mere switch is off, or on at OpenAI's default. With none, a model always thinks or never does.
            possible = ["none", "medium"] if "enable_thinking" in words else [] if "think" in words else ["none"]
            if effort not in possible:
                others = "".join(f', or send "{value}"' for value in possible)
                message = f'This model\'s chat template cannot apply the reasoning_effort "{effort}". Leave it out'
                raise RequestError(f"{message}{others}.", "reasoning_effort")
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        for name, value in implied.items():
            if given.get(name, value) != value:
                message = f"reasoning_effort contradicts {name} in chat_template_kwargs. Leave out one of the two."
                raise RequestError(message, "reasoning_effort")
        return given | implied

    def _message(self, message: Message) -> dict[str, Any]:
        fields = message.model_dump(exclude_none=True)
        if message.role == "developer" and "developer" not in self._chat.template_words:
            fields["role"] = "system"
        return fields | {"content": text_of(fields.get("content"))}

    def _check_template(self) -> None:
        """It is free to refuse this conversation, but it must compile."""
        try:
            self.tokenizer.render_chat([{"role": "user", "content": "Hello"}], self._template)
        except RequestError as error:
            if isinstance(cause := error.__context__, TemplateSyntaxError):
                raise ConfigError(f"--chat-template is not valid Jinja, on line {cause.lineno}: {cause}") from None


def _offer(tools: list[Tool] | None, choice: object = "auto", *, parallel: bool = True) -> Offer:
    return Offer.of([tool.model_dump(exclude_none=True) for tool in tools or ()], choice, parallel=parallel)


def _structure(body: Body) -> StructuredOutputsParams | None:
    form = body.response_format
    if form and (form.type == "json_schema") != bool(form.json_schema):
        raise RequestError('The type "json_schema" and the field json_schema go together.', "response_format")
    if form is None or form.type == "text":
        given = {name: value for name, value in (body.structured_outputs or {}).items() if value is not None}
        return StructuredOutputsParams(**given) if given else None
    if body.structured_outputs:
        raise RequestError("Send only one of response_format and structured_outputs.", "response_format")
    with _known_as({"structured_outputs": "response_format"}):
        return StructuredOutputsParams(json=form.json_schema.definition if form.json_schema else {"type": "object"})


def _token_id(key: str) -> int:
    if not _TOKEN_ID.fullmatch(key):
        check.refuse("logit_bias", "keyed by token ids", key)
    return int(key)


@contextmanager
def _known_as(names: Mapping[str, str]) -> Iterator[None]:
    """Name a refused parameter as the client did."""
    try:
        yield
    except RequestError as error:
        error.parameter = names.get(error.parameter or "", error.parameter)
        raise
