"""How many connections are kept, and for how long. uvicorn times only those that have already had an answer."""

import asyncio
import json
import logging
import resource
import socket
import time
from typing import Any

import psutil
from starlette.types import ASGIApp, Receive, Scope, Send
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from engine.errors import ConfigError
from engine.server.api.errors import ApiError
from engine.server.config import DEFAULT_CONNECTIONS
from engine.server.metrics import Metrics

# Longer than proxies keep an idle connection, so that it is never closed as they send on it.
KEEP_ALIVE_SECONDS = 120
# Connections that are accepted past the limit, for the moment that it takes to close as many.
_OVERSHOOT = 32
_SPARE_FILES = 32
_WARNING_SECONDS = 60

logger = logging.getLogger(__name__)


def connection_limit(asked: int | None) -> int:
    """Raises this process's limit of open files as far as that is needed and allowed."""
    wanted, others = asked or DEFAULT_CONNECTIONS, psutil.Process().num_fds() + _OVERSHOOT + _SPARE_FILES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(wanted + others, hard)), hard))
    limit = min(wanted, hard - others)
    if limit < (asked or 1):
        raise ConfigError(
            f"{wanted} connections need {wanted + others} open files, and `ulimit -n` allows {hard}. "
            "Raise it, or lower --max-connections."
        )
    if limit < wanted:
        logger.info("`ulimit -n` is %d, which limits the server to %d connections.", hard, limit)
    return limit


class Listener(socket.socket):
    """asyncio accepts thousands of connections in one go, and logs a traceback for each that finds no descriptor."""

    _accepted: list[socket.socket]
    _most: int

    def open(self, limit: int) -> None:
        self._accepted, self._most = [], limit + _OVERSHOOT
        self.listen()

    def accept(self) -> tuple[socket.socket, Any]:
        if len(self._accepted) >= self._most:
            self._accepted = [each for each in self._accepted if each.fileno() >= 0]
            if len(self._accepted) >= self._most:
                raise BlockingIOError
        connection, address = super().accept()
        self._accepted.append(connection)
        return connection, address


class Connections:
    """Past the limit, the one that has waited longest for a request gives way, so idle ones cannot lock out a probe."""

    def __init__(self, limit: int, timeout: float, metrics: Metrics) -> None:
        self.timeout, self.dropped = timeout, metrics.dropped
        self.waiting: dict[Connection, None] = {}
        self.open: set[Connection] = set()
        self._limit, self._quiet_until = limit, 0.0
        self._refusal = _refusal(limit)
        metrics.connections.set_function(lambda: len(self.open))

    def add(self, newcomer: "Connection") -> None:
        self.open.add(newcomer)
        if len(self.open) <= self._limit:
            return
        # The newcomer is the last of these.
        loser = next(each for each in self.waiting if not each.transport.get_write_buffer_size())
        loser.transport.write(self._refusal)
        loser.drop("limit")
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _WARNING_SECONDS
            logger.warning("All %d connections are in use, so idle ones are closed and others refused.", self._limit)


def tracking(app: ASGIApp) -> ASGIApp:
    """Each request runs through its connection, which thus knows when it is inside one."""
    return lambda scope, receive, send: scope["state"]["pinion.connection"].serve(app, scope, receive, send)


class Connection(asyncio.Protocol):
    """Stands between the socket and uvicorn's protocol."""

    def __init__(self, connections: Connections, *, app_state: dict[str, Any], **arguments: Any) -> None:
        parser: Any = AutoHTTPProtocol
        self._http: asyncio.Protocol = parser(app_state=app_state | {"pinion.connection": self}, **arguments)
        self._all = connections
        self._timers: dict[str, asyncio.TimerHandle] = {}
        self._requests = 0

    def connection_made(self, transport: Any) -> None:
        self.transport: asyncio.Transport = transport
        self._http.connection_made(transport)
        self._all.waiting[self] = None
        self._start("silent", self._all.timeout)
        self._all.add(self)

    def data_received(self, data: bytes) -> None:
        # Later bytes buy no more time, or a header could trickle in for ever.
        if self._cancel("idle"):
            self._start("silent", self._all.timeout)
        self._http.data_received(data)

    async def serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        self._requests += 1
        self._all.waiting.pop(self, None)
        self._cancel("silent")
        self._cancel("idle")
        try:
            await app(scope, receive, send)
        finally:
            self._requests -= 1
            if not self._requests and self in self._all.open:
                self._all.waiting[self] = None
                self._start("idle", KEEP_ALIVE_SECONDS)

    def pause_writing(self) -> None:
        # Closing would wait for the buffer to drain. The extra second lets an open request end and log why.
        self._start("unread", self._all.timeout + 1)
        self._http.pause_writing()

    def resume_writing(self) -> None:
        self._cancel("unread")
        self._http.resume_writing()

    def eof_received(self) -> bool | None:
        return self._http.eof_received()

    def connection_lost(self, exc: Exception | None) -> None:
        self._forget()
        self._http.connection_lost(exc)

    def drop(self, reason: str) -> None:
        self._all.dropped.labels(reason).inc()
        self._forget()
        self.transport.abort()

    def _forget(self) -> None:
        self._all.open.discard(self)
        self._all.waiting.pop(self, None)
        for reason in list(self._timers):
            self._cancel(reason)

    def _start(self, reason: str, seconds: float) -> None:
        self._timers[reason] = asyncio.get_running_loop().call_later(seconds, self.drop, reason)

    def _cancel(self, reason: str) -> bool:
        if timer := self._timers.pop(reason, None):
            timer.cancel()
        return timer is not None


def _refusal(limit: int) -> bytes:
    """In both makers' shapes at once, since no request has said whose client this is."""
    error = ApiError(503, f"The server has its limit of {limit} connections. Try again.", code="too_many_connections")
    anthropic = error.anthropic_body()
    body = json.dumps(anthropic | {"error": error.body()["error"] | anthropic["error"]})
    headers = f"content-type: application/json\r\ncontent-length: {len(body)}\r\nretry-after: 1\r\nconnection: close"
    return f"HTTP/1.1 503 Service Unavailable\r\n{headers}\r\n\r\n{body}".encode()
