"""The flags of the subcommands that answer OpenAI's requests."""

import argparse
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields
from pathlib import Path
from typing import Any

from engine.cli.command_line import json_value
from engine.common.decoding import as_text
from engine.errors import ConfigError, InstallationError
from engine.server.config import LoraModule, ServerConfig
from engine.text.response_forms import CALL_FORMS, REASONING_FORMS
from engine.text.tokenizer import is_jinja

_LIBRARIES = ("fastapi", "prometheus_client", "pydantic", "pydantic_core", "starlette", "uvicorn")


def add_reply_arguments(group: argparse._ArgumentGroup) -> None:
    add = group.add_argument
    add("--served-model-name", nargs="+", metavar="NAME", help="what clients call the model (default: MODEL)")
    add("--chat-template", metavar="FILE|TEXT", help="a Jinja template to use instead of the model's")
    add("--tool-call-parser", choices=CALL_FORMS, help="how the model writes calls (default: as its template shows)")
    add("--reasoning-parser", choices=REASONING_FORMS, help="how it marks reasoning (default: the same)")
    add("--lora-modules", nargs="+", type=_module, default=(), metavar="NAME=PATH", help="adapters to serve as models")


def _module(text: str) -> LoraModule:
    given = json_value(text) if text.startswith("{") else dict(zip(("name", "path"), text.split("=", 1), strict=False))
    given = {name: value for name, value in given.items() if value is not None}
    texts = all(isinstance(value, str) and value for value in given.values())
    if not (texts and {"name", "path"} <= given.keys() <= set(LoraModule._fields)):
        raise argparse.ArgumentTypeError('each must be NAME=PATH, or {"name": "NAME", "path": "PATH"}')
    return LoraModule(**given)


def server_config(args: argparse.Namespace, **others: Any) -> ServerConfig:
    """From the flags that the command has, and `others` for the fields that no flag gives as it is."""
    if args.lora_modules and not getattr(args, "enable_lora", False):
        raise ConfigError("--lora-modules needs --enable-lora. Give both.")
    options = {field.name: getattr(args, field.name) for field in fields(ServerConfig) if field.name in args}
    options |= {"names": args.served_model_name or [args.model], "chat_template": read_template(args.chat_template)}
    return ServerConfig(**options, **others)


def read_template(given: str | None) -> str | None:
    if given is None or is_jinja(given):
        return given
    try:
        text = as_text(Path(given).read_bytes())
    except (OSError, UnicodeError) as error:
        raise ConfigError(f"--chat-template must be Jinja text, or a UTF-8 file of it: {error}") from None
    if not is_jinja(text):
        raise ConfigError(f"--chat-template must be Jinja text, or a UTF-8 file of it, and {given} holds none.")
    return text


@contextmanager
def importing_the_server() -> Iterator[None]:
    try:
        yield
    except ModuleNotFoundError as error:
        if error.name not in _LIBRARIES:
            raise
        raise InstallationError(
            f"The server needs {error.name}. Run `pip install fastapi uvicorn prometheus-client`."
        ) from None
