"""vLLM's `EngineArgs`, for scripts with a command line of their own."""

import argparse
from typing import Any

from engine.cli.flags import add_engine_arguments, engine_options
from engine.config import EngineConfig, own_options


class EngineArgs(EngineConfig):
    """The options of `LLM`, checked. Pass them on with `from_engine_args`, or as `LLM(**dataclasses.asdict(args))`."""

    def __init__(self, model: str = "", **options: Any) -> None:
        super().__init__(model, **own_options("EngineArgs", options))

    @staticmethod
    def add_cli_args(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        parser.add_argument("--model", help="a hub id or a folder")
        add_engine_arguments(parser)
        return parser

    @classmethod
    def from_cli_args(cls, args: argparse.Namespace) -> "EngineArgs":
        return cls(**engine_options(args))


AsyncEngineArgs = EngineArgs
