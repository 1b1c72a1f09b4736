"""Who is let in: the key, the queue's limit, and the end of service. It lives on the event loop."""

import asyncio
import hmac
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from starlette.datastructures import Headers

from engine.server.api.errors import ApiError

_LARGEST_BODIES = 64
# No request is refused for this much, so that large bodies cannot lock out small ones.
_FREE_BYTES = 64 * 1024


@dataclass(eq=False)
class Ticket:
    """One open request."""

    revoked: "asyncio.Future[ApiError]"
    seats: int = 0
    body_bytes: int = 0

    def revoke(self, error: ApiError) -> None:
        if not self.revoked.done():
            self.revoked.set_result(error)


class Admission:
    """A sequence holds a seat from before it is tokenised until its last byte is sent."""

    def __init__(self, capacity: int, connections: int, max_body_size: int) -> None:
        self._free_bytes = _LARGEST_BODIES * max_body_size
        self.capacity, self.taken = capacity, 0
        # Some connections are left over, so that probes are answered under any load.
        self._most_requests = connections - min(connections // 8, 64)
        self.closed_because: str | None = None
        """Once it is set, new requests are refused."""
        self.tickets: set[Ticket] = set()

    def require_open(self) -> None:
        if self.closed_because:
            raise ApiError(503, self.closed_because, code="unavailable")

    def require_room(self, seats: int) -> None:
        if self.taken + seats > self.capacity:
            message = f"The queue is full ({self.taken} of {self.capacity} sequences). Try again shortly."
            raise ApiError(429, message, code="queue_full")

    @contextmanager
    def enter(self) -> Iterator[Ticket]:
        self.require_open()
        self.require_room(1)
        if len(self.tickets) >= self._most_requests:
            message = f"The server has its limit of {self._most_requests} open requests. Try again shortly."
            raise ApiError(429, message, code="queue_full")
        self.tickets.add(ticket := Ticket(asyncio.get_running_loop().create_future()))
        try:
            yield ticket
        finally:
            self.tickets.remove(ticket)
            self.taken -= ticket.seats
            self._free_bytes += ticket.body_bytes

    def seat(self, ticket: Ticket, seats: int) -> None:
        """Bring a ticket up to this many seats."""
        self.require_room(seats - ticket.seats)
        self.taken += seats - ticket.seats
        ticket.seats = seats

    def hold(self, ticket: Ticket, body_bytes: int) -> None:
        """Count the body that a ticket has sent so far."""
        if (more := max(0, body_bytes - _FREE_BYTES) - ticket.body_bytes) > self._free_bytes:
            raise ApiError(429, "The server holds its limit of large bodies. Try again shortly.", code="queue_full")
        self._free_bytes -= more
        ticket.body_bytes += more

    def evict(self, reason: str) -> None:
        """Refuse new requests, and fail the open ones."""
        self.closed_because = reason
        for ticket in self.tickets:
            ticket.revoke(ApiError(503, reason, code="unavailable"))


def authorise(headers: Headers, keys: Sequence[str]) -> str:
    """The key that was presented, which owns a prefix cache even where the server asks for none."""
    scheme, _, credential = headers.get("authorization", "").partition(" ")
    presented = {credential.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")}
    if keys:
        presented = {each for each in presented if any(hmac.compare_digest(each.encode(), k.encode()) for k in keys)}
        if not presented:
            message = "The API key is missing or wrong. Send it as `Authorization: Bearer KEY` or `x-api-key: KEY`."
            raise ApiError(401, message, code="invalid_api_key")
    elif scheme.lower() != "bearer":  # It is for a proxy in front, and tells clients apart all the same.
        presented.add(headers.get("authorization", ""))
    return "\n".join(sorted(presented - {""}))
