"""Reading from indexes and mirrors, which may be slow, flaky or local folders."""

import io
import os
import re
import shutil
import ssl
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from email.utils import parsedate_to_datetime
from pathlib import Path
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar
from urllib.parse import SplitResult, unquote, urlsplit

from build_tools.fetch.settings import PipSettings
from build_tools.support.console import log, progress
from build_tools.support.errors import ToolError
from build_tools.support.files import CHUNK

if TYPE_CHECKING:
    from requests import Response

P = ParamSpec("P")
T = TypeVar("T")

_FIRST_WAIT_S = 0.25
_LONGEST_WAIT_S = 60.0
_READ_SIZE = 1 << 16
_AS_STORED = {"Accept-Encoding": "identity"}
# No input comes near either limit. They end a response that never would.
_LARGEST_FILE = 8 << 30
_LARGEST_PAGE = 64 << 20
# A mirror that trickles never trips the socket's timeout, so it must deliver this much within each such period.
_LEAST_PROGRESS = 4096


class FetchError(ToolError):
    """A server did not deliver."""


class NotFoundError(FetchError):
    """The server answered that it has no such thing."""


class NoRangesError(FetchError):
    """The server sends whole files only."""


class _TransientError(Exception):
    def __init__(self, reason: str, wait_s: float = 0) -> None:
        super().__init__(reason)
        self.wait_s = wait_s


def local_path(url: str) -> Path | None:
    try:
        parts = urlsplit(url)
    except ValueError:
        raise _unusable(url) from None
    if parts.scheme == "file":
        return Path(unquote(parts.path))
    return None if parts.scheme else Path(os.path.expanduser(url))  # noqa: PTH111 (pathlib raises for an unknown user)


def redacted(text: str) -> str:
    """Text without the passwords, tokens and signed queries that addresses may hold."""
    return re.sub(r"(?<=://)[^/\s]*@|/t/[\w-]+(?=/)|\?\S*", "", text)


def _retried(attempt: Callable[Concatenate["Client", str, P], T]) -> Callable[Concatenate["Client", str, P], T]:
    def retrying(client: "Client", url: str, /, *arguments: P.args, **keywords: P.kwargs) -> T:
        failures = 0
        while True:
            try:
                return attempt(client, url, *arguments, **keywords)
            except _TransientError as error:
                if (failures := failures + 1) > client.settings.retries:
                    cure = "Check the network and your mirror settings, then run the command again."
                    raise FetchError(f"{redacted(url)} failed {failures} times ({error}). {cure}") from None
                wait_s = min(max(error.wait_s, _FIRST_WAIT_S * 2 ** (failures - 1)), _LONGEST_WAIT_S)
                log.warning("%s: %s. Trying again in %.2g s.", redacted(url), error, wait_s)
                time.sleep(wait_s)

    return retrying


class Client:
    """HTTP under pip's settings, with a bounded number of retries."""

    def __init__(self, settings: PipSettings) -> None:
        import requests  # Not before it is needed: a build with nothing to fetch should not wait for it.

        self.settings, self._session = settings, requests.Session()

    @_retried
    def page(self, url: str, accept: str) -> tuple[str, str, str]:
        """The final address, content type and text of a page."""
        with self._get(url, {"Accept": accept}) as response:
            body = b"".join(self._body(response, _LARGEST_PAGE))
            return response.url, response.headers.get("Content-Type", ""), body.decode(errors="replace")

    def read(self, url: str) -> bytes:
        """A small text file, here or on a server."""
        return path.read_bytes() if (path := local_path(url)) else self.page(url, "*/*")[2].encode()

    def open(self, url: str) -> io.BufferedIOBase:
        """A seekable file, of which only the parts that are read are fetched."""
        path = local_path(url)
        return path.open("rb") if path else io.BufferedReader(_RemoteFile(self, url), CHUNK // 4)

    @_retried
    def download(self, url: str, partial: Path, label: str) -> None:
        """Complete `partial`, keeping what an earlier attempt or process left in it."""
        if source := local_path(url):
            if not source.is_file():
                raise NotFoundError(f"{source} does not exist")
            shutil.copyfile(source, partial)
            return
        have = partial.stat().st_size if partial.exists() else 0
        with self._get(url, _AS_STORED | ({"Range": f"bytes={have}-"} if have else {})) as got:
            if got.status_code != 200 and _content_range(got)[0] != have:
                partial.unlink(missing_ok=True)
                raise _TransientError("it cannot resume")
            have = have if got.status_code == 206 else 0
            length = got.headers.get("Content-Length", "")
            log.debug("%s %s", "Resuming" if have else "Downloading", label)
            bar = progress(label, have + int(length) if length.isdecimal() else None, have, in_bytes=True)
            with partial.open("ab" if have else "wb") as file, bar as advance:
                for chunk in self._body(got, _LARGEST_FILE):
                    advance(file.write(chunk))

    @_retried
    def read_range(self, url: str, start: int, length: int) -> tuple[bytes, int]:
        """Some bytes of a file, and the size of the whole."""
        with self._get(url, _AS_STORED | {"Range": f"bytes={start}-{start + length - 1}"}) as got:
            first, size = _content_range(got)
            if got.status_code != 206 or first != start:
                raise NoRangesError(f"{redacted(url)} cannot be read in parts")
            return b"".join(self._body(got, length)), size

    @contextmanager
    def _get(self, url: str, headers: Mapping[str, str]) -> Iterator["Response"]:
        settings = self.settings
        with _explained(url):
            is_trusted = not {urlsplit(url).hostname, _origin(urlsplit(url))[1]}.isdisjoint(settings.trusted_hosts)
            response = self._session.get(
                url,
                headers=headers,
                auth=self._credentials(url),
                stream=True,
                timeout=settings.timeout,
                verify=False if is_trusted else settings.cert or _system_ca_bundle(),
                cert=settings.client_cert,
                proxies={"http": settings.proxy, "https": settings.proxy} if settings.proxy else None,
            )
        with response, _explained(url):
            status = f"HTTP {response.status_code}"
            if response.status_code in (408, 429) or response.status_code >= 500:
                raise _TransientError(status, _retry_after(response.headers.get("Retry-After", "")))
            if response.status_code in (403, 404, 410):  # Indexes on object stores answer 403 for a missing name.
                raise NotFoundError(f"{redacted(url)} answered {status}")
            if response.status_code not in (200, 206, 416):
                raise FetchError(f"{redacted(url)} answered {status}. Check the address and its credentials.")
            yield response

    def _credentials(self, url: str) -> tuple[str, str] | None:
        """As in pip: the address's own, or else those of the index on that server whose path is the most like it."""
        wanted = urlsplit(url)
        known = [wanted, *map(urlsplit, (*self.settings.index_urls, *self.settings.find_links))]
        known = [each for each in known if each.username and _origin(each) == _origin(wanted)]
        nearest = max(known, key=lambda it: len(os.path.commonpath([it.path or "/", wanted.path or "/"])), default=None)
        return nearest and (unquote(nearest.username or ""), unquote(nearest.password or ""))

    def _body(self, response: "Response", limit: int) -> Iterator[bytes]:
        received, checkpoint, since = 0, 0, time.monotonic()
        while chunk := response.raw.read1(_READ_SIZE, decode_content=True):
            received += len(chunk)
            if received > limit:
                raise FetchError(f"{redacted(response.url)} sent more than {limit} bytes. Check your mirror.")
            yield chunk
            if received - checkpoint >= _LEAST_PROGRESS:
                checkpoint, since = received, time.monotonic()
            elif time.monotonic() - since > self.settings.timeout:
                raise _TransientError("it stalled")


class _RemoteFile(io.RawIOBase):
    def __init__(self, client: Client, url: str) -> None:
        self._client, self._url, self._position = client, url, 0
        _, self._size = client.read_range(url, 0, 1)

    def seekable(self) -> bool:
        return True

    readable = seekable

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        length = min(len(buffer), self._size - self._position)
        data = self._client.read_range(self._url, self._position, length)[0] if length > 0 else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


@contextmanager
def _explained(url: str) -> Iterator[None]:
    from requests import exceptions
    from urllib3.exceptions import HTTPError, ProtocolError, ReadTimeoutError

    try:
        yield
    except exceptions.SSLError as error:
        cure = "Name your CA bundle in PIP_CERT."
        raise FetchError(f"{redacted(url)} failed the TLS check: {redacted(str(error))}\n{cure}") from None
    except ValueError:  # which is also what requests raises for an address that it cannot use
        raise _unusable(url) from None
    except (exceptions.RequestException, HTTPError) as error:
        reasons = {
            (exceptions.Timeout, ReadTimeoutError): "it stalled",
            (ProtocolError,): "the connection was cut",
            (exceptions.ProxyError,): "no connection to the proxy",
            (exceptions.ConnectionError,): "no connection",
        }
        reason = next((reasons[kinds] for kinds in reasons if isinstance(error, kinds)), redacted(str(error)))
        raise _TransientError(reason) from None


def _unusable(url: str) -> FetchError:
    # An unescaped password is the likeliest cause, and `redacted` cannot tell where that ends.
    return FetchError(
        f"{redacted(url.rpartition('@')[2])} is not a usable address, or its proxy's is not. "
        "Check pip's and conda's settings, and percent-encode any password in them."
    )


def _origin(address: SplitResult) -> tuple[str, str]:
    return address.scheme, address.netloc.rpartition("@")[2].lower()


def _system_ca_bundle() -> str | bool:
    """pip trusts the machine's store too, where requests alone would trust only certifi's."""
    named = os.environ.get("REQUESTS_CA_BUNDLE") or os.environ.get("CURL_CA_BUNDLE")
    return named or ssl.get_default_verify_paths().cafile or True


def _content_range(response: "Response") -> tuple[int, int]:
    match = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", response.headers.get("Content-Range", ""))
    return (int(match[1]), int(match[2])) if match else (-1, -1)


def _retry_after(value: str) -> float:
    try:
        return int(value) if value.isdecimal() else parsedate_to_datetime(value).timestamp() - time.time()
    except ValueError:
        return 0
