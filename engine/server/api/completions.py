"""OpenAI's completions API, and what its chat API has in common with it."""

import time
import uuid
from abc import abstractmethod
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Annotated, Any, ClassVar, Literal, cast

from pydantic import Field

from engine.common.sampling_params import MAX_STOP_STRINGS
from engine.errors import RequestError
from engine.loop.request import Request
from engine.loop.stream import Piece, Usage
from engine.server.api import limits, logprobs
from engine.server.api.bodies import Body
from engine.server.api.errors import ApiError
from engine.server.api.fields import Choices, Entries, Items, Object
from engine.server.api.logprobs import Offsets
from engine.server.api.models import Models
from engine.server.api.replies import Reply, encode, event
from engine.server.config import MAX_N, MAX_TOP_LOGPROBS
from engine.text.events import Text, text_of
from engine.text.tokenizer import Tokenizer

TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]


class StreamOptions(Object):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Object):
    name: str | None = None
    description: str | None = None
    strict: bool = True
    """The schema holds either way."""
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(Object):
    lacking: ClassVar = {"schema": (), "format": (), "grammar": ()}
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class ChoicesBody(Body):
    own_names: ClassVar = {"structured_outputs": "response_format"}
    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    max_tokens: int | None = None
    stop: str | Annotated[Items[str], Field(max_length=MAX_STOP_STRINGS)] | None = None
    prompt_logprobs: TopCount | None = None
    response_format: ResponseFormat = ResponseFormat(type="text")
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    # A client's own labels, which change no answer at OpenAI either.
    user: str | None = None
    metadata: Entries | None = None

    def form(self) -> Mapping[str, Any] | None:
        kind, schema = self.response_format.type, self.response_format.json_schema
        if (kind == "json_schema") != bool(schema):
            raise RequestError('The type "json_schema" and the field json_schema go together.', "response_format")
        return schema.definition if schema else None if kind == "text" else {"type": "object"}

    def params(self) -> dict[str, Any]:
        if self.stream and self.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed. Leave out one of the two.", "prompt_logprobs")
        return super().params()


class CompletionBody(ChoicesBody):
    usual_length: ClassVar = 16
    prompt: str | Items[int] | Choices[str] | Choices[Items[int]]
    echo: bool = False
    logprobs: TopCount | None = None

    def prompts(self) -> Sequence[str | list[int]]:
        several = isinstance(self.prompt, list) and len(self.prompt) > 0 and not isinstance(self.prompt[0], int)
        return cast(Sequence[str | list[int]], self.prompt if several else [self.prompt])

    def params(self) -> dict[str, Any]:
        if self.echo and self.logprobs is not None:
            return super().params() | {"prompt_logprobs": max(self.logprobs, self.prompt_logprobs or 0)}
        return super().params()

    def reply(self, requests: list[Request], models: Models) -> Reply:
        if self.echo:
            echoed = Counter(token for request in requests for token in request.prompt_token_ids)
            limits.check_spelling(models.tokenizer, echoed, "echo", times=self.n)
        return CompletionReply(self, requests, models.tokenizer)

    def names(self) -> Mapping[str, str]:
        return {**super().names(), **({"prompt_logprobs": "logprobs"} if self.prompt_logprobs is None else {})}


class ChoicesReply(Reply):
    """A whole choice is written as a stream's single piece, so the two cannot differ."""

    id_prefix: ClassVar[str]
    objects: ClassVar[tuple[str, str]]
    """Of a whole reply, and of a chunk."""

    def __init__(self, body: ChoicesBody, requests: list[Request], tokenizer: Tokenizer) -> None:
        super().__init__(requests, streamed=body.stream)
        self._tokenizer, self._options = tokenizer, body.stream_options
        self._prompt_top, self._with_ids = body.prompt_logprobs, body.return_token_ids
        head = {"id": f"{self.id_prefix}-{uuid.uuid4().hex}", "object": self.objects[body.stream]}
        self._head = encode(head | {"created": int(time.time()), "model": body.model}).removesuffix("}")

    def whole(self, pieces: Sequence[Piece], usage: Usage) -> bytes:
        choices = map(self._choice, sorted(pieces, key=lambda piece: piece.choice))
        return self._document(choices, usage=_usage(usage), **self._prompt_ids()).encode()

    def events(self, pieces: Sequence[Piece]) -> bytes:
        return b"".join([self._chunk(self._choice(piece), piece.usage) for piece in pieces])

    def closing(self, usage: Usage) -> bytes:
        last = f"data: {self._document([], usage=_usage(usage))}\n\n" if self._options.include_usage else ""
        return f"{last}data: [DONE]\n\n".encode()

    def failure(self, error: ApiError) -> bytes:
        return event(error.body())

    def _chunk(self, choice: Mapping[str, Any], usage: Usage, **more: Any) -> bytes:
        if self._options.continuous_usage_stats or self._options.include_usage:
            more["usage"] = _usage(usage) if self._options.continuous_usage_stats else None
        return f"data: {self._document([choice], **more)}\n\n".encode()

    def _document(self, choices: Iterable[Mapping[str, Any]], **more: Any) -> str:
        """Encoded in parts: the head once for all chunks, and a choice at a time, as no other thread runs meanwhile."""
        rest = f",{encode(more)[1:]}" if more else "}"
        return f'{self._head},"choices":[{",".join(map(encode, choices))}]{rest}'

    def _choice(self, piece: Piece) -> dict[str, Any]:
        request, end = piece.request, piece.end
        choice = {"index": piece.choice, "finish_reason": end and end.reason, **self._content(piece)}
        if end:
            choice["stop_reason"] = end.stop
        if self._with_ids:
            choice["token_ids"] = piece.tokens
        if self._prompt_top is not None:
            scores = logprobs.for_prompt(request.prompt_token_ids, request.prompt_logprobs, self._prompt_top)
            choice["prompt_logprobs"] = scores
        return choice

    def _prompt_ids(self) -> dict[str, Any]:
        """Where they stand beside the choices."""
        return {}

    @abstractmethod
    def _content(self, piece: Piece) -> dict[str, Any]:
        """The fields of a choice that differ between the two APIs."""


class CompletionReply(ChoicesReply):
    id_prefix, objects = "cmpl", ("text_completion", "text_completion")

    def __init__(self, body: CompletionBody, requests: list[Request], tokenizer: Tokenizer) -> None:
        super().__init__(body, requests, tokenizer)
        self._top = body.logprobs
        self._offsets: dict[int, Offsets] = {}
        self._echoes = {each: each.prompt or tokenizer.decode(each.prompt_token_ids) for each in requests if body.echo}

    def _content(self, piece: Piece) -> dict[str, Any]:
        request = piece.request
        echo = self._echoes.get(request) if piece.is_first else None
        text = (echo or "") + text_of(piece.events, Text)
        ids = {"prompt_token_ids": request.prompt_token_ids} if self._with_ids and piece.is_first else {}
        return {"text": text, "logprobs": None if self._top is None else self._scores(piece, echo, self._top), **ids}

    def _scores(self, piece: Piece, echo: str | None, top: int) -> dict[str, Any]:
        request = piece.request
        if piece.is_first:
            skipping = request.params.skip_special_tokens
            self._offsets[piece.choice] = Offsets(self._tokenizer, skip_special_tokens=skipping)
        prompt, scores = ([], []) if echo is None else (request.prompt_token_ids, request.prompt_logprobs)
        offsets = [] if echo is None else list(self._offsets[piece.choice].of_prompt(prompt, echo))
        offsets += self._offsets[piece.choice].of_output(piece.tokens)
        tokens, entries = [*prompt, *piece.tokens], [*scores, *piece.logprobs]
        return logprobs.for_completion(self._tokenizer, tokens, entries, offsets, top)


def _usage(usage: Usage) -> dict[str, Any]:
    return {
        "prompt_tokens": usage.prompt,
        "completion_tokens": usage.output,
        "total_tokens": usage.prompt + usage.output,
        "prompt_tokens_details": {"cached_tokens": usage.cached},
        "completion_tokens_details": {"reasoning_tokens": usage.reasoning},
    }
