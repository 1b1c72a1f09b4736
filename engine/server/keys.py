"""Who a request comes from."""

import hmac
from collections.abc import Sequence

from starlette.datastructures import Headers

from engine.server.api.errors import ApiError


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
