"""What comes back from the engine, to `LLM`, `AsyncLLM`, the server and a batch alike."""

import asyncio
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from typing import NamedTuple

from engine.common.outputs import CompletionOutput, Logprobs, RequestOutput
from engine.loop.request import Request
from engine.text.events import Event, Reasoning, collect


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
    text: str = ""
    end: End | None = None


_START = _Mark()


class Stream:
    """The replies to one call's requests. One that is not `live` gives each choice whole, in a single piece.

    Only a choice's latest mark is kept, so a slow reader gets longer pieces and holds up nobody.
    """

    def __init__(
        self,
        requests: Sequence[Request],
        *,
        live: bool = False,
        loop: asyncio.AbstractEventLoop | None = None,
        observer: Callable[[Request, bool], None] | None = None,
    ) -> None:
        """`loop` is that of a reader who awaits. `observer` gets what `hear` does."""
        self.requests, self.loop, self._live, self._observer = requests, loop, live, observer
        self._owners = [(request, index) for request in requests for index in range(request.params.n)]
        self._first = {request: choice for choice, (request, index) in enumerate(self._owners) if not index}
        self.unfinished = len(self._owners)
        """Choices whose end has not been taken."""
        self.failure: BaseException | None = None
        self._news: dict[int, _Mark] = {}
        self._taken: dict[int, _Mark] = {}
        self._reasoning: dict[int, tuple[int, int]] = {}
        self._awake = asyncio.Event()

    def hear(self, request: Request, finished: bool) -> None:
        """Between steps, on their thread: this request has advanced or ended."""
        if self._observer:
            self._observer(request, finished)
        if not ((tell := self._live or finished) or request.syntax):
            return
        for choice, each in enumerate(request.completions, self._first[request]):
            if request.syntax:
                seen, count = self._reasoning.get(choice, (0, 0))
                reasons = len(each.events) > seen and isinstance(each.events[seen], Reasoning)
                self._reasoning[choice] = len(each.events), len(each.tokens) if reasons else count
            if tell:
                end = End(each.finish_reason, each.stop_reason) if each.finish_reason else None
                self._news[choice] = _Mark(len(each.events), len(each.tokens), each.text, end)

    def has_news(self) -> bool:
        return bool(self._news)

    def take(self) -> list[Piece]:
        pieces = []
        for choice in sorted(self._news):
            now, before = self._news.pop(choice), self._taken.get(choice, _START)
            if before.end or not (now.end or now.tokens > before.tokens):
                continue
            self._taken[choice] = now
            self.unfinished -= now.end is not None
            request, index = self._owners[choice]
            each, new = request.completions[index], slice(before.tokens, now.tokens)
            gains = each.events[before.events : now.events], each.tokens[new], each.logprobs[new]
            pieces.append(Piece(choice, request, before is _START, *gains, self._usage(choice), now.end))
        return pieces

    async def read(self) -> list[Piece]:
        """Wait for at least one piece."""
        while not (pieces := self.take()):
            if self.failure:
                raise self.failure
            await self._awake.wait()
            self._awake.clear()
        return pieces

    def usage(self) -> Usage:
        """Of all that was taken. Each prompt counts once, whatever its n."""
        prompts, choices = list(map(self._usage, self._first.values())), list(map(self._usage, self._taken))
        return Usage(
            sum(each.prompt for each in prompts),
            sum(each.cached for each in prompts),
            sum(each.output for each in choices),
            sum(each.reasoning for each in choices),
        )

    def result(self, request: Request) -> RequestOutput:
        """All that was taken of this request, collected."""
        first = self._first[request]
        outputs = [self._output(choice) for choice in range(first, first + request.params.n)]
        finished = all(output.finish_reason for output in outputs)
        return RequestOutput(
            request_id=request.id,
            prompt=request.prompt,
            prompt_token_ids=request.prompt_token_ids,
            prompt_logprobs=None if request.params.prompt_logprobs is None else request.prompt_logprobs[:],
            outputs=outputs,
            finished=finished,
            num_cached_tokens=self._usage(first).cached,
            error=request.error,
        )

    def _output(self, choice: int) -> CompletionOutput:
        (request, index), mark = self._owners[choice], self._taken.get(choice, _START)
        each, scored = request.completions[index], request.params.logprobs is not None
        tokens, scores = each.tokens[: mark.tokens], each.logprobs[: mark.tokens] if scored else None
        total = None if scores is None else sum(e[token].logprob for token, e in zip(tokens, scores, strict=True))
        output = CompletionOutput(index, mark.text, tokens, total, scores, *mark.end or (None, None))
        if mark.end and (request.new_message or request.syntax):
            output.content, reasoning, output.tool_calls = collect(each.events)
            output.reasoning = reasoning or None
        return output

    def _usage(self, choice: int) -> Usage:
        request, output = self._owners[choice][0], self._taken.get(choice, _START).tokens
        cached = request.completions[0].sequence.cached_tokens or 0
        return Usage(len(request.prompt_token_ids), cached, output, min(output, self._reasoning.get(choice, (0, 0))[1]))


def wake(streams: Iterable[Stream]) -> None:
    """From any thread, with one call into each event loop."""
    flags: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] = {}
    for stream in streams:
        if stream.loop and (stream._news or stream.failure):
            flags.setdefault(stream.loop, []).append(stream._awake)
    for loop, its_flags in flags.items():
        with suppress(RuntimeError):  # The readers' loop has closed.
            loop.call_soon_threadsafe(_set_all, its_flags)


def _set_all(flags: list[asyncio.Event]) -> None:
    for flag in flags:
        flag.set()
