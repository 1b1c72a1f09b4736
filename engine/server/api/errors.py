"""An error, in OpenAI's shape and in Anthropic's."""

from collections.abc import Mapping
from typing import Any

from engine.errors import ContextLengthError, RequestError
from engine.loop.stream import Piece

_TYPES = {401: "authentication_error", 429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}
# The makers' clients otherwise send a request twice more after a 500.
_FINAL = {"X-Should-Retry": "false"}


class ApiError(Exception):
    def __init__(self, status: int, message: str, *, parameter: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.status, self.parameter, self.code = status, parameter, code
        self.headers = _FINAL if code == "generation_failed" else _HEADERS.get(status, {})

    def body(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": str(self), "type": kind, "param": self.parameter, "code": self.code}}

    def anthropic_body(self) -> dict[str, Any]:
        kind = _ANTHROPIC_TYPES.get(self.status, "invalid_request_error")
        named = f"{self.parameter}: " if self.parameter and self.parameter not in str(self) else ""
        return {"type": "error", "error": {"type": kind, "message": f"{named}{self}"}}


def as_api_error(error: ApiError | RequestError, names: Mapping[str, str]) -> ApiError:
    """With its parameter named as the client did."""
    error.parameter = names.get(error.parameter or "", error.parameter)
    code = "context_length_exceeded" if isinstance(error, ContextLengthError) else None
    return error if isinstance(error, ApiError) else ApiError(400, str(error), parameter=error.parameter, code=code)


def raise_failure(pieces: list[Piece]) -> list[Piece]:
    """Clients and proxies retry after a 500, which is futile where the request's own grammar failed."""
    for piece in pieces:
        if (request := piece.request).error:
            status = 400 if request.at_fault else 500
            raise ApiError(status, request.error, parameter=request.at_fault, code="generation_failed")
    return pieces
