"""Reading a command line, in vLLM's ways too: underscores, sizes such as 4k, JSON values and --config."""

import argparse
import json
import re
from collections import Counter
from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from engine.errors import ConfigError

_FLAG = re.compile(r"--[\w-]+(?==|$)")
_UNITS = {"k": 10**3, "m": 10**6, "g": 10**9, "K": 2**10, "M": 2**20, "G": 2**30}
_MAX_CONFIG_BYTES = 2**20


class CommandParser(argparse.ArgumentParser):
    """A repeated option adds to its list, or must say the same again. argparse would keep only the last."""

    def __init__(self, prog: str, **options: Any) -> None:
        super().__init__(prog, allow_abbrev=False, **options)
        self.register("action", None, _Store)
        self.register("action", argparse.BooleanOptionalAction, _Switch)
        self._given: dict[argparse.Action, object] = {}

    def note(self, action: argparse.Action, value: object) -> None:
        if (earlier := self._given.setdefault(action, value)) is not value and earlier != value:
            # The values may be secrets.
            self.error(f"{action.option_strings[0]} is given twice, with different values. Give it once.")


class _Store(argparse.Action):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        if self.nargs == "+":
            values = list(dict.fromkeys([*(getattr(namespace, self.dest, None) or ()), *values]))
        elif self.option_strings:
            parser.note(self, values)
        setattr(namespace, self.dest, values)


class _Switch(argparse.BooleanOptionalAction):
    def __call__(self, parser: Any, namespace: argparse.Namespace, values: Any, option_string: Any = None) -> None:
        super().__call__(parser, namespace, values, option_string)
        parser.note(self, getattr(namespace, self.dest))


def size(text: str) -> int:
    """4k is 4,000, and 4K is 4,096."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?)([kmgKMG])", text)
    return int(Decimal(match[1]) * _UNITS[match[2]]) if match else int(text)


def json_value(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=_once)
    except (ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is not valid JSON: {error}") from None


def _once(pairs: Sequence[tuple[str, Any]]) -> dict[str, Any]:
    if repeated := [name for name, count in Counter(name for name, _ in pairs).items() if count > 1]:
        raise ValueError(f"it sets {repeated[0]} twice")
    return dict(pairs)


def with_dashes(words: Sequence[str]) -> list[str]:
    end = words.index("--") if "--" in words else len(words)
    flags = [(word, _FLAG.match(word)) for word in words[:end]]
    return [flag[0].replace("_", "-") + word[flag.end() :] if flag else word for word, flag in flags] + [*words[end:]]


def config_flags(file: str, parser: argparse.ArgumentParser, words: Sequence[str]) -> list[str]:
    """The flags that a YAML file of options stands for, but for those that the command line's `words` give too."""
    import yaml

    class Loader(yaml.SafeLoader):
        def construct_mapping(self, node: Any, deep: bool = False) -> Any:
            _once([(str(key.value), None) for key, _ in node.value])
            return super().construct_mapping(node, deep)

    actions = parser._option_string_actions
    given = {actions.get(word.partition("=")[0]) for word in words} - {None}
    try:
        with Path(file).open("rb") as stream:
            content = stream.read(_MAX_CONFIG_BYTES + 1)
        if len(content) > _MAX_CONFIG_BYTES:
            raise ValueError(f"it is over the limit of {_MAX_CONFIG_BYTES} bytes")
        if any(isinstance(event, yaml.AliasEvent) for event in yaml.parse(content, yaml.SafeLoader)):
            raise ValueError("aliases are not supported")
        options = yaml.load(content, Loader) or {}
        if not isinstance(options, dict):
            raise ValueError("it must map options to values, as in `port: 8000`")
        named = _once([(str(name).replace("_", "-"), value) for name, value in options.items()])
        kept = {name: value for name, value in named.items() if actions.get(f"--{name}") not in given}
        return [word for name, value in kept.items() for word in _flag(name, value, parser)]
    except (OSError, ValueError, TypeError, RecursionError, yaml.YAMLError) as error:
        raise ConfigError(f"--config {file} cannot be used: {' '.join(str(error).split())}. Mend the file.") from None


def _flag(name: str, value: object, parser: argparse.ArgumentParser) -> list[str]:
    actions = parser._option_string_actions
    if (action := actions.get(flag := f"--{name}")) is None or name in ("config", "help"):
        raise ValueError(f"`{parser.prog}` has no option {name}")
    if value is None:
        return []
    if isinstance(value, bool) and action.nargs in (0, "?"):
        return [flag] if value else [f"--no-{name}"] * (f"--no-{name}" in actions)
    if isinstance(value, list) and action.nargs == "+":
        return [flag, *map(str, value)]
    if isinstance(value, list) and isinstance(action, argparse._AppendAction):
        return [f"{flag}={each}" for each in value]
    return [f"{flag}={json.dumps(value) if isinstance(value, dict | list) else value}"]
