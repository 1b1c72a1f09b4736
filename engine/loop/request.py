"""A request's progress, and its output so far."""

import ctypes
from collections.abc import Callable
from dataclasses import dataclass, field

from engine.common.outputs import Logprob, Logprobs
from engine.common.sampling_params import SamplingParams
from engine.scheduling.adapters import Adapter
from engine.scheduling.plan import Score
from engine.scheduling.sequence import Sequence
from engine.text.detokenizer import Detokenizer
from engine.text.events import Arguments, Call, CallEnd, Event, Reasoning, Text
from engine.text.guides import Constraint
from engine.text.reply_parsers import ReplyParser
from engine.text.tokenizer import Tokenizer

# Hides an object that is in no cycle from the cycle collector. Log-probabilities come in such numbers that they would
# set off a pass over the whole heap about every 20,000 tokens, and a GPU idles for 0.3 s or more during each.
_untrack = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("PyObject_GC_UnTrack", ctypes.pythonapi))


class Completion:
    """`tokens`, `logprobs`, `text` and `events` only ever grow, so a stream can follow them by position."""

    def __init__(self, request: "Request", sequence: Sequence) -> None:
        self.request, self.sequence = request, sequence
        self.finish_reason: str | None = None
        self.stop_reason: str | int | None = None
        self.tokens: list[int] = []
        self.logprobs: list[Logprobs] = []
        # A grammar starts on a whole character, whatever bytes the prompt ends with.
        tokenizer, whole = request.tokenizer, request.prompt is not None or bool(request.params.structured_outputs)
        before = [] if request.new_message else sequence.tokens
        self._detokenizer = Detokenizer(tokenizer, before, request.params, whole_prompt=whole) if tokenizer else None
        self.events: list[Event] = []
        self._parser, self._read = (request.parser or ReplyParser)(), 0
        if request.parser:
            # Under torchrun each rank puts the ids into its next prompt, and those must be equal.
            self._parser.ids.seed(repr((request.id, sequence.index, request.prompt)))

    @property
    def text(self) -> str:
        return self._detokenizer.text if self._detokenizer else ""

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
        stop = None
        if self._detokenizer and (not ends or params.include_stop_str_in_output):
            stop = self._detokenizer.add(token, may_stop=len(self.tokens) >= params.min_tokens)
        if stop is not None:
            self.finish("stop", stop)
        elif ends:
            self.finish("stop", token if token in (params.stop_token_ids or ()) else None)
        elif len(sequence.tokens) >= sequence.max_length:
            self.finish("length")
        else:
            self._parse(last=False)

    def _parse(self, *, last: bool) -> None:
        text, events = self.text, self.events
        delta, self._read = self._parser.read(text[self._read :], last=last), len(text)
        events += [kind(text) for kind, text in ((Reasoning, delta.reasoning), (Text, delta.content)) if text]
        for piece in delta.calls:
            events += [Call(piece.index, piece.id, piece.name)] if piece.id else []
            events += [Arguments(piece.index, piece.arguments)] + [CallEnd(piece.index)] * piece.last
        if last and events and isinstance(events[-1], Arguments):
            events.append(CallEnd(events[-1].index, text))

    def finish(self, reason: str, stop_reason: str | int | None = None) -> None:
        if self._detokenizer:
            self._detokenizer.finish()
        self._parse(last=True)
        self.finish_reason, self.stop_reason = self._parser.finish_reason(reason), stop_reason

    def visible(self, text: str) -> str:
        """A part of `text`, without the special tokens that were decoded only for the parser."""
        return self._parser.visible(text)


@dataclass(eq=False)
class Request:
    id: str
    prompt: str | None
    prompt_token_ids: list[int]
    params: SamplingParams
    tokenizer: Tokenizer | None
    completions: list[Completion] = field(default_factory=list)
    prompt_logprobs: list[Logprobs | None] = field(default_factory=lambda: [None])
    error: str | None = None
    new_message: bool = False
    """The output is a text of its own, as a chat reply is, and does not go on from the prompt's."""
    salt: bytes = b""
    constraint: Constraint | None = None
    parser: Callable[[], ReplyParser] | None = None
    """Makes what tells a reply's text from its reasoning and tool calls."""
    adapter: Adapter | None = None

    @property
    def compiled(self) -> bool:
        return self.constraint is None or self.constraint.compiled

    def compile(self) -> None:
        if self.constraint:
            self.constraint.compile()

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
