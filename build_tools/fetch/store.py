"""Getting a locked file: from the cache, or else from the user's indexes and channels."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from pathlib import Path

from build_tools.descriptions.locks import LockedFile
from build_tools.fetch.condarc import read_condarc
from build_tools.fetch.http import Client, FetchError, local_path, redacted
from build_tools.fetch.index import IndexFile, list_files
from build_tools.fetch.settings import pip_settings
from build_tools.support import manifest
from build_tools.support.cache import Cache
from build_tools.support.console import log
from build_tools.support.disk import is_full
from build_tools.support.errors import ToolError, how_to
from build_tools.support.files import fingerprint, sha256_file


class Store:
    """Downloads, kept in the cache under their sha256."""

    def __init__(self, cache: Cache | None = None, offline: bool = False) -> None:
        self.cache = cache or Cache.from_environment()
        self.offline = offline

    @cached_property
    def client(self) -> Client:
        return Client(pip_settings())

    def cached(self, sha256: str) -> Path | None:
        folder = self.cache.find("downloads", sha256, _is_as_named)
        return folder and _only_file(folder)

    def fetch(self, file: LockedFile) -> Path:
        if cached := self.cached(file.sha256):
            return cached
        self.require_online([file.filename])
        if file.subdir:
            condarc = read_condarc()
            urls = [f"{channel}/{file.subdir}/{file.filename}" for channel in condarc.channel_urls]
            return self._land(Client(condarc.over(self.client.settings)), urls, file.filename, file.sha256)
        offers = list_files(file.name, self.client, strict=False)
        if not (urls := [offer.url for offer in offers if offer.filename == file.filename]):
            raise FetchError(f"no configured index offers {file.filename}. Check `pip config list`, and your mirror.")
        return self._land(self.client, urls, file.filename, file.sha256)

    def download(self, file: IndexFile, client: Client | None = None) -> Path:
        """A file that no lock names, checked against the hash that its index publishes, if any."""
        if file.sha256 and (cached := self.cached(file.sha256)):
            return cached
        self.require_online([file.filename])
        return self._land(client or self.client, [file.url], file.filename, file.sha256)

    def sha256_of(self, file: IndexFile) -> str:
        """The hash that the index publishes, or else that of the file itself."""
        return file.sha256 or sha256_file(local_path(file.url) or self.download(file))

    def require_online(self, missing: Iterable[str]) -> None:
        """Fail if these things would have to be fetched, and that is not allowed."""
        if self.offline and (listed := "".join(f"\n  {name}" for name in missing)):
            raise ToolError(
                f"the build is offline, and the cache in {self.cache.root} lacks:{listed}\n"
                f"Run {how_to('cache', 'fill')} where there is a network, and copy that folder here."
            )

    def _land(self, client: Client, urls: Sequence[str], filename: str, sha256: str | None) -> Path:
        key = sha256 or f"unhashed-{fingerprint(urls)}"

        def fill(folder: Path) -> None:
            # Outside the entry, so that it outlives a failure and the next run resumes it.
            partial = folder.with_name(f"{key}.part")
            for url in urls:
                try:
                    _download_checked(client, url, partial, filename, sha256)
                except OSError as error:
                    if is_full(error):
                        error.filename = partial
                        partial.unlink(missing_ok=True)
                    raise
                except FetchError as error:
                    if url is urls[-1]:
                        raise
                    log.warning("%s", error)
                else:
                    partial.replace(folder / filename)
                    return

        return _only_file(self.cache.entry("downloads", key, fill, _is_as_named))


def _download_checked(client: Client, url: str, partial: Path, filename: str, sha256: str | None) -> None:
    # Without a hash nothing could tell whether old and new parts belong together.
    if sha256 is None:
        partial.unlink(missing_ok=True)
    # The first mismatch may be the fault of what was resumed, or of one bad transfer.
    for _ in range(2):
        client.download(url, partial, filename)
        if sha256 is None or (found := sha256_file(partial)) == sha256:
            return
        partial.unlink()
    raise FetchError(
        f"{filename} from {redacted(url)} does not match its pin (sha256 {found}, expected {sha256}).\n"
        "The download was removed. Check your mirror."
    )


def _is_as_named(entry: Path) -> bool:
    return entry.name.startswith("unhashed-") or manifest.sha256_of(_only_file(entry)) == entry.name


def _only_file(folder: Path) -> Path:
    return next(folder.glob("[!.]*"))
