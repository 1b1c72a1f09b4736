"""Who is let in: the queue's limit, and the end of service. It lives on the event loop."""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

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


class Admission:
    """A sequence holds a seat from before it is tokenised until its last byte is sent."""

    def __init__(self, capacity: int, connections: int, max_body_size: int) -> None:
        self._free_bytes = _LARGEST_BODIES * max_body_size
        self.capacity, self.taken = capacity, 0
        # Some connections are left over, so that probes are answered under any load.
        self._most_requests = connections - min(connections // 8, 64)
        self.closed_because: str | None = None
        """Once it is set, new requests are refused."""
        self._tickets: set[Ticket] = set()

    @property
    def open_requests(self) -> int:
        return len(self._tickets)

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
        if self.open_requests >= self._most_requests:
            message = f"The server has its limit of {self.open_requests} open requests. Try again shortly."
            raise ApiError(429, message, code="queue_full")
        self._tickets.add(ticket := Ticket(asyncio.get_running_loop().create_future()))
        try:
            yield ticket
        finally:
            self._tickets.remove(ticket)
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
        for ticket in self._tickets:
            if not ticket.revoked.done():
                ticket.revoked.set_result(ApiError(503, reason, code="unavailable"))
