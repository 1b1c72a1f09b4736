"""Serve a model over HTTP, with OpenAI's and Anthropic's APIs."""

import argparse
import signal
from collections.abc import Callable

from engine.cli.command_line import json_value, size
from engine.cli.engine_options import add_engine_arguments, add_model_argument, add_settled_arguments, engine_options
from engine.cli.reply_options import add_reply_arguments, importing_the_server, server_config
from engine.common.vllm_options import SERVER_OPTIONS, without_settled
from engine.config import EngineConfig
from engine.server.config import (
    DEFAULT_CONNECTIONS,
    KEY_VARIABLES,
    ServerConfig,
    keys_from_environment,
    updates_allowed,
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    group = parser.add_argument_group("server")
    add = group.add_argument

    def option(flag: str, kind: Callable[[str], object], metavar: str, description: str) -> None:
        default = getattr(ServerConfig, flag.removeprefix("--").replace("-", "_"))
        add(flag, type=kind, default=default, metavar=metavar, help=f"{description} (default: %(default)s)")

    option("--host", str, "ADDRESS", "0.0.0.0 opens the server to other machines")
    option("--port", int, "PORT", "0 takes a free one")
    add_reply_arguments(group)
    add("--api-key", nargs="+", metavar="KEY", help=f"require one of these keys (default: ${KEY_VARIABLES[0]})")
    option("--max-body-size", size, "BYTES", "larger requests get 413")
    option("--max-queue-length", int, "N", "sequences held beyond --max-num-seqs; more get 429")
    add(
        "--max-connections",
        type=int,
        metavar="N",
        help=f"past it, idle ones are closed and others get 503 (default: {DEFAULT_CONNECTIONS}, within `ulimit -n`)",
    )
    option("--client-timeout", float, "SECONDS", "drop a client that stops sending or reading for this long")
    option("--shutdown-timeout", float, "SECONDS", "how long open requests may go on after SIGTERM")
    add(
        "--enable-log-requests",
        action=argparse.BooleanOptionalAction,
        default=False,
        dest="log_prompts",
        help="log prompts too",
    )
    add("--root-path", default="", metavar="PATH", help="the prefix under which a proxy serves the routes")
    add("--enable-vllm-metrics", action="store_true", help="also report metrics under vLLM's names")
    cors = parser.add_argument_group("CORS", "Browsers are let in only with --allowed-origins.").add_argument
    for what, example in (("origins", "https://app.example"), ("methods", "POST"), ("headers", "authorization")):
        cors(f"--allowed-{what}", type=_strings, default=(), metavar="JSON", help=f'such as ["{example}"] or ["*"]')
    cors("--allow-credentials", action="store_true", help="let pages send cookies")
    add_settled_arguments(group, SERVER_OPTIONS)
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    # As a container's first process, it would ignore SIGTERM for as long as the model loads.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    without_settled(vars(args), SERVER_OPTIONS)
    engine_config = EngineConfig(**engine_options(args))
    config = server_config(args, api_keys=args.api_key or keys_from_environment(), updates_adapters=updates_allowed())
    with importing_the_server():
        from engine.server.lifecycle import serve
    serve(engine_config, config)
    return 0


def _strings(text: str) -> list[str]:
    if not isinstance(value := json_value(text), list) or not all(isinstance(each, str) for each in value):
        raise argparse.ArgumentTypeError('it must be a JSON list of strings, such as ["*"]')
    return value
