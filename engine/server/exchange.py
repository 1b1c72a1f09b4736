"""One HTTP request, from its header to its line in the log."""

import asyncio
import logging
import re
import time
import uuid
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from functools import partial
from typing import Any
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.errors import RequestError
from engine.loop.stream import Piece, Stream
from engine.server.admission import Ticket
from engine.server.api.bodies import Posted
from engine.server.api.errors import ApiError, as_api_error, raise_failure
from engine.server.api.fields import parse
from engine.server.api.replies import Reply, encode
from engine.server.service import Service

_REQUEST_ID = re.compile(r"[ -~]{1,200}")
_ID_HEADERS = ("x-request-id", "request-id")
# nginx's status for a client that left before it had one.
_UNANSWERED = 499
_LARGE_BODY_BYTES = 256 * 1024
_LARGE_REPLY_SCORES = 512
_PART_BYTES = 64 * 1024
# Bytes a second. A client that falls behind this by --client-timeout is dropped, so none can trickle for ever.
_SLOWEST = 16 * 1024
_EVENTS = {"content-type": "text/event-stream; charset=utf-8", "cache-control": "no-cache", "x-accel-buffering": "no"}

logger = logging.getLogger(__name__)


class Exchange:
    """It reads and writes bodies itself. FastAPI would parse on the event loop, and miss a client that leaves."""

    def __init__(self, service: Service, scope: Scope, receive: Receive, send: Send) -> None:
        self._service, self._scope, self._receive, self._send = service, scope, receive, send
        self._arrived, self._headers = time.monotonic(), Headers(scope=scope)
        given = self._headers.get("x-request-id", "")
        self._id, self._status = given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex, _UNANSWERED
        self._note = ""
        """For the log, so never a client's text."""
        self._names: Mapping[str, str] = {}
        self._reply: Reply | None = None
        self._patience = service.config.client_timeout
        self._waits_since: float | None = None

    async def run(self, routes: ASGIApp) -> None:
        self._scope["pinion.exchange"] = self
        try:
            await routes(self._scope, self._receive, self._send_with_id)
        except (ApiError, RequestError) as error:
            await self._fail(as_api_error(error, self._names))
        except Exception:
            logger.exception("%s met a fault of the server.", self._id)
            await self._fail(
                ApiError(500, f"The server failed. Its log has the cause, under the request id {self._id}.")
            )
        finally:
            self._log()

    async def post(self, kind: type[Posted], key: str, threads: Executor | None) -> None:
        """Until it is answered, or its client leaves or stalls, or the server ends."""
        with self._service.admission.enter() as ticket:
            answering = asyncio.create_task(self._answer(kind, key, threads, ticket))
            endings: list[asyncio.Future[Any]] = [answering, ticket.revoked]
            try:
                while not any(each.done() for each in endings):
                    left = self._patience - (time.monotonic() - self._waits_since if self._waits_since else 0)
                    if left <= 0 and self._waits_since:
                        if self._status != _UNANSWERED:
                            raise ApiError(_UNANSWERED, "the client stopped reading")
                        raise ApiError(408, "The body stopped arriving, or came too slowly. Send the request again.")
                    await asyncio.wait(endings, timeout=max(left, 0.1), return_when=asyncio.FIRST_COMPLETED)
            finally:
                was_cut_short = answering.cancel()
        if was_cut_short:
            raise ticket.revoked.result()
        answering.result()

    async def _answer(self, kind: type[Posted], key: str, threads: Executor | None, ticket: Ticket) -> None:
        service, raw = self._service, await self._body(ticket)

        def translate() -> Reply | bytes:
            self._names = (body := parse(kind, raw)).names()
            return reply if isinstance(reply := body.answer(service.models, key), Reply) else encode(reply).encode()

        watching = asyncio.create_task(self._watch(ticket))
        try:
            service.admission.seat(ticket, 1)
            threads = threads or (service.large_bodies if len(raw) > _LARGE_BODY_BYTES else service.small_bodies)
            if isinstance(reply := await asyncio.wrap_future(threads.submit(translate)), bytes):
                await self._write_json(reply)
                return
            service.admission.seat(ticket, reply.choices)
            await self._generate(reply)
        finally:
            watching.cancel()

    async def _body(self, ticket: Ticket) -> bytes:
        limit, body, more = self._service.config.max_body_size, bytearray(), True
        while max(int(self._headers.get("content-length", 0)), len(body)) <= limit:
            if not more:
                self._patience = self._service.config.client_timeout
                return bytes(body)
            self._waits_since = time.monotonic()
            if (message := await self._receive())["type"] == "http.disconnect":
                raise ApiError(_UNANSWERED, "the client left")
            body += (part := message.get("body", b""))
            more = message.get("more_body", False)
            self._waited(len(part))
            self._service.admission.hold(ticket, len(body))
        raise ApiError(413, f"The body is over the limit of {limit} bytes. Send less.", code="request_too_large")

    async def _watch(self, ticket: Ticket) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        ticket.revoke(ApiError(_UNANSWERED, "the client left"))

    async def _generate(self, reply: Reply) -> None:
        engine, observer = self._service.engine, self._service.metrics.observer(self._arrived)
        for request in reply.requests:
            await request.compile_aside()
            if self._service.config.enable_log_requests:
                logger.info("%s prompt: %r", self._id, request.prompt or request.prompt_token_ids)
        self._reply = reply
        stream = engine.submit(reply.requests, live=reply.streamed, observer=observer, leave_room=True)
        try:
            await (self._stream if reply.streamed else self._collect)(stream, reply)
        finally:
            engine.cancel(stream)
        usage = stream.usage()
        self._note = f"{usage.prompt} prompt tokens, {usage.output} output tokens"

    async def _collect(self, stream: Stream, reply: Reply) -> None:
        pieces: list[Piece] = []
        while stream.unfinished:
            pieces += raise_failure(await stream.read())
        await self._write_json(await self._render(partial(reply.whole, usage=stream.usage()), pieces))

    async def _stream(self, stream: Stream, reply: Reply) -> None:
        await self._start(200, _EVENTS)
        await self._write(reply.opening())
        while stream.unfinished:
            await self._write(await self._render(reply.events, raise_failure(await stream.read())))
        await self._write(reply.closing(stream.usage()), last=True)

    async def _render(self, write: Callable[[Sequence[Piece]], bytes], pieces: Sequence[Piece]) -> bytes:
        """Log-probabilities are what makes a reply costly to write."""
        scores = sum(len(each.logprobs) + each.is_first * len(each.request.prompt_logprobs) for each in pieces)
        if scores > _LARGE_REPLY_SCORES:
            return await asyncio.wrap_future(self._service.large_replies.submit(write, pieces))
        return write(pieces)

    async def _fail(self, error: ApiError) -> None:
        if self._reply or error.status == _UNANSWERED:
            self._note = str(error)
        if error.status == _UNANSWERED:
            return
        if self._status == _UNANSWERED:
            body = error.anthropic_body() if "/v1/messages" in self._scope["path"] else error.body()
            await self._write_json(encode(body).encode(), error.status, error.headers)
        elif self._reply and self._reply.streamed:
            await self._write(self._reply.failure(error), last=True)

    async def _write_json(self, body: bytes, status: int = 200, headers: Mapping[str, str] = {}) -> None:
        await self._start(status, {"content-type": "application/json", "content-length": str(len(body)), **headers})
        await self._write(body, last=True)

    async def _start(self, status: int, headers: Mapping[str, str]) -> None:
        await self._send_with_id({"type": "http.response.start", "status": status, "headers": Headers(headers).raw})

    async def _send_with_id(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self._status = message["status"]
            message["headers"] = [*message["headers"], *Headers(dict.fromkeys(_ID_HEADERS, self._id)).raw]
        await self._send(message)

    async def _write(self, data: bytes, *, last: bool = False) -> None:
        """In parts, so that a reader who has stopped is noticed, and the reply does not wait in a buffer for ever."""
        for start in range(0, len(data) or last, _PART_BYTES):
            part, more = data[start : start + _PART_BYTES], not last or start + _PART_BYTES < len(data)
            self._waits_since = time.monotonic()
            await self._send({"type": "http.response.body", "body": part, "more_body": more})
            self._waited(len(part))

    def _waited(self, size: int) -> None:
        earned, self._waits_since = size / _SLOWEST - (time.monotonic() - (self._waits_since or 0)), None
        self._patience = min(self._patience + earned, self._service.config.client_timeout)

    def _log(self) -> None:
        self._service.metrics.responses.labels(self._status).inc()
        method, path, seconds = self._scope["method"], self._scope["path"], time.monotonic() - self._arrived
        level = logging.DEBUG if (method, self._status) == ("GET", 200) and "/v1/" not in path else logging.INFO
        path, note = quote(path[:200], errors="replace"), self._note and f": {self._note}"
        logger.log(level, "%s %s %s %d in %.3f s%s", self._id, method, path, self._status, seconds, note)
