"""Taking the wheel that fits an environment from one of our indexes."""

from dataclasses import replace
from pathlib import Path
from urllib.parse import quote

from msgspec import Struct
from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name, parse_wheel_filename
from packaging.version import Version

from build_tools.audit.report import several
from build_tools.descriptions.host import Host
from build_tools.fetch.http import Client, NotFoundError, local_path, redacted
from build_tools.fetch.index import IndexFile
from build_tools.fetch.store import Store
from build_tools.shipping.index.channels import Channel
from build_tools.shipping.index.listing import JSON_PAGE, Entry, Page
from build_tools.support.console import log
from build_tools.support.errors import ToolError, UsageError
from build_tools.support.typed import parse_json


class _Project(Struct):
    name: str


class _Projects(Struct):
    projects: list[_Project]


class Index:
    """The page in DIR/simple/ has every wheel, so it also serves a torch that has no channel yet."""

    def __init__(self, address: str, host: Host, channel: Channel, store: Store) -> None:
        self._host, self._channel, self._store = host, channel, store
        folder = local_path(address)
        root = (folder.absolute().as_uri() if folder else address).rstrip("/").removesuffix("/simple")
        above, _, last = root.rpartition("/")
        self._root = above if Channel.named(last.replace("%2B", "+")) else root
        self.address = redacted(self._root)
        # So that the passwords in the address count for its files too.
        self._client = Client(replace(store.client.settings, index_urls=[self._root]))
        cure = "Name the root of an index that `index` wrote."
        try:
            text = self._client.read(f"{self._root}/simple/{JSON_PAGE}")
        except (NotFoundError, FileNotFoundError, NotADirectoryError):
            raise UsageError(f"{self.address} has no simple/{JSON_PAGE}, or does not let it be read. {cure}") from None
        self.names = {each.name for each in parse_json(text, _Projects, f"the list of {self.address}", cure).projects}

    def wheel(self, wanted: Requirement) -> Path:
        """The newest that fits, checked by its hash."""
        name, python = canonicalize_name(wanted.name), self._host.markers["python_version"]
        entries = self._entries(name) if name in self.names else []
        fitting = [entry for entry in entries if self._fits(entry)]
        allowed = set(wanted.specifier.filter(entry.version for entry in fitting))
        if not allowed:
            has = several((entry.filename for entry in reversed(entries)), shown=6) or "no such package"
            raise ToolError(
                f"{self.address} has no wheel of {wanted} for {self._channel} and Python {python}. It has {has}.\n"
                "Add one with build_matrix and index, or name the package's source and leave out --index."
            )
        best = max((entry for entry in fitting if entry.version in allowed), key=self._preference)
        log.info("Taking %s from %s", best.filename, self.address)
        url = f"{self._root}/simple/{name}/{quote(best.filename)}"
        file = IndexFile(best.filename, url, best.hashes.sha256, best.version, frozenset(), yanked=False)
        return self._store.download(file, self._client)

    def _entries(self, name: str) -> list[Entry]:
        where = f"the page of {name} on {self.address}"
        text = self._client.read(f"{self._root}/simple/{name}/{JSON_PAGE}")
        page = parse_json(text, Page, where, "Run `index` on it again.")
        entries = (*page.files, *page.in_channels)
        named = (entry for entry in entries if parse_wheel_filename(entry.filename)[0] == name)
        return sorted((entry for entry in named if "/" not in entry.filename), key=lambda entry: entry.version)

    def _rank(self, entry: Entry) -> int | None:
        tags = set(map(str, parse_wheel_filename(entry.filename)[3]))
        return next((place for place, tag in enumerate(self._host.tags) if tag in tags), None)

    def _fits(self, entry: Entry) -> bool:
        python = self._host.markers["python_full_version"].removesuffix("+")
        try:
            takes_python = SpecifierSet(entry.requires_python or "").contains(python, prereleases=True)
        except ValueError:
            return False
        return takes_python and entry.needs.fits(self._channel) and self._rank(entry) is not None

    def _preference(self, entry: Entry) -> tuple[Version, bool, int, Version, object]:
        is_home, build = entry.needs.home == self._channel, parse_wheel_filename(entry.filename)[2]
        return Version(entry.version.public), is_home, -(self._rank(entry) or 0), entry.version, build
