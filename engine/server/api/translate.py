"""From the bytes of a body to what will answer it. Any thread may call these, and none belongs on the event loop."""

import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any, cast

from jinja2 import TemplateSyntaxError

from engine.common.sampling_params import SamplingParams, check
from engine.errors import ConfigError, ContextLengthError, RequestError
from engine.loop.core import Engine
from engine.loop.request import Request
from engine.server.api import limits
from engine.server.api.bodies import Body, Conversation, DetokenizeBody
from engine.server.api.chat import ChatBody, TokenizeBody
from engine.server.api.completions import CompletionBody, CompletionReply
from engine.server.api.fields import parse
from engine.server.api.logprobs import Vocabulary
from engine.server.api.messages import CountBody, MessagesBody
from engine.server.api.models import Models
from engine.server.api.replies import Reply
from engine.server.api.responses import ResponsesBody
from engine.server.config import ServerConfig
from engine.text.chat import Chat, ChatPrompt

_COMPLETION_TOKENS = 16


class Translator:
    def __init__(self, engine: Engine, config: ServerConfig, max_choices: int) -> None:
        self.models, self._tokenizer, self._max_choices = Models(engine, config), engine.need_tokenizer(), max_choices
        self._intake, self._limits, self._defaults = engine.intake, engine.limits, engine.generation.defaults
        self._vocabulary = Vocabulary(self._tokenizer)
        self._chat = Chat(self._tokenizer, config.chat_template, config.tool_call_parser, config.reasoning_parser)
        try:  # It is free to refuse this conversation, but it must compile.
            self._tokenizer.render_chat([{"role": "user", "content": "Hello"}], config.chat_template)
        except RequestError as error:
            if config.chat_template and isinstance(cause := error.__context__, TemplateSyntaxError):
                raise ConfigError(f"--chat-template is not valid Jinja, on line {cause.lineno}: {cause}") from None

    def completion(self, raw: bytes) -> Reply:
        body = parse(CompletionBody, raw)
        several = isinstance(body.prompt, list) and len(body.prompt) > 0 and not isinstance(body.prompt[0], int)
        prompts = cast(Sequence[str | list[int]], body.prompt if several else [body.prompt])
        adapter, requests, tokens = self.models.require(body.model), [], 0
        with _known_as(body.names()):
            params = self._params(body.params(), len(prompts), _COMPLETION_TOKENS)
            for index, prompt in enumerate(prompts):
                given = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
                try:
                    request = self._intake.prepare(
                        {**given, "cache_salt": body.cache_salt},
                        params,
                        add_special_tokens=body.add_special_tokens,
                        adapter=adapter,
                    )
                    self._check_room(request, body.max_tokens)
                except RequestError as error:
                    raise error.about(f"Prompt {index}") if several else error from None
                requests.append(request)
                limits.check_prompt_tokens(tokens := tokens + body.n * len(request.prompt_token_ids))
            if body.echo:
                echoed = Counter(token for request in requests for token in request.prompt_token_ids)
                limits.check_spelling(self._tokenizer, echoed, "echo", times=body.n)
            self._finish(requests, body, body.max_tokens)
        return CompletionReply(body, requests, self._vocabulary)

    def chat(self, kind: type[ChatBody | ResponsesBody | MessagesBody], raw: bytes) -> Reply:
        body = parse(kind, raw)
        adapter = self.models.require(body.model)
        with _known_as(body.names()):
            given = body.params()
            prompt, asked = self._prompt(body.conversation(), self._params(given, 1, None)), given.get("max_tokens")
            room = self._intake.longest_cached - len(prompt.tokens)
            # Anthropic's clients must name a length, and by default name one beyond many a model's context.
            if isinstance(body, MessagesBody) and body.max_tokens > room:
                prompt, asked = prompt._replace(params=replace(prompt.params, max_tokens=None)), None
            request = self._intake.prepare_chat(prompt, cache_salt=body.cache_salt, adapter=adapter)
            self._check_room(request, asked)
            limits.check_prompt_tokens(prompt.params.n * len(request.prompt_token_ids))
            self._finish([request], body, asked)
        return body.reply(request, self._vocabulary)

    def count_tokens(self, raw: bytes) -> bytes:
        body = parse(CountBody, raw)
        self.models.require(body.model)
        with _known_as(body.names()):
            prompt = self._prompt(body.conversation(), self._params(body.params(), 1, None))
        return json.dumps({"input_tokens": len(prompt.tokens)}).encode()

    def tokenize(self, raw: bytes) -> bytes:
        body = parse(TokenizeBody, raw)
        self.models.require(body.model)
        if isinstance(content := body.content(), str):
            tokens = self._tokenizer.encode(content, add_special_tokens=body.add_special_tokens is not False)
        else:
            messages, variables = self._for_template(content)
            offer, options = content.offer, content.options
            text, tokens = self._chat.render(messages, offer, variables, as_list=offer.forced, **options)
            tokens = self._tokenizer.encode(text) if content.add_special_tokens else tokens
        names = self._tokenizer.wrapped.convert_ids_to_tokens(tokens) if body.return_token_strs else None
        answer = {"count": len(tokens), "max_model_len": self._intake.longest_cached}
        return json.dumps(answer | {"tokens": tokens, "token_strs": names}).encode()

    def detokenize(self, raw: bytes) -> bytes:
        body = parse(DetokenizeBody, raw)
        self.models.require(body.model)
        for token in (min(body.tokens, default=0), max(body.tokens, default=0)):
            check.integer("tokens", token, 0, self._limits.vocab_size - 1)
        if len(body.tokens) > (most := self._tokenizer.limit.tokens):
            raise RequestError(f"There are {len(body.tokens)} tokens, and the limit is {most}. Send fewer.", "tokens")
        limits.check_spelling(self._tokenizer, Counter(body.tokens), "tokens")
        return json.dumps({"prompt": self._tokenizer.decode(body.tokens)}).encode()

    def _params(self, given: Mapping[str, Any], prompts: int, max_tokens: int | None) -> SamplingParams:
        params = SamplingParams(**{"max_tokens": max_tokens, **self._defaults, **given})
        if prompts * params.n > self._max_choices:
            raise RequestError(
                f"The request asks for {prompts * params.n} choices (prompts times n), and the limit is "
                f"{self._max_choices}. Split it.",
                "n" if params.n > 1 else "prompt",
            )
        limits.check_entries(params, prompts)
        return params

    def _prompt(self, given: Conversation, params: SamplingParams) -> ChatPrompt:
        (messages, variables), special = self._for_template(given), given.add_special_tokens
        return self._chat.prompt(messages, params, given.offer, variables, add_special_tokens=special, **given.options)

    def _for_template(self, given: Conversation) -> tuple[list[dict[str, Any]], dict[str, Any]]:
        """Its messages and variables."""
        size = sum(len(str(value)) for message in given.messages for key, value in message.items() if key != "role")
        if size > (most := self._tokenizer.limit.characters):
            raise ContextLengthError(f"The messages have {size} characters, and the limit is {most}.", "messages")
        roles = {} if "developer" in self._chat.template_words else {"developer": "system"}
        messages = [message | {"role": roles.get(message["role"], message["role"])} for message in given.messages]
        return messages, {**given.hints, **given.variables, **self._effort_variables(given)}

    def _effort_variables(self, given: Conversation) -> dict[str, Any]:
        effort, words = given.effort, self._chat.template_words
        if effort is None:
            return {}
        if "reasoning_effort" not in words:
            # A mere switch is off, or on at OpenAI's default. With none, a model always thinks or never does.
            possible = ["none", "medium"] if "enable_thinking" in words else [] if "think" in words else ["none"]
            if effort not in possible:
                others = "".join(f', or send "{value}"' for value in possible)
                message = f'This model\'s chat template cannot apply the reasoning effort "{effort}". Leave it out'
                raise RequestError(f"{message}{others}.", "reasoning_effort")
        implied = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
        for name, value in implied.items():
            if given.variables.get(name, value) != value:
                message = f"The reasoning effort contradicts {name} in chat_template_kwargs. Leave out one of the two."
                raise RequestError(message, "reasoning_effort")
        return implied

    def _check_room(self, request: Request, asked: int | None) -> None:
        """The engine would cut the output short at the end of the context, where OpenAI refuses."""
        if (length := len(request.prompt_token_ids)) + (asked or 0) > (context := self._limits.max_model_len):
            raise ContextLengthError(
                f"The model's maximum context length is {context} tokens, and the prompt has {length}. "
                f"Shorten it, or ask for at most {context - length} tokens.",
                "max_tokens",
            )

    def _finish(self, requests: list[Request], body: Body, asked: int | None) -> None:
        """`asked` is the client's own limit of output tokens."""
        most = limits.tokens_within_scores(requests, streamed=body.stream, asked=asked is not None)
        for request in requests:
            # A grammar is refused only when it is compiled, and then under the name of the field that brought it.
            if constraint := request.constraint:
                constraint.parameter = body.names().get(constraint.parameter, constraint.parameter)
            sequence = request.completions[0].sequence
            if most and most < sequence.max_length - sequence.prompt_length:
                request.params = replace(request.params, max_tokens=most)
                self._intake.rewind(request)


@contextmanager
def _known_as(names: Mapping[str, str]) -> Iterator[None]:
    """Name a refused parameter as the client did."""
    try:
        yield
    except RequestError as error:
        error.parameter = names.get(error.parameter or "", error.parameter)
        raise
