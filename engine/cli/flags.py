"""Flags, from the settings that a dataclass declares."""

import argparse
from collections.abc import Mapping, Sequence
from dataclasses import Field, fields
from typing import Any, get_args, get_origin

from engine.cli.command_line import json_value, size
from engine.common.sampling_params import SamplingParams
from engine.common.vllm_options import ENGINE_OPTIONS, Settled
from engine.config import EngineConfig, own_options
from engine.errors import flag

GREEDY_FIRST = "The temperature is 0 unless a filter or a seed is given."
_SHORT = {"pipeline_parallel_size": ["-pp"], "data_parallel_size": ["-dp"]}


def add_flags(group: argparse._ArgumentGroup, owner: Any, *, with_defaults: bool = True) -> None:
    """One that is not given is left out of the namespace."""
    for each in _flagged(owner):
        names, about = [flag(each.name), *each.metadata.get("short", "").split()], each.metadata["about"]
        about += f" (default: {each.default})" if with_defaults and each.default else ""
        group.add_argument(*names, **_reading(each), default=argparse.SUPPRESS, help=about)


def given_flags(args: argparse.Namespace, owner: Any, *others: str) -> dict[str, Any]:
    """`others` are its fields for which the command has flags of its own."""
    names = [*(each.name for each in _flagged(owner)), *others]
    return {name: value for name in names if (value := getattr(args, name, None)) is not None}


def add_settled_flags(group: argparse._ArgumentGroup, settled: Settled) -> None:
    """They are left out of --help, where they would look like choices."""
    for name, values in settled.items():
        kind = type(values[0]) if values else str
        how: dict[str, Any] = (
            {"action": argparse.BooleanOptionalAction} if kind is bool else {"type": _number if kind is int else str}
        )
        group.add_argument(flag(name), *_SHORT.get(name, ()), **how, default=argparse.SUPPRESS, help=argparse.SUPPRESS)


def add_model_argument(parser: argparse.ArgumentParser, description: str = "a hub id or a folder") -> None:
    """With it comes --config, which may name the model too."""
    parser.add_argument("model", nargs="?", metavar="MODEL", help=description)
    parser.add_argument("--model", dest="named_model", metavar="MODEL", help="another way to give it")
    parser.add_argument("--config", metavar="FILE", help="options in YAML; those on the command line win")


def add_engine_arguments(parser: argparse.ArgumentParser) -> None:
    add_flags(group := parser.add_argument_group("engine"), EngineConfig)
    add_settled_flags(group, ENGINE_OPTIONS)


def engine_options(args: argparse.Namespace) -> dict[str, Any]:
    """The fields of EngineConfig that were given, the model among them."""
    return own_options("The engine", given_flags(args, EngineConfig, "model", "skip_tokenizer_init", *ENGINE_OPTIONS))


class EngineArgs(EngineConfig):
    """The options of `LLM`, checked, for a script with a command line of its own. `from_engine_args` takes them."""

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


def add_sampling_arguments(parser: argparse.ArgumentParser, description: str) -> argparse._ArgumentGroup:
    add_flags(group := parser.add_argument_group("sampling", description), SamplingParams, with_defaults=False)
    return group


def has_filter(params: SamplingParams) -> bool:
    return params.top_k > 0 or params.top_p < 1 or params.min_p > 0


def _flagged(owner: Any) -> list[Field[Any]]:
    return [each for each in fields(owner) if each.metadata.get("about")]


def _reading(setting: Field[Any]) -> dict[str, Any]:
    """How argparse reads its value."""
    rules, annotation = setting.metadata, setting.type
    kind, *others = get_args(annotation) if type(None) in get_args(annotation) else [annotation]
    if kind is bool:
        return {"action": argparse.BooleanOptionalAction}
    if "choices" in rules:
        return {"metavar": "|".join(rules["choices"])} if "aliases" in rules else {"choices": rules["choices"]}
    if kind in (int, float):
        return {"type": size if "sized" in rules else kind, "metavar": "N" if kind is int else "X"}
    if get_origin(kind) in (Mapping, Sequence):
        return {"type": json_value if get_origin(kind) is Mapping else _strings, "metavar": "JSON"}
    return {"nargs": "?", "const": True} if bool in others else {"metavar": rules.get("metavar")}


def _number(text: str) -> float | str:
    return int(text) if text.isdecimal() else float(text) if text.replace(".", "", 1).isdecimal() else text


def _strings(text: str) -> list[str]:
    if not isinstance(value := json_value(text), list) or not all(isinstance(each, str) for each in value):
        raise argparse.ArgumentTypeError('it must be a JSON list of strings, such as ["*"]')
    return value
