"""Serve a model over HTTP, with OpenAI's and Anthropic's APIs."""

import argparse
import signal

from engine.cli.flags import add_engine_arguments, add_model_argument, add_settled_flags, engine_options
from engine.cli.reply_options import add_reply_arguments, server_config
from engine.common.vllm_options import SERVER_OPTIONS, without_settled
from engine.config import EngineConfig
from engine.server.config import KEY_VARIABLES, ServerConfig, keys_from_environment, permissions


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    group = parser.add_argument_group("server")
    group.add_argument("--api-key", nargs="+", metavar="KEY", help=f"require one (default: ${KEY_VARIABLES[0]})")
    add_reply_arguments(group, ServerConfig)
    add_settled_flags(group, SERVER_OPTIONS)
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    # As a container's first process, it would ignore SIGTERM for as long as the model loads.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    without_settled(vars(args), SERVER_OPTIONS)
    engine_config = EngineConfig(**engine_options(args))
    config = server_config(args, api_keys=args.api_key or keys_from_environment(), **permissions())
    from engine.server.lifecycle import serve

    serve(engine_config, config)
    return 0
