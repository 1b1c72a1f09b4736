"""Replies, whole and streamed. A whole one is a stream's single piece, so the two cannot differ."""

import json
import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from engine.common.outputs import Logprobs
from engine.loop.request import Completion, Request
from engine.server.api import logprobs
from engine.server.api.bodies import Body, ChatBody, CompletionBody
from engine.server.api.logprobs import Offsets, Vocabulary
from engine.text.reply_parsers import CallPiece, ReplyParser

END_OF_STREAM = b"data: [DONE]\n\n"

_encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class Progress(NamedTuple):
    """How far a completion had come after some step. Its lists may be read up to `tokens` from any thread."""

    text: str = ""
    tokens: int = 0
    finish_reason: str | None = None

    @classmethod
    def of(cls, completion: Completion) -> "Progress":
        return cls(completion.text, len(completion.tokens), completion.finish_reason)


class _Piece(NamedTuple):
    text: str
    tokens: list[int]
    logprobs: list[Logprobs]
    is_first: bool
    finish_reason: str | None


def event(payload: object) -> bytes:
    return f"data: {_encode(payload)}\n\n".encode()


class Reply(ABC):
    id_prefix: ClassVar[str]
    whole_object: ClassVar[str]
    chunk_object: ClassVar[str]

    def __init__(self, body: Body, requests: list[Request], vocabulary: Vocabulary) -> None:
        self.requests, self.streamed = requests, body.stream
        self.choices = [completion for request in requests for completion in request.completions]
        self._vocabulary = vocabulary
        self._prompt_top, self._include_usage = body.prompt_logprobs, body.stream_options.include_usage
        self._sent: dict[int, Progress] = {}
        self._head = {
            "id": f"{self.id_prefix}-{uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": body.model,
        }

    def scores_due(self, news: Mapping[int, Progress]) -> int:
        """How many tokens' log-probabilities this progress holds, which is what makes a reply costly to write."""
        due = 0
        for index, progress in news.items():
            completion, sent = self.choices[index], self._sent.get(index)
            due += 0 if sent else len(completion.request.prompt_logprobs)
            due += progress.tokens - (sent.tokens if sent else 0) if completion.logprobs else 0
        return due

    def whole(self, news: Mapping[int, Progress]) -> bytes:
        # A choice at a time, since no other thread runs while the encoder does.
        choices = (_encode(self._choice(index, news[index])) for index in sorted(news))
        head = _encode(self._head | {"usage": self.usage()}).removesuffix("}")
        return f'{head},"choices":[{",".join(choices)}]}}'.encode()

    def opening(self) -> bytes:
        return b""

    def events(self, news: Mapping[int, Progress]) -> bytes:
        """What these choices have gained since they were last sent."""
        return b"".join(self._chunk(self._choice(index, progress)) for index, progress in news.items())

    def closing(self) -> bytes:
        usage = event(self._head | {"choices": [], "usage": self.usage()}) if self._include_usage else b""
        return usage + END_OF_STREAM

    def usage(self) -> dict[str, Any]:
        prompt = sum(len(request.prompt_token_ids) for request in self.requests)
        output = sum(len(completion.tokens) for completion in self.choices)
        cached = sum(request.completions[0].sequence.cached_tokens or 0 for request in self.requests)
        return {
            "prompt_tokens": prompt,
            "completion_tokens": output,
            "total_tokens": prompt + output,
            "prompt_tokens_details": {"cached_tokens": cached},
        }

    def _chunk(self, choice: Mapping[str, Any]) -> bytes:
        return event(self._head | {"choices": [choice]} | ({"usage": None} if self._include_usage else {}))

    def _choice(self, index: int, now: Progress) -> dict[str, Any]:
        completion, before = self.choices[index], self._sent.get(index, Progress())
        new = slice(before.tokens, now.tokens)
        piece = _Piece(
            now.text[len(before.text) :],
            completion.tokens[new],
            completion.logprobs[new],
            index not in self._sent,
            now.finish_reason,
        )
        self._sent[index] = now
        choice = {"index": index, "finish_reason": now.finish_reason, **self._content(index, piece)}
        if now.finish_reason:
            choice["stop_reason"] = completion.stop_reason
        if self._prompt_top is not None:
            request = completion.request
            scores = logprobs.for_prompt(request.prompt_token_ids, request.prompt_logprobs, self._prompt_top)
            choice["prompt_logprobs"] = scores
        return choice

    @abstractmethod
    def _content(self, index: int, piece: _Piece) -> dict[str, Any]:
        """The fields of a choice that differ between the two APIs."""


class CompletionReply(Reply):
    id_prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, body: CompletionBody, requests: list[Request], vocabulary: Vocabulary) -> None:
        super().__init__(body, requests, vocabulary)
        self._top = body.logprobs
        self._offsets: dict[int, Offsets] = {}
        decode = vocabulary.tokenizer.decode
        self._echoes = {each: each.prompt or decode(each.prompt_token_ids) for each in requests if body.echo}

    def _content(self, index: int, piece: _Piece) -> dict[str, Any]:
        request = self.choices[index].request
        echo = self._echoes.get(request) if piece.is_first else None
        text = (echo or "") + piece.text
        if self._top is None:
            return {"text": text, "logprobs": None}
        if piece.is_first:
            self._offsets[index] = Offsets(self._vocabulary, skip_special_tokens=request.params.skip_special_tokens)
        prompt, scores = ([], []) if echo is None else (request.prompt_token_ids, request.prompt_logprobs)
        offsets = [] if echo is None else self._offsets[index].of_prompt(prompt, echo)
        offsets += self._offsets[index].of_output(piece.tokens)
        tokens, entries = [*prompt, *piece.tokens], [*scores, *piece.logprobs]
        return {
            "text": text,
            "logprobs": logprobs.for_completion(self._vocabulary, tokens, entries, offsets, self._top),
        }


class ChatReply(Reply):
    id_prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"

    def __init__(self, body: ChatBody, requests: list[Request], vocabulary: Vocabulary) -> None:
        super().__init__(body, requests, vocabulary)
        self._top = body.top_logprobs if body.logprobs else None
        self._parsers = [(choice.request.parser or ReplyParser)() for choice in self.choices]

    def opening(self) -> bytes:
        start = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        return b"".join(self._chunk({"index": index, **start}) for index in range(len(self.choices)))

    def _content(self, index: int, piece: _Piece) -> dict[str, Any]:
        scores = None
        if self._top is not None:
            scores = logprobs.for_chat(self._vocabulary, piece.tokens, piece.logprobs, self._top)
        parser = self._parsers[index]
        delta = parser.read(piece.text, last=piece.finish_reason is not None)
        message: dict[str, Any] = {"content": delta.content}
        if delta.reasoning:
            # Clients know it by one name or the other.
            message |= {"reasoning": delta.reasoning, "reasoning_content": delta.reasoning}
        if delta.calls:
            message |= {"content": delta.content or None, "tool_calls": list(map(self._call, delta.calls))}
        rest = {"logprobs": scores, "finish_reason": piece.finish_reason and parser.finish_reason(piece.finish_reason)}
        if self.streamed:
            return {"delta": message, **rest}
        return {"message": {"role": "assistant", **message, "refusal": None}, **rest}

    def _call(self, piece: CallPiece) -> dict[str, Any]:
        call: dict[str, Any] = {"function": {"arguments": piece.arguments}}
        if piece.id:
            call = {"id": piece.id, "type": "function", "function": {"name": piece.name, **call["function"]}}
        return {"index": piece.index, **call} if self.streamed else call
