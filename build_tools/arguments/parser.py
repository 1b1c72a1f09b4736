"""A verb's command line, read from its function: `def run(wheel: Path = argument("FILE"), json: bool = flag("..."))`.

A parameter's name gives the option's. Its annotation says that a `Path` is expanded, that a list takes several values,
and that a dataclass is a group of further options. A parameter named `argv` gets the whole command line.
"""

import argparse
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, is_dataclass
from inspect import signature
from pathlib import Path
from typing import Any, get_args, get_origin

from build_tools.support.files import expanded

Reader = Callable[[str], object]


@dataclass(frozen=True)
class _Declared:
    settings: dict[str, Any]
    is_option: bool = True


def option(metavar: str | None, description: str, read: Reader | None = None, **settings: Any) -> Any:
    """`settings` are argparse's, and three more.

    `short` is a second flag, `variable` holds the default, and options with the same `one_of` exclude each other.
    """
    return _Declared({"metavar": metavar, "help": description, "type": read, **settings})


def flag(description: str, **settings: Any) -> Any:
    return _Declared({"action": "store_true", "help": description, **settings})


def argument(metavar: str, description: str | None = None, read: Reader | None = None, **settings: Any) -> Any:
    return _Declared(option(metavar, description or "", read, **settings).settings, is_option=False)


def call(function: Callable[..., Any], values: Mapping[str, object]) -> Any:
    """With the values that were parsed for its parameters."""
    kinds = {name: parameter.annotation for name, parameter in signature(function).parameters.items()}
    return function(**{name: values[name] if name in values else call(kind, values) for name, kind in kinds.items()})


class Parser(argparse.ArgumentParser):
    """It drops no option, where argparse's own keeps only the last of two."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False)
        self.register("action", None, _StoreOnce)
        self._choices: dict[str, Any] = {}

    def declare(self, function: Callable[..., Any]) -> None:
        for name, parameter in signature(function).parameters.items():
            if isinstance(declared := parameter.default, _Declared):
                self._add(name, parameter.annotation, declared.is_option, **declared.settings)
            elif isinstance(group := parameter.annotation, type) and is_dataclass(group):
                self.declare(group)
        self.set_defaults(run=function)

    def _add(
        self, name: str, kind: Any, is_option: bool, short: str = "", variable: str = "", one_of: str = "", **rest: Any
    ) -> None:
        if Path in (kind, *get_args(kind)):
            rest["type"] = rest["type"] or expanded
        if get_origin(kind) is list:
            rest = ({"action": "append", "default": []} if is_option else {"nargs": "+"}) | rest
        if variable:
            rest |= {"default": os.environ.get(variable) or None, "help": f"{rest['help']} (default: {variable})"}
        if one_of and one_of not in self._choices:
            self._choices[one_of] = self.add_mutually_exclusive_group()
        add = self._choices.get(one_of, self).add_argument
        if is_option:
            add(*filter(None, [short]), f"-{name}" if len(name) == 1 else f"--{name.replace('_', '-')}", **rest)
        else:  # argparse has no required=False for these, and with nargs="?" it misses one that follows an option.
            is_required, action = rest.pop("required", True), add(name, **rest)
            action.required &= is_required


class _StoreOnce(argparse.Action):
    is_given = False

    def __call__(self, parser: object, namespace: argparse.Namespace, value: object, option: str | None = None) -> None:
        if self.is_given and (first := getattr(namespace, self.dest)) != value:
            raise argparse.ArgumentError(self, f"takes one value, and was given {first} and {value}. Leave one out")
        self.is_given = True
        setattr(namespace, self.dest, value)
