"""Answer a file of requests in OpenAI's batch format. Run it again to go on after an interruption."""

import argparse
import signal
from pathlib import Path

from engine.cli.flags import add_engine_arguments, add_model_argument, engine_options
from engine.cli.reply_options import add_reply_arguments, server_config
from engine.config import EngineConfig
from engine.server.config import ReplyConfig


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_model_argument(parser)
    group = parser.add_argument_group("batch")
    group.add_argument("-i", "--input-file", type=Path, required=True, metavar="FILE", help="a request a line")
    group.add_argument("-o", "--output-file", type=Path, required=True, metavar="FILE", help="a result for each")
    add_reply_arguments(group, ReplyConfig)
    add_engine_arguments(parser)


def run(args: argparse.Namespace) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    engine_config, config = EngineConfig(**engine_options(args)), server_config(args)
    from engine.server.batch import run_batch

    run_batch(engine_config, config, args.input_file, args.output_file)
    return 0
