"""What comes back from the engine, to `LLM`, `AsyncLLM`, the server and a batch alike."""

import asyncio
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from engine.common.outputs import CompletionOutput, Logprobs, RequestOutput
from engine.loop.request import Completion, Request
from engine.text.events import Event, collect

Observer = Callable[[Request, bool], None]
"""Between steps, on their thread: a request has advanced, and whether it has ended."""


class Usage(NamedTuple):
    """Counts of tokens. The cached ones are among the prompt's, and those of the reasoning among the output's."""

    prompt: int
    cached: int
    output: int
    reasoning: int


class End(NamedTuple):
    reason: str
    stop: str | int | None


class Piece(NamedTuple):
    """What one choice has gained. Completion j of a call's request i is its choice i * n + j."""

    choice: int
    request: Request
    is_first: bool
    events: list[Event]
    tokens: list[int]
    logprobs: list[Logprobs]
    usage: Usage
    """Of this choice, so far."""
    end: End | None


class _Mark(NamedTuple):
    """How far a completion had come after some step. Its lists only grow, so any thread may read them up to here."""

    events: int = 0
    tokens: int = 0
    reasoning: int = 0
    text: str = ""
    end: End | None = None


_START = _Mark()


class Stream:
    """The replies to one call's requests. One that is not `live` gives each choice whole, in a single piece.

    Only a choice's latest mark is kept, so a slow reader gets longer pieces and holds up nobody.
    """

    def __init__(self, requests: list[Request], *, live: bool, observer: Observer | None) -> None:
        self.requests, self._live, self._observer = requests, live, observer
        self.unfinished = sum(request.params.n for request in requests)
        """Choices whose end has not been taken."""
        self.failure: BaseException | None = None
        self._places = {request: place for place, request in enumerate(requests)}
        self._news: dict[Request, list[_Mark]] = {}
        self._taken = {request: [_START] * request.params.n for request in requests}
        self._given: dict[Request, list[_Mark]] = {}
        self._loop: asyncio.AbstractEventLoop | None = None
        self._awake = asyncio.Event()

    def hear(self, request: Request, finished: bool) -> None:
        if self._observer:
            self._observer(request, finished)
        if self._live or finished:
            self._news[request] = list(map(_mark, request.completions))

    def has_news(self) -> bool:
        return bool(self._news)

    def take(self) -> list[Piece]:
        pieces = []
        for request in list(self._news):
            taken, first = self._taken[request], self._places[request] * request.params.n
            for index, now in enumerate(self._news.pop(request)):
                if (before := taken[index]).end or not (now.end or now.tokens > before.tokens):
                    continue
                taken[index], each, new = now, request.completions[index], slice(before.tokens, now.tokens)
                self.unfinished -= now.end is not None
                gains = each.parser.events[before.events : now.events], each.tokens[new], each.logprobs[new]
                usage = Usage(len(request.prompt_token_ids), _cached(request), now.tokens, now.reasoning)
                pieces.append(Piece(first + index, request, before is _START, *gains, usage, now.end))
        return pieces

    async def read(self) -> list[Piece]:
        """Wait for at least one piece."""
        self._loop = self._loop or asyncio.get_running_loop()
        while not (self._news and (pieces := self.take())):
            if self.failure:
                raise self.failure
            await self._awake.wait()
            self._awake.clear()
        return pieces

    def usage(self) -> Usage:
        """Of all that was taken. Each prompt counts once, whatever its n."""
        marks = [mark for each in self._taken.values() for mark in each]
        prompt, cached = sum(len(each.prompt_token_ids) for each in self.requests), sum(map(_cached, self.requests))
        return Usage(prompt, cached, sum(mark.tokens for mark in marks), sum(mark.reasoning for mark in marks))

    def result(self, request: Request, *, delta: bool = False) -> RequestOutput:
        """All that was taken of this request, collected. A `delta` leaves out what the last result had."""
        marks = self._taken[request][:]
        starts, self._given[request] = (delta and self._given.get(request)) or [_START] * len(marks), marks
        return RequestOutput(
            request_id=request.id,
            prompt=request.prompt,
            prompt_token_ids=request.prompt_token_ids,
            prompt_logprobs=None if request.params.prompt_logprobs is None else request.prompt_logprobs[:],
            outputs=list(map(_output, request.completions, starts, marks)),
            finished=all(mark.end for mark in marks),
            num_cached_tokens=_cached(request),
            error=request.error,
            index=self._places[request],
        )


def _mark(each: Completion) -> _Mark:
    end = End(each.finish_reason, each.stop_reason) if each.finish_reason else None
    return _Mark(len(each.parser.events), len(each.tokens), each.reasoning_tokens, each.parser.text, end)


def _cached(request: Request) -> int:
    return request.completions[0].sequence.cached_tokens or 0


def _output(each: Completion, start: _Mark, mark: _Mark) -> CompletionOutput:
    tokens, text = each.tokens[start.tokens : mark.tokens], mark.text[len(start.text) :]
    output = CompletionOutput(each.sequence.index, text, tokens, None, None, *mark.end or (None, None))
    if each.request.params.logprobs is not None:
        output.logprobs = each.logprobs[start.tokens : mark.tokens]
        output.cumulative_logprob = sum(each.logprobs[at][each.tokens[at]].logprob for at in range(mark.tokens))
    if mark.end and each.request.syntax:
        output.content, reasoning, output.tool_calls = collect(each.parser.events)
        output.reasoning = reasoning or None
    return output


def wake(streams: Iterable[Stream]) -> None:
    """From any thread, with one call into each event loop."""
    due = [stream for stream in streams if stream._news or stream.failure]
    for loop in {stream._loop for stream in due if stream._loop}:
        with suppress(RuntimeError):  # The readers' loop has closed.
            loop.call_soon_threadsafe(_set_all, [stream._awake for stream in due if stream._loop is loop])


def _set_all(flags: list[asyncio.Event]) -> None:
    for flag in flags:
        flag.set()
