"""The parser of every verb. It drops no option, where argparse's own keeps only the last of two."""

import argparse
from typing import Any


class Parser(argparse.ArgumentParser):
    """Its groups and its subparsers follow the same rules."""

    def __init__(self, **settings: Any) -> None:
        super().__init__(**settings, allow_abbrev=False)
        for name in (None, "store"):
            self.register("action", name, _StoreOnce)


class _StoreOnce(argparse.Action):
    is_given = False

    def __call__(self, parser: object, namespace: argparse.Namespace, value: object, option: str | None = None) -> None:
        if self.is_given and (first := getattr(namespace, self.dest)) != value:
            raise argparse.ArgumentError(self, f"takes one value, and was given {first} and {value}. Leave one out")
        self.is_given = True
        setattr(namespace, self.dest, value)
