"""What happens to every request: its id, its line in the log, and its error object."""

import logging
import re
import time
import uuid
from dataclasses import dataclass, field
from urllib.parse import quote

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from engine.errors import RequestError
from engine.server.api.errors import ApiError, refusal
from engine.server.metrics import Metrics

_REQUEST_ID = re.compile(r"[ -~]{1,200}")
# nginx's status for a client that left before it had one.
_UNANSWERED = 499

logger = logging.getLogger(__name__)


@dataclass
class Record:
    id: str
    status: int = _UNANSWERED
    note: str = ""
    """For the log, so never a client's text."""
    key: str = field(default="", repr=False)


def record_of(scope: Scope) -> Record:
    record: Record = scope["pinion.record"]
    return record


class Gateway:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        started, given = time.monotonic(), Headers(scope=scope).get("x-request-id", "")
        record = scope["pinion.record"] = Record(given if _REQUEST_ID.fullmatch(given) else uuid.uuid4().hex)

        async def send_with_id(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                ids = [(name, record.id.encode()) for name in (b"x-request-id", b"request-id")]
                message["headers"] = [*message["headers"], *ids]
            await send(message)

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as caught:
            error = _as_api_error(caught, record)
            if record.status == _UNANSWERED:
                await error.response(scope["path"])(scope, receive, send_with_id)
        finally:
            self._log(scope, record, time.monotonic() - started)

    def _log(self, scope: Scope, record: Record, seconds: float) -> None:
        self._metrics.responses.labels(record.status).inc()
        is_probe = scope["method"] == "GET" and record.status == 200 and "/v1/" not in scope["path"]
        logger.log(
            logging.DEBUG if is_probe else logging.INFO,
            "%s %s %s %d in %.3f s%s",
            record.id,
            scope["method"],
            quote(scope["path"][:200], errors="replace"),
            record.status,
            seconds,
            record.note and f": {record.note}",
        )


def _as_api_error(error: Exception, record: Record) -> ApiError:
    if isinstance(error, ApiError):
        return error
    if isinstance(error, RequestError):
        return refusal(error)
    logger.error("%s met a fault of the server.", record.id, exc_info=error)
    return ApiError(500, f"The server failed. Its log has the cause, under the request id {record.id}.")
