"""Listing a project's files on the user's indexes (PEP 503 and PEP 691) and find-links."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import parse_qsl, unquote, urldefrag, urljoin, urlsplit

from msgspec import Struct, json
from msgspec.structs import replace
from packaging.tags import Tag
from packaging.utils import canonicalize_name, parse_sdist_filename, parse_wheel_filename
from packaging.version import Version

from build_tools.fetch.http import Client, FetchError, NotFoundError, local_path, redacted
from build_tools.fetch.settings import pip_settings
from build_tools.support.console import log

_JSON = "application/vnd.pypi.simple.v1+json"
_ACCEPT = f"{_JSON}, application/vnd.pypi.simple.v1+html;q=0.1, text/html;q=0.01"


@dataclass(frozen=True)
class IndexFile:
    filename: str
    url: str
    sha256: str | None
    version: Version
    tags: frozenset[Tag]
    yanked: bool

    def is_linux_wheel(self, processor: str) -> bool:
        platforms = (tag.platform for tag in self.tags)
        return any(
            name == "any" or (name.startswith(("manylinux", "linux")) and processor in name) for name in platforms
        )


class _Link(Struct):
    """As PEP 691 has it."""

    url: str
    hashes: dict[str, str | None] = {}
    yanked: bool | str | None = False


class _JsonPage(Struct):
    files: list[_Link]


def list_files(project: str, client: Client | None = None, *, strict: bool = True) -> list[IndexFile]:
    """Every file of a project, those on this machine first.

    Unless `strict`, one index may fail so long as another has files: right for a caller that knows the hash it wants.
    """
    client = client or Client(pip_settings())
    name = canonicalize_name(project)
    pages = [(link, "*") for link in client.settings.find_links]
    pages += [(f"{url.rstrip('/')}/{name}/", "index.html") for url in client.settings.index_urls]
    files: list[IndexFile] = []
    failure = None
    for page, in_folder in pages:
        try:
            files.extend(file for link in _links(client, page, in_folder) if (file := _describe(link, name)))
        except NotFoundError:
            continue
        except FetchError as error:
            failure = error
    if failure and (strict or not files):
        raise failure
    if failure:
        log.warning("%s", failure)
    return sorted(files, key=lambda file: local_path(file.url) is None)


def list_releases(project: str, client: Client | None = None) -> list[Version]:
    """The releases that are not yanked, oldest first, pre-releases included."""
    return sorted({file.version for file in list_files(project, client) if not file.yanked})


def _links(client: Client, page: str, in_folder: str) -> Iterator[_Link]:
    """If `page` is a folder on this machine, the pattern `in_folder` says which of its files count."""
    if (path := local_path(page)) is None:
        url, content_type, text = client.page(page, _ACCEPT)
        yield from _json_links(url, text) if content_type.lower().startswith(_JSON) else _Anchors(url, text).links
        return
    path = path.resolve()
    for file in filter(Path.is_file, sorted(path.glob(in_folder)) if path.is_dir() else [path]):
        if file.suffix in (".html", ".htm"):
            yield from _Anchors(file.as_uri(), file.read_text(encoding="utf-8", errors="replace")).links
        else:
            yield _Link(file.as_uri())


def _json_links(url: str, text: str) -> list[_Link]:
    try:
        return [replace(link, url=urljoin(url, link.url)) for link in json.decode(text, type=_JsonPage).files]
    except ValueError as error:
        raise FetchError(f"{redacted(url)} is not a package index page ({error}). Check pip's index-url.") from None


class _Anchors(HTMLParser):
    def __init__(self, url: str, text: str) -> None:
        super().__init__()
        self._base = url
        self.links: list[_Link] = []
        self.feed(text)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        attributes = dict(attrs)
        url = urljoin(self._base, attributes.get("href"))
        if tag == "base":
            self._base = url
        elif tag == "a" and attributes.get("href"):
            self.links.append(_Link(url, dict(parse_qsl(urlsplit(url).fragment)), "data-yanked" in attributes))


def _describe(link: _Link, project: str) -> IndexFile | None:
    filename = unquote(urlsplit(link.url).path).rpartition("/")[2]
    tags: frozenset[Tag] = frozenset()
    try:
        if filename.endswith(".whl"):
            name, version, _, tags = parse_wheel_filename(filename)
        else:
            name, version = parse_sdist_filename(filename)
    except ValueError:  # Pages also link to things that are no distribution.
        return None
    if name != project:
        return None
    # The hash will name a folder in the cache, and be compared as text.
    sha256 = (link.hashes.get("sha256") or "").lower() or None
    if sha256 and not re.fullmatch(r"[0-9a-f]{64}", sha256):
        raise FetchError(f"the index gives {redacted(link.url)} the malformed sha256 {sha256!r}. Check your mirror.")
    return IndexFile(filename, urldefrag(link.url).url, sha256, version, tags, bool(link.yanked))
