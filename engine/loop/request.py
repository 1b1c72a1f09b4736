"""A request's progress, and its output so far."""

import asyncio
import ctypes
from dataclasses import dataclass, field, replace

from engine.common.outputs import Logprob, Logprobs
from engine.common.sampling_params import SamplingParams
from engine.scheduling.adapters import Adapter
from engine.scheduling.plan import Score
from engine.scheduling.sequence import Sequence
from engine.text.detokenizer import Detokenizer
from engine.text.events import Reasoning
from engine.text.guides import Constraint
from engine.text.reply_parsers import ChatParser, ReplyParser, Syntax
from engine.text.tokenizer import Tokenizer
from engine.text.transcript import Transcript

# Hides an object that is in no cycle from the cycle collector. Log-probabilities come in such numbers that they would
# set off a pass over the whole heap about every 20,000 tokens, and a GPU idles for 0.3 s or more during each.
_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


class Completion:
    """Its `tokens` and `logprobs`, and its parser's `text` and `events`, only grow: a stream follows them by place."""

    def __init__(self, request: "Request", sequence: Sequence) -> None:
        self.request, self.sequence = request, sequence
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []
        self.reasoning_tokens = 0
        # A grammar starts on a whole character, whatever bytes the prompt ends with.
        tokenizer, whole = request.tokenizer, request.prompt is not None or bool(request.params.structured_outputs)
        syntax = request.syntax or Syntax(new_message=False)
        before, tags = [] if syntax.new_message else sequence.tokens, syntax.tags
        self._detokenizer = tokenizer and Detokenizer(tokenizer, before, request.params, whole_prompt=whole, tags=tags)
        self.parser, self._budget = ReplyParser(self._detokenizer or Transcript()), syntax.reasoning_budget
        if self._detokenizer and (syntax.reasoning or syntax.offer.callable):
            # Under torchrun each rank puts the calls' ids into its next prompt, and those must be equal.
            seed = repr((request.id, sequence.index, hash(tuple(request.prompt_token_ids))))
            self.parser = ChatParser(self._detokenizer, syntax, seed)

    def add(self, token: int, score: Score | None) -> None:
        """Take the next token, and finish if it is the last."""
        params, sequence = self.request.params, self.sequence
        if sequence.max_length == sequence.prompt_length:
            self.finish("length")
            return
        self.tokens.append(token)
        if score is not None:
            self.logprobs.append(self.request.logprobs(token, score))
        ends = token in sequence.end_tokens
        known = len(self.parser.events)
        if self._detokenizer and (not ends or params.include_stop_str_in_output):
            self._detokenizer.add(token, may_stop=len(self.tokens) >= params.min_tokens)
            self.parser.read()
        for event in self.parser.events[known:]:
            _untrack(event)
            if type(event) is Reasoning:
                self.reasoning_tokens = len(self.tokens)
        if self._budget and (constraint := self.request.constraint):
            constraint.overdue[sequence.index] = self.parser.is_reasoning and len(self.tokens) >= self._budget
        if self._detokenizer and self._detokenizer.stop is not None:
            self.finish("stop", self._detokenizer.stop)
        elif ends:
            self.finish("stop", token if token in (params.stop_token_ids or ()) else None)
        elif len(sequence.tokens) >= sequence.max_length:
            self.finish("length")

    def finish(self, reason: str, stop_reason: str | int | None = None) -> None:
        if self._detokenizer:
            self._detokenizer.finish()
            self.parser.read(ended_itself=reason == "stop" and stop_reason is None)
        self.finish_reason, self.stop_reason = self.parser.finish_reason(reason), stop_reason


@dataclass(eq=False)
class Request:
    id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    tokenizer: Tokenizer | None
    syntax: Syntax | None
    """Of a chat: how to tell a reply's text from its reasoning and tool calls."""
    constraint: Constraint | None
    adapter: Adapter | None
    salt: bytes
    completions: list[Completion] = field(default_factory=list)
    prompt_logprobs: list[Logprobs | None] = field(default_factory=lambda: [None])
    error: str | None = None
    at_fault: str | None = None
    """The request's own parameter that caused the error, if one did."""

    def compile(self) -> None:
        if self.constraint:
            self.constraint.compile()

    async def compile_aside(self) -> None:
        """Only a grammar that is new to the engine waits here."""
        if self.constraint and self.constraint.grammar and not self.constraint.compiled:
            await asyncio.wrap_future(self.constraint.grammar[0].threads.submit(self.compile))

    def shorten(self, max_tokens: int) -> None:
        """Before it is submitted."""
        self.params = replace(self.params, max_tokens=max_tokens)
        for sequence in (each.sequence for each in self.completions):
            sequence.max_length = min(sequence.max_length, sequence.prompt_length + max_tokens)

    @property
    def finished(self) -> bool:
        return all(completion.finish_reason for completion in self.completions)

    def add_prompt_score(self, score: Score) -> None:
        self.prompt_logprobs.append(self.logprobs(self.prompt_token_ids[len(self.prompt_logprobs)], score))

    def logprobs(self, token: int, score: Score) -> Logprobs:
        """The token's own entry first, then the likeliest ones."""
        entries = {token: Logprob(score.logprob, score.rank)}
        entries |= {other: Logprob(logprob, rank) for rank, (other, logprob) in enumerate(score.top, 1)}
        for other, entry in entries.items():
            if self.tokenizer:
                entry.decoded_token = self.tokenizer.piece(other)
            _untrack(entry)
        _untrack(entries)
        return entries
