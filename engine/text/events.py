"""What a reply consists of, in the order that the model wrote it."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any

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


def text_of(events: Iterable[Event], kind: type[Reasoning | Text | Arguments]) -> str:
    return "".join([event.text for event in events if isinstance(event, kind)])


def merged(events: Iterable[Event]) -> list[Event]:
    """With each run of pieces in one piece."""
    result: list[Event] = []
    for kind, run in groupby(events, type):
        pieces: list[Any] = list(run)
        result += pieces if kind in (Call, CallEnd) else [replace(pieces[0], text=text_of(pieces, type(pieces[0])))]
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
    calls = [ToolCall(event.id, event.name, arguments[event.index]) for event in whole if isinstance(event, Call)]
    return text_of(whole, Text), text_of(whole, Reasoning), calls
