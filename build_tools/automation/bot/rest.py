"""What GitHub's and Buildkite's REST APIs share: bearer tokens, JSON, `Link` paging, rate limits and 5xx."""

import itertools
import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from time import sleep
from typing import Any

import requests

from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError

TIMEOUT_SECONDS = 30.0
ATTEMPTS = 5
MAX_PAGES = 30

_FORMS = {
    "an address": r"https?://\S+",
    "a token": r"[!-~]+",
    "a slug": r"[\w-]+",
    "OWNER/NAME": r"[\w.-]+/[\w.-]+",
    "a path": r".+",
}


class ApiError(ToolError):
    """A request failed. `status` is None when no usable answer came."""

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status

    @property
    def may_have_happened(self) -> bool:
        """Whether the service may have carried out the request all the same."""
        return self.status is None or self.status >= 500


class RestClient(ABC):
    """One service. Its token goes to no other address, and into no message."""

    name: str
    access_hint: str
    longest_wait_seconds: float

    def __init__(self, url_variable: str, token_variable: str, headers: Mapping[str, str]) -> None:
        self._url = variable(url_variable, "an address").rstrip("/")
        self._token = variable(token_variable, "a token")
        self._headers = {"User-Agent": "pinion-ci-bot", **headers}

    @abstractmethod
    def rate_limit_wait(self, response: requests.Response, attempt: int) -> float | None:
        """Return the seconds to wait if the response is a rate limit's refusal."""

    def call(
        self, method: str, path: str, *, params: Mapping[str, Any] | None = None, body: Any = None, once: bool = False
    ) -> Any:
        """Return the answer's JSON. With `once`, a request that may have been carried out is never sent again."""
        return self._send(method, self._url + path, params, body, once=once)[0]

    def pages(self, path: str, params: Mapping[str, Any]) -> Iterator[Any]:
        """Yield the items of a paged list."""
        url, query = self._url + path, {"per_page": 100, **params}
        for _ in range(MAX_PAGES):
            items, next_url = self._send("GET", url, query, None, once=False)
            yield from items
            if next_url is None:
                return
            if not next_url.startswith(self._url + "/"):
                raise ApiError(f"{self.name}'s next page of {path} is not under {self._url}. Check the API's address.")
            url, query = next_url, {}
        raise ApiError(f"{self.name} has more than {MAX_PAGES} pages of {path}, which is the most that the bot reads.")

    def _send(
        self, method: str, url: str, params: Mapping[str, Any] | None, body: Any, *, once: bool
    ) -> tuple[Any, str | None]:
        request = f"{method} {url.removeprefix(self._url).partition('?')[0]}"
        for attempt in itertools.count(1):
            wait = None
            try:
                response = requests.request(
                    method,
                    url,
                    params=params,
                    json=body,
                    headers=self._headers,
                    auth=self._authorize,
                    timeout=TIMEOUT_SECONDS,
                    # A redirected POST would turn into a GET and seem to succeed.
                    allow_redirects=method == "GET",
                )
                if 200 <= response.status_code < 300:
                    return response.json() if response.content else None, response.links.get("next", {}).get("url")
                error = self._refusal(request, response)
                wait = self.rate_limit_wait(response, attempt)
            except requests.RequestException as cause:
                error = ApiError(f"{self.name} gave no usable answer to {request} ({type(cause).__name__}).")
            if wait is None and error.may_have_happened and not once:
                wait = 2.0 ** (attempt - 1)
            if wait is None or attempt == ATTEMPTS:
                break
            if wait > self.longest_wait_seconds:
                raise ApiError(f"{self.name}'s rate limit lasts another {wait:.0f} s. Try again then.", error.status)
            log.info("%s Trying again in %.0f s.", error, wait)
            sleep(wait)
        raise error

    def _authorize(self, request: requests.PreparedRequest) -> requests.PreparedRequest:
        # As `auth` and not as a plain header, which an entry in ~/.netrc would replace.
        request.headers["Authorization"] = f"Bearer {self._token}"
        return request

    def _refusal(self, request: str, response: requests.Response) -> ApiError:
        try:
            answer = response.json()
            detail = f"{answer['message']} {answer.get('errors') or ''}"
        except (ValueError, KeyError, TypeError):
            detail = response.reason or ""
        detail = " ".join(detail.replace(self._token, "***").split())[:300].rstrip(".")
        denied = response.status_code in (401, 403, 404) and self.rate_limit_wait(response, 1) is None
        hint = f" {self.access_hint}" if denied else ""
        return ApiError(
            f"{self.name} answered {response.status_code} to {request}: {detail}.{hint}", response.status_code
        )


def number_header(response: requests.Response, name: str) -> int | None:
    """Return a header's value if it is a whole number."""
    value = response.headers.get(name, "")
    return int(value) if value.isdecimal() else None


def variable(name: str, form: str) -> str:
    value = os.environ.get(name, "").strip()
    if not re.fullmatch(_FORMS[form], value):
        # Never the value itself, which may be a token.
        problem = f"is not {form}" if value else "is not set"
        raise UsageError(f"{name} {problem}. The bot's settings are listed in docs/ci.md.")
    return value
