"""The options and limits of one server. docs/serving.md states each."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from engine.common.checks import setting
from engine.config import check
from engine.errors import ConfigError, flag
from engine.text.response_forms import CALL_FORMS, REASONING_FORMS

KEY_VARIABLES = ("ENGINE_API_KEY", "VLLM_API_KEY")
UPDATING_VARIABLES = ("ENGINE_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_ALLOW_RUNTIME_LORA_UPDATING")
DEV_VARIABLES = ("ENGINE_SERVER_DEV_MODE", "VLLM_SERVER_DEV_MODE")

DEFAULT_CONNECTIONS = 4096
MAX_ADAPTERS = 1024
MAX_N = 128
MAX_CHOICES = 1024
MAX_TOP_LOGPROBS = 20
MAX_MESSAGES = 4096
MAX_ENTRIES = 1024
"""Of logit_bias, stop_token_ids and other small collections."""


class LoraModule(NamedTuple):
    name: str
    path: str
    base_model_name: str | None = None


@dataclass(frozen=True)
class ReplyConfig:
    """What a batch has too."""

    names: Sequence[str]
    """What clients may call the model."""
    chat_template: str | None = setting(None, "a Jinja template to use instead of the model's", metavar="FILE|TEXT")
    tool_call_parser: str | None = setting(None, "how it writes calls (default: as the template)", choices=CALL_FORMS)
    reasoning_parser: str | None = setting(None, "how it marks reasoning (default: the same)", choices=REASONING_FORMS)
    lora_modules: Sequence[LoraModule] = ()


@dataclass(frozen=True)
class ServerConfig(ReplyConfig):
    host: str = setting("127.0.0.1", "0.0.0.0 opens the server to other machines")
    port: int = setting(8000, "0 takes a free one", span=(0, 65535))
    api_keys: Sequence[str] = setting((), secret=True)
    max_body_size: int = setting(8 * 2**20, "requests of more bytes get 413", span=(1,), sized=True)
    max_queue_length: int = setting(1024, "sequences held beyond --max-num-seqs; more get 429", span=(0,))
    max_connections: int | None = setting(
        None, f"past it, idle ones close and others get 503 (default: {DEFAULT_CONNECTIONS} or `ulimit -n`)", span=(1,)
    )
    client_timeout: float = setting(60, "seconds until a stalled client is dropped", span=(0, 86400), above=True)
    shutdown_timeout: float = setting(25, "seconds that open requests may go on after SIGTERM", span=(0, 86400))
    enable_log_requests: bool = setting(False, "log prompts too")
    enable_vllm_metrics: bool = setting(False, "also report metrics under vLLM's names")
    root_path: str = setting("", "the prefix under which a proxy serves the routes", metavar="PATH")
    allowed_origins: Sequence[str] = setting((), 'CORS: lets browsers in, as in ["https://app.example"] or ["*"]')
    allowed_methods: Sequence[str] = setting((), 'CORS: such as ["POST"]')
    allowed_headers: Sequence[str] = setting((), 'CORS: such as ["authorization"]')
    allow_credentials: bool = setting(False, "CORS: let pages send cookies")
    updates_adapters: bool = False
    """Clients may load and unload them."""
    resets_cache: bool = False
    """Clients may empty the prefix cache, which slows all others."""

    def __post_init__(self) -> None:
        replace(check, spell=flag).settings(self)
        if not all(name and name.isprintable() for name in self.names):
            check.refuse("--served-model-name", "printable and not empty", self.names)
        # To a socket, the empty string means every interface.
        if not self.host:
            check.refuse("--host", "an address or a host name", self.host)
        if not re.fullmatch(r"(/[\w.~%@:-]+)*", self.root_path):
            check.refuse("--root-path", "a path such as /models/llama", self.root_path)
        if not self.allowed_origins and (self.allowed_methods or self.allowed_headers or self.allow_credentials):
            raise ConfigError("The other CORS options need --allowed-origins. Name the origins, or leave them out.")
        for key in self.api_keys:
            check_api_key(key)
        check.integer("The number of --lora-modules", len(self.lora_modules), 0, MAX_ADAPTERS)
        taken = set(self.names)
        for module in self.lora_modules:
            if module.name in taken or not module.name.isprintable():
                check.refuse("Each name in --lora-modules", "printable and unlike any other model's", module.name)
            taken.add(module.name)


def permissions() -> dict[str, bool]:
    """The fields of ServerConfig that only the environment can set."""
    return {"updates_adapters": _switched_on(UPDATING_VARIABLES), "resets_cache": _switched_on(DEV_VARIABLES)}


def _switched_on(variables: Sequence[str]) -> bool:
    name = next((name for name in variables if name in os.environ), variables[0])
    value = os.environ.get(name, "").strip().lower() or "0"
    return check.choice(name, value, ("0", "1", "false", "true")) in ("1", "true")


def keys_from_environment() -> list[str]:
    return [os.environ[name] for name in KEY_VARIABLES if name in os.environ][:1]


def check_api_key(key: str) -> str:
    """An empty key is more often a secret that failed to arrive than a wish to have none."""
    if not key or not all("!" <= character <= "~" for character in key):
        raise ConfigError(
            "An API key must be one or more visible ASCII characters, with no space or line break. "
            f"Check --api-key, {' and '.join(KEY_VARIABLES)}."
        )
    return key
