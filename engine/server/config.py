"""The options and limits of one server. docs/serving.md states each."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from engine.config import check
from engine.errors import ConfigError

KEY_VARIABLES = ("ENGINE_API_KEY", "VLLM_API_KEY")
UPDATING_VARIABLES = ("ENGINE_ALLOW_RUNTIME_LORA_UPDATING", "VLLM_ALLOW_RUNTIME_LORA_UPDATING")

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
class ServerConfig:
    names: Sequence[str]
    """What clients may call the model."""
    host: str = "127.0.0.1"
    port: int = 8000
    api_keys: Sequence[str] = field(default=(), repr=False)
    chat_template: str | None = None
    max_body_size: int = 8 * 2**20
    max_queue_length: int = 1024
    client_timeout: float = 60
    shutdown_timeout: float = 25
    log_prompts: bool = False
    max_connections: int | None = None
    """None is DEFAULT_CONNECTIONS, or as many as the limit of open files allows."""
    tool_call_parser: str | None = None
    reasoning_parser: str | None = None
    root_path: str = ""
    allowed_origins: Sequence[str] = ()
    allowed_methods: Sequence[str] = ()
    allowed_headers: Sequence[str] = ()
    allow_credentials: bool = False
    enable_vllm_metrics: bool = False
    lora_modules: Sequence[LoraModule] = ()
    updates_adapters: bool = False
    """Clients may load and unload them."""

    def __post_init__(self) -> None:
        if not all(name and name.isprintable() for name in self.names):
            check.refuse("--served-model-name", "printable and not empty", self.names)
        # To a socket, the empty string means every interface.
        if not self.host:
            check.refuse("--host", "an address or a host name", self.host)
        check.integer("--port", self.port, 0, 65535)
        check.integer("--max-body-size", self.max_body_size, 1)
        check.integer("--max-queue-length", self.max_queue_length, 0)
        if self.max_connections is not None:
            check.integer("--max-connections", self.max_connections, 1)
        check.number("--client-timeout", self.client_timeout, 0, 86400, above=True)
        check.number("--shutdown-timeout", self.shutdown_timeout, 0, 86400)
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


def updates_allowed() -> bool:
    name = next((name for name in UPDATING_VARIABLES if name in os.environ), UPDATING_VARIABLES[0])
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
