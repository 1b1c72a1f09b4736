"""What every API's reply does: it writes a stream's pieces as bytes."""

import json
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from engine.loop.request import Request
from engine.loop.stream import Piece, Usage
from engine.server.api.errors import ApiError

Json = dict[str, Any]

encode = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class Reply(ABC):
    def __init__(self, requests: list[Request], *, streamed: bool) -> None:
        self.requests, self.streamed = requests, streamed
        self.choices = sum(request.params.n for request in requests)

    @abstractmethod
    def whole(self, pieces: Sequence[Piece], usage: Usage) -> bytes:
        """From one piece for each choice."""

    def opening(self) -> bytes:
        return b""

    @abstractmethod
    def events(self, pieces: Sequence[Piece]) -> bytes: ...

    def closing(self, usage: Usage) -> bytes:
        return b""

    @abstractmethod
    def failure(self, error: ApiError) -> bytes:
        """The last event of a stream that fails, whose status is sent already."""


def event(payload: Json) -> bytes:
    name = f"event: {payload['type']}\n" if "type" in payload else ""
    return f"{name}data: {encode(payload)}\n\n".encode()
