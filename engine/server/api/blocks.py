"""What the Responses and Messages APIs share: turns that come in parts, and a reply that is a list of blocks."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from engine.loop.request import Request
from engine.loop.stream import End, Piece, Usage
from engine.server.api.replies import Json, Reply, encode, event
from engine.text.events import Arguments, Call, CallEnd, Event, Reasoning, Text, merged, settled

Block = Reasoning | Text | Call
"""A block goes by the event that began it."""


def joined(parts: Iterable[Json]) -> list[Json]:
    """One message for each run of a role, as templates expect. Instructions at the start are one system message."""
    runs: list[list[Json]] = []
    for part in parts:
        if part["role"] == "developer" and all(run[0]["role"] == "system" for run in runs):
            part = part | {"role": "system"}
        if runs and part["role"] == runs[-1][0]["role"] != "tool":
            runs[-1].append(part)
        else:
            runs.append([part])
    return list(map(_message, runs))


def _message(run: list[Json]) -> Json:
    content, reasoning = ("\n\n".join(each[key] for each in run if each.get(key)) for key in ("content", "reasoning"))
    calls = [call for each in run for call in each.get("tool_calls", ())]
    others = {"reasoning": reasoning, "tool_calls": calls}
    return run[0] | {"content": content} | {key: value for key, value in others.items() if value}


def past_call(id_: str | None, name: str | None, arguments: object) -> Json:
    call = {"id": id_, "type": "function", "function": {"name": name, "arguments": arguments}}
    return {"role": "assistant", "tool_calls": [call]}


def function(name: str, description: Iterable[str | None], parameters: Json | None, strict: bool | None) -> Json:
    fields = {"name": name, "description": "\n\n".join(filter(None, description)), "parameters": parameters}
    return {
        "type": "function",
        "function": {key: value for key, value in (fields | {"strict": strict}).items() if value},
    }


class BlockReply(Reply):
    """Its methods yield a stream's events, and build the whole reply as they go."""

    def __init__(self, request: Request, *, streamed: bool) -> None:
        super().__init__([request], streamed=streamed)
        self._open: Block | None = None
        self._texts: list[str] = []

    def whole(self, pieces: Sequence[Piece], usage: Usage) -> bytes:
        (piece,) = pieces
        for _ in self._follow(piece, settled(piece.events)):
            pass
        return encode(self._document()).encode()

    def events(self, pieces: Sequence[Piece]) -> bytes:
        return b"".join(event(each) for piece in pieces for each in self._follow(piece, merged(piece.events)))

    def _follow(self, piece: Piece, events: list[Event]) -> Iterator[Json]:
        if piece.is_first:
            yield from self._begin(piece.usage)
        for each in events:
            if isinstance(each, CallEnd):
                yield from self._close(each.cut, whole=each.cut is None)
                continue
            if not isinstance(each, Arguments) and type(each) is not type(self._open):
                yield from self._close()
                self._open, self._texts = each, []
                yield from self._start(each)
            if self._open and not isinstance(each, Call):
                self._texts.append(each.text)
                yield from self._grow(self._open, each.text)
        if piece.end:
            yield from self._close(whole=piece.end.reason != "length")
            yield from self._end(piece.end, piece.usage)

    def _close(self, cut: str | None = None, *, whole: bool = True) -> Iterator[Json]:
        if block := self._open:
            self._open = None
            yield from self._stop(block, "".join(self._texts), cut, whole=whole)

    def _begin(self, usage: Usage) -> Iterator[Json]:
        yield from ()

    @abstractmethod
    def _start(self, block: Block) -> Iterator[Json]: ...

    @abstractmethod
    def _grow(self, block: Block, text: str) -> Iterator[Json]: ...

    @abstractmethod
    def _stop(self, block: Block, text: str, cut: str | None, *, whole: bool) -> Iterator[Json]:
        """`cut` is what the model wrote for a call that broke off."""

    @abstractmethod
    def _end(self, end: End, usage: Usage) -> Iterator[Json]: ...

    @abstractmethod
    def _document(self) -> Json: ...
