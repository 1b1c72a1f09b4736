"""Where conda packages come from: conda's and mamba's settings, then rattler's, which pixi shares."""

import os
import re
from dataclasses import replace
from pathlib import Path

from msgspec import Struct

from build_tools.fetch.settings import PipSettings
from build_tools.support.errors import UsageError
from build_tools.support.files import expanded, read_text
from build_tools.support.typed import convert

_CHANNEL = "conda-forge"
# Later files win.
_FILES = (
    *("/etc/conda/.condarc", "/etc/conda/condarc", "$MAMBA_ROOT_PREFIX/.condarc", "$CONDA_ROOT/.condarc"),
    *("~/.config/conda/.condarc", "~/.conda/.condarc", "~/.condarc", "~/.mambarc"),
    *("$CONDA_PREFIX/.condarc", "$CONDARC"),
)


class Condarc(Struct):
    channel_alias: str = ""
    channels: list[str] = []
    custom_channels: dict[str, str] = {}
    mirrored_channels: dict[str, list[str]] = {}
    proxy_servers: dict[str, str | bool | None] = {}
    ssl_verify: object = None

    @property
    def channel_urls(self) -> list[str]:
        """conda-forge, or its mirrors in the order to try them."""
        from rattler import Channel, Config

        default = Channel(_CHANNEL).base_url.rstrip("/")
        mirrors = {url.rstrip("/"): urls for url, urls in Config.load_from_default_locations("pixi").mirrors.items()}
        host = os.environ.get("CONDA_CHANNEL_ALIAS") or self.custom_channels.get(_CHANNEL) or self.channel_alias
        urls = (
            (host and [f"{host.rstrip('/')}/{_CHANNEL}"])
            or self.mirrored_channels.get(_CHANNEL)
            or [url for url in self.channels if re.fullmatch(rf"\w+://.*/{_CHANNEL}/?", url)]
            or mirrors.get(default)
            or [default]
        )
        return [os.path.expandvars(url).rstrip("/") for url in urls]

    def over(self, pip: PipSettings) -> PipSettings:
        """pip's settings, with conda's proxy and CA where it has them."""
        cert, proxy = os.environ.get("CONDA_SSL_VERIFY") or self.ssl_verify, self.proxy_servers.get("https")
        cert = cert if isinstance(cert, str) and Path(cert).exists() else pip.cert
        return replace(pip, cert=cert, proxy=str(proxy) if proxy else pip.proxy)


def read_condarc() -> Condarc:
    import yaml

    merged, condarc = dict[object, object](), Condarc()
    # Unlike pathlib's, this `isfile` bears with a user who may not look into their home.
    for path in filter(os.path.isfile, (expanded(os.path.expandvars(name)) for name in _FILES)):
        try:
            merged |= dict(yaml.safe_load(read_text(path)) or {})
        except (yaml.YAMLError, ValueError, TypeError) as error:
            raise UsageError(f"{path} is not valid: {error}\nCorrect it.") from None
        given = {str(key): value for key, value in merged.items() if value}
        condarc = convert(given, Condarc, path, "Correct it.")
    return condarc
