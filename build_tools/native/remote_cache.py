"""Sharing compilations between machines, through ccache's remote storage."""

import os
import re
from dataclasses import replace

from build_tools.native.toolchain import Toolchain
from build_tools.support import buildkite
from build_tools.support.console import log
from build_tools.support.errors import UsageError

VARIABLE = "ENGINE_REMOTE_CACHE"

_STORAGE = "CCACHE_REMOTE_STORAGE"
_SETTING = re.compile(r"(?P<url>(?:http|redis|file)://[^\s|]+)(?P<read_only> +read-only)?")


def configured_storage() -> str | None:
    """The user's setting, as ccache takes it. A pull request's build only reads."""
    if not (value := os.environ.get(VARIABLE, "").strip()):
        return None
    if not (match := _SETTING.fullmatch(value)):  # The value may hold a password, so it is not shown.
        raise UsageError(
            f'{VARIABLE} must be one http://, redis:// or file:// address, and then " read-only" or nothing. '
            "ccache speaks no TLS, so for https:// name a local proxy."
        )
    return f"{match['url']} read-only" if match["read_only"] or buildkite.is_pull_request() else match["url"]


def with_storage(toolchain: Toolchain, storage: str) -> Toolchain:
    if not toolchain.ccache:
        log.warning("Warning: %s has no effect, as this machine has no ccache.", VARIABLE)
        return toolchain
    # ccache keeps what it fetches. Under a name of its own, a build that must compile for itself never finds it.
    return replace(toolchain, variables={**toolchain.variables, _STORAGE: storage, "CCACHE_NAMESPACE": "shared"})


def key_suffix(toolchain: Toolchain) -> str:
    """Likewise for our own cache, of what may hold another machine's objects."""
    return "-shared" if _STORAGE in toolchain.variables else ""
