"""Where wheels come from: the user's own pip settings, as pip reads them."""

import functools
import json
import os
import sys
from dataclasses import dataclass
from pathlib import Path

from build_tools.support.files import expanded
from build_tools.support.process import run

# pip has no API, and `pip config` shows neither its defaults nor which source wins. So ask its own parser,
# in a process of its own. The pin on pip keeps this working.
_ASK_PIP = """
import json
from pip._internal.commands import create_command
o, _ = create_command("install").parse_args([])
print(json.dumps(dict(
    index_urls=[] if o.no_index else [o.index_url, *o.extra_index_urls], find_links=o.find_links, cert=o.cert,
    client_cert=o.client_cert, proxy=o.proxy or None, trusted_hosts=o.trusted_hosts, retries=o.retries,
    timeout=o.timeout or 86400,  # To pip, 0 means no limit.
)))
"""


@dataclass(frozen=True)
class PipSettings:
    index_urls: list[str]
    find_links: list[str]
    cert: str | None
    client_cert: str | None
    proxy: str | None
    trusted_hosts: list[str]
    timeout: float
    retries: int

    def uv_variables(self, main_index_first: bool) -> dict[str, str]:
        """The same settings for uv, which reads none of pip's. Variables keep passwords off the command line.

        pip takes the best version from anywhere. With `main_index_first`, the other indexes only fill gaps and local
        folders are left out, so that what one machine happens to have cannot change a lock.
        """
        links = [] if main_index_first and self.index_urls else self.find_links
        variables = {
            "UV_INDEX_STRATEGY": "unsafe-first-match" if main_index_first else "unsafe-best-match",
            # uv asks its default index last.
            "UV_INDEX": " ".join(self.index_urls[:-1]),
            "UV_DEFAULT_INDEX": "".join(self.index_urls[-1:]),
            "UV_FIND_LINKS": ",".join(filter(None, map(_for_uv, links))),
            "UV_INSECURE_HOST": " ".join(self.trusted_hosts),
            "UV_HTTP_TIMEOUT": str(max(30, round(self.timeout))),
            "UV_SYSTEM_CERTS": "1",
            "SSL_CERT_FILE": self.cert or os.environ.get("REQUESTS_CA_BUNDLE"),
            "SSL_CLIENT_CERT": self.client_cert,
            "HTTP_PROXY": self.proxy,
            "HTTPS_PROXY": self.proxy,
        }
        return {name: value for name, value in variables.items() if value}


def _for_uv(link: str) -> str | None:
    """Unlike pip, uv expands no `~` and stops at a folder that is missing. It may also run in another folder."""
    if "://" in link:
        return link
    path = expanded(link)
    return str(path) if path.exists() else None


def pip_settings(python: str | Path = sys.executable) -> PipSettings:
    return _ask_pip(str(python), frozenset(os.environ.items()))


@functools.cache
def _ask_pip(python: str, _variables: object) -> PipSettings:
    # A failure's message shows the first two arguments, which should not be the script.
    answer = run([python, "-Wignore", "-c", _ASK_PIP], cure="Check pip's settings with `pip config debug`.")
    return PipSettings(**json.loads(answer.splitlines()[-1]))
