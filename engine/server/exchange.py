"""One request with a body, from the first byte of its body to the last of its reply."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from engine.loop.intake import keep_apart
from engine.loop.stream import Piece, Stream
from engine.server.admission import Ticket
from engine.server.api.errors import ApiError, raise_failure
from engine.server.api.replies import Reply
from engine.server.gateway import record_of
from engine.server.service import Service

Reader = Callable[[bytes], Reply | bytes]
"""From a body to a reply that is still to be generated, or to a finished one's JSON."""

_LARGE_BODY_BYTES = 256 * 1024
_LARGE_REPLY_SCORES = 512
_PART_BYTES = 64 * 1024
# Bytes a second. A client that falls behind this by --client-timeout is dropped, so none can trickle for ever.
_SLOWEST = 16 * 1024
_JSON = [(b"content-type", b"application/json")]
_EVENTS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]

logger = logging.getLogger(__name__)


class Exchange(Response):
    """It speaks ASGI itself. FastAPI would parse on the event loop, and miss a disconnect unless streaming."""

    def __init__(self, service: Service, reader: Reader, threads: Executor | None = None) -> None:
        super().__init__()
        self._service, self._reader, self._threads = service, reader, threads
        self._arrived = time.monotonic()
        self._streaming: Reply | None = None
        self._patience = service.config.client_timeout

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        self._receive, self._send, self._record = receive, send, record_of(scope)
        with self._service.admission.enter() as ticket:
            self._abandoned: asyncio.Future[str] = asyncio.get_running_loop().create_future()
            answering = asyncio.create_task(self._answer(Headers(scope=scope), ticket))
            endings: list[asyncio.Future[Any]] = [answering, self._abandoned, ticket.revoked]
            try:
                await asyncio.wait(endings, return_when=asyncio.FIRST_COMPLETED)
            finally:
                was_cut_short = answering.cancel()
        if not was_cut_short:
            answering.result()
        elif self._abandoned.done():
            self._record.note = self._abandoned.result()
        else:
            await self._fail(ticket.revoked.result())

    async def _answer(self, headers: Headers, ticket: Ticket) -> None:
        service = self._service
        raw = await self._body(int(headers.get("content-length", 0)), ticket)
        watching = asyncio.create_task(self._watch())
        try:
            service.admission.seat(ticket, 1)
            threads = self._threads or (service.large_bodies if len(raw) > _LARGE_BODY_BYTES else service.small_bodies)
            reply = await asyncio.wrap_future(threads.submit(self._reader, raw))
            if isinstance(reply, bytes):
                await self._write_json(reply)
                return
            service.admission.seat(ticket, reply.choices)
            for request in reply.requests:
                if self._record.key:
                    keep_apart(request, self._record.key)
                if not request.compiled:  # Only a grammar that is new to the server waits here.
                    await asyncio.wrap_future(service.grammars.submit(request.compile))
                if service.config.enable_log_requests:
                    logger.info("%s prompt: %r", self._record.id, request.prompt or request.prompt_token_ids)
            await self._generate(reply)
        finally:
            watching.cancel()

    async def _body(self, declared: int, ticket: Ticket) -> bytes:
        limit, body, more = self._service.config.max_body_size, bytearray(), True
        while more and max(declared, len(body)) <= limit:
            try:
                since = time.monotonic()
                message = await asyncio.wait_for(self._receive(), self._patience)
            except asyncio.TimeoutError:
                raise ApiError(408, "The body stopped arriving, or came too slowly. Send the request again.") from None
            if message["type"] == "http.disconnect":
                self._abandon("the client left")
                await asyncio.Future()  # Until this task is cancelled.
            body += message.get("body", b"")
            more = message.get("more_body", False)
            self._waited(since, len(message.get("body", b"")))
            self._service.admission.hold(ticket, len(body))
        if max(declared, len(body)) > limit:
            raise ApiError(413, f"The body is over the limit of {limit} bytes. Send less.", code="request_too_large")
        self._patience = self._service.config.client_timeout
        return bytes(body)

    def _waited(self, since: float, size: int) -> None:
        earned = size / _SLOWEST - (time.monotonic() - since)
        self._patience = min(self._patience + earned, self._service.config.client_timeout)

    async def _generate(self, reply: Reply) -> None:
        driver, observer = self._service.driver, self._service.metrics.observer(self._arrived)
        stream = Stream(reply.requests, live=reply.streamed, loop=asyncio.get_running_loop(), observer=observer)
        driver.submit(stream, leave_room=True)
        try:
            await (self._stream if reply.streamed else self._reply)(stream, reply)
        except ApiError as error:
            self._record.note = str(error)
            await self._fail(error)
            return
        finally:
            driver.cancel(stream)
        usage = stream.usage()
        self._record.note = f"{usage.prompt} prompt tokens, {usage.output} output tokens"

    async def _reply(self, stream: Stream, reply: Reply) -> None:
        pieces: list[Piece] = []
        while stream.unfinished:
            pieces += await _read(stream)
        await self._write_json(await self._render(partial(reply.whole, usage=stream.usage()), pieces))

    async def _write_json(self, body: bytes) -> None:
        await self._start([*_JSON, (b"content-length", b"%d" % len(body))])
        await self._write(body, last=True)

    async def _stream(self, stream: Stream, reply: Reply) -> None:
        await self._start(_EVENTS)
        self._streaming = reply
        await self._write(reply.opening())
        while stream.unfinished:
            await self._write(await self._render(reply.events, await _read(stream)))
        await self._write(reply.closing(stream.usage()), last=True)

    async def _render(self, write: Callable[[Sequence[Piece]], bytes], pieces: Sequence[Piece]) -> bytes:
        """Log-probabilities are what makes a reply costly to write."""
        scores = sum(len(each.logprobs) + each.is_first * len(each.request.prompt_logprobs) for each in pieces)
        if scores > _LARGE_REPLY_SCORES:
            return await asyncio.wrap_future(self._service.large_replies.submit(write, pieces))
        return write(pieces)

    async def _start(self, headers: list[tuple[bytes, bytes]]) -> None:
        await self._send({"type": "http.response.start", "status": 200, "headers": headers})

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        """In parts, so that a reader who has stopped is noticed, and the reply does not wait in a buffer for ever."""
        loop = asyncio.get_running_loop()
        for start in range(0, len(data) or last, _PART_BYTES):
            end, since = min(start + _PART_BYTES, len(data)), time.monotonic()
            timer = loop.call_later(self._patience, self._abandon, "the client stopped reading")
            try:
                more = not last or end < len(data)
                await self._send({"type": "http.response.body", "body": data[start:end], "more_body": more})
            finally:
                timer.cancel()
            self._waited(since, end - start)

    async def _watch(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self._abandon("the client left")

    def _abandon(self, reason: str) -> None:
        if not self._abandoned.done():
            self._abandoned.set_result(reason)

    async def _fail(self, error: ApiError) -> None:
        if not self._streaming:
            raise error
        self._record.note = str(error)
        await self._write(self._streaming.failure(error), last=True)


async def _read(stream: Stream) -> list[Piece]:
    pieces = await stream.read()
    raise_failure(piece.request for piece in pieces)
    return pieces
