"""What a reply consists of, in the order that the model wrote it."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import groupby

from engine.common.outputs import ToolCall


@dataclass(slots=True)
class Reasoning:
    text: str


@dataclass(slots=True)
class Text:
    text: str


@dataclass(slots=True)
class Call:
    """`Arguments` and a `CallEnd` follow it, before any other event."""

    index: int
    id: str
    name: str


@dataclass(slots=True)
class Arguments:
    """A piece of a JSON object."""

    index: int
    text: str


@dataclass(slots=True)
class CallEnd:
    index: int
    cut: str | None = None
    """What the model wrote for a call that broke off. Its arguments are then no valid JSON, so nobody can run it."""


Event = Reasoning | Text | Call | Arguments | CallEnd


def merged(events: Iterable[Event]) -> list[Event]:
    """With each run of pieces in one piece."""
    result: list[Event] = []
    for kind, run in groupby(events, type):
        first, *_ = pieces = list(run)
        text = "".join(getattr(piece, "text", "") for piece in pieces)
        if isinstance(first, Arguments):
            result.append(Arguments(first.index, text))
        else:
            result += [kind(text)] if text else pieces
    return result


def settled(events: Iterable[Event]) -> list[Event]:
    """For a whole reply: merged, and with each call that broke off as text."""
    kept: list[Event] = []
    for event in events:
        if isinstance(event, CallEnd) and event.cut is not None:
            while not isinstance(kept.pop(), Call):
                pass
            kept.append(Text(event.cut))
        else:
            kept.append(event)
    return merged(kept)


def collect(events: Iterable[Event]) -> tuple[str, str, list[ToolCall]]:
    """A whole reply's content, reasoning and calls."""
    whole = settled(events)
    arguments = {event.index: event.text for event in whole if isinstance(event, Arguments)}
    return (
        "".join(event.text for event in whole if isinstance(event, Text)),
        "".join(event.text for event in whole if isinstance(event, Reasoning)),
        [ToolCall(event.id, event.name, arguments[event.index]) for event in whole if isinstance(event, Call)],
    )
