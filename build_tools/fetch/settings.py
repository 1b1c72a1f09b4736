"""Where packages come from: the user's own pip and conda settings, as those tools read them."""

import functools
import json
import os
import re
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from build_tools.support.errors import UsageError
from build_tools.support.files import expanded, read_text
from build_tools.support.process import run

_CHANNEL = "conda-forge"
_CONDARC_KINDS = {
    "channel_alias": (str, "an address"),
    "channels": (list, "a list of channels"),
    "custom_channels": (dict, "a map from channels to addresses"),
    "mirrored_channels": (dict, "a map from channels to lists of addresses"),
    "proxy_servers": (dict, "a map from schemes to addresses"),
}
# Later files win.
_CONDARC_FILES = (
    *("/etc/conda/.condarc", "/etc/conda/condarc", "$MAMBA_ROOT_PREFIX/.condarc", "$CONDA_ROOT/.condarc"),
    *("~/.config/conda/.condarc", "~/.conda/.condarc", "~/.condarc", "~/.mambarc"),
    *("$CONDA_PREFIX/.condarc", "$CONDARC"),
)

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


@dataclass(frozen=True)
class CondaSettings:
    channel_urls: list[str]  # conda-forge, or its mirrors in the order to try them
    cert: str | None
    proxy: str | None


def conda_settings() -> CondaSettings:
    """Follow conda's and mamba's settings, then rattler's (which pixi shares), then rattler's default."""
    from rattler import Channel, Config

    condarc = _condarc()
    default = Channel(_CHANNEL).base_url.rstrip("/")
    rattler_mirrors = {
        url.rstrip("/"): urls for url, urls in Config.load_from_default_locations("pixi").mirrors.items()
    }
    host = (
        os.environ.get("CONDA_CHANNEL_ALIAS")
        or (condarc.get("custom_channels") or {}).get(_CHANNEL)
        or condarc.get("channel_alias")
    )
    urls = (
        (host and [f"{host.rstrip('/')}/{_CHANNEL}"])
        or (condarc.get("mirrored_channels") or {}).get(_CHANNEL)
        or [url for url in condarc.get("channels") or [] if re.fullmatch(rf"\w+://.*/{_CHANNEL}/?", url)]
        or rattler_mirrors.get(default)
        or [default]
    )
    cert = os.environ.get("CONDA_SSL_VERIFY") or condarc.get("ssl_verify")
    return CondaSettings(
        channel_urls=[os.path.expandvars(url).rstrip("/") for url in urls],
        cert=cert if isinstance(cert, str) and Path(cert).exists() else None,
        proxy=(condarc.get("proxy_servers") or {}).get("https"),
    )


def _condarc() -> dict[str, Any]:
    import yaml

    merged: dict[str, Any] = {}
    for name in _CONDARC_FILES:
        # Unlike pathlib's, these functions bear with a user who has no home, or may not look into it.
        path = Path(os.path.expanduser(os.path.expandvars(name)))  # noqa: PTH111
        if os.path.isfile(path):  # noqa: PTH113
            try:
                merged.update(yaml.safe_load(read_text(path)) or {})
                for key, (kind, description) in _CONDARC_KINDS.items():
                    if merged.get(key) and not isinstance(merged[key], kind):
                        raise TypeError(f"{key} must be {description}.")
            except (yaml.YAMLError, ValueError, TypeError) as error:
                raise UsageError(f"{path} is not a valid conda configuration: {error}\nCorrect it.") from None
    return merged
