"""The flags of the subcommands that answer OpenAI's requests."""

import argparse
from pathlib import Path
from typing import Any

from engine.cli.command_line import json_value
from engine.cli.flags import add_flags, given_flags
from engine.common.decoding import as_text
from engine.errors import ConfigError
from engine.server.config import LoraModule, ReplyConfig, ServerConfig
from engine.text.chat import is_jinja


def add_reply_arguments(group: argparse._ArgumentGroup, owner: type[ReplyConfig]) -> None:
    add = group.add_argument
    add("--served-model-name", nargs="+", metavar="NAME", help="what clients call the model (default: MODEL)")
    add("--lora-modules", nargs="+", type=_module, default=(), metavar="NAME=PATH", help="adapters to serve as models")
    add_flags(group, owner)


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
    options = given_flags(args, ServerConfig, "lora_modules")
    options["chat_template"] = read_template(options.get("chat_template"))
    return ServerConfig(args.served_model_name or [args.model], **options, **others)


def read_template(given: str | None) -> str | None:
    if given is None or is_jinja(given):
        return given
    try:
        if not is_jinja(text := as_text(Path(given).read_bytes())):
            raise ValueError(f"{given} holds none.")
    except (OSError, ValueError) as error:
        raise ConfigError(f"--chat-template must be Jinja text, or a UTF-8 file of it: {error}") from None
    return text
