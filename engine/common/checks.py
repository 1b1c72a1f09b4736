"""Checks of users' values, worded alike for engine options and requests."""

import math
import numbers
import reprlib
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from types import NoneType, UnionType
from typing import Any, NoReturn, get_args, get_origin

SEEDS = (-(2**63), 2**64 - 1)
_KINDS = {bool: "True or False", str: "a string", numbers.Integral: "an integer", Mapping: "a dictionary"}


def setting(default: Any, about: str = "", *, secret: bool = False, **rules: Any) -> Any:
    """A field whose check, and with `about` its flag, follow from its annotation and these rules.

    `span` holds a number's bounds, and `above` excludes the lower. `choices` are what a string may be, and `aliases`
    other words for them. The flag takes 4k if it is `sized`, may have a `short` form, and calls its value `metavar`.
    """
    return field(default=default, repr=not secret, metadata={"about": about, **rules})


@dataclass(frozen=True)
class Checks:
    """A check returns its value in the plain Python type, or raises `error(message, name)`."""

    error: Callable[[str, str], Exception]
    spell: Callable[[str], str] = str
    """How the user writes a name."""

    def refuse(self, name: str, expected: str, value: object) -> NoReturn:
        raise self.error(f"{self.spell(name)} must be {expected}, not {reprlib.repr(value)}.", name)

    def integer(self, name: str, value: object, low: int, high: float = math.inf) -> int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= int(value) <= high:
            self.refuse(name, f"an integer {_span(low, high)}", value)
        return int(value)

    def number(self, name: str, value: object, low: float, high: float = math.inf, *, above: bool = False) -> float:
        """With `above`, `low` itself is out of range. NaN always is."""
        real: Any = value if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
        if not low <= real <= high or (above and real == low):
            ceiling = "" if high == math.inf else f" and at most {high}"
            self.refuse(name, f"a number {f'above {low}{ceiling}' if above else _span(low, high)}", value)
        return float(real)

    def instance(self, name: str, value: object, kind: Any) -> Any:
        if not isinstance(value, kind):
            self.refuse(name, _KINDS.get(kind, f"a {kind.__name__}"), value)
        return value

    def flag(self, name: str, value: object) -> bool:
        return bool(self.instance(name, value, bool))

    def choice(self, name: str, value: object, choices: Collection[str]) -> str:
        if not isinstance(value, str) or value not in choices:
            self.refuse(name, f"one of {', '.join(choices)}", value)
        return value

    def settings(self, owner: Any) -> None:
        """Of a dataclass. Lists, and fields that take several types, are left to it."""
        for each in fields(owner):
            name, rules, value = each.name, each.metadata, getattr(owner, each.name)
            kind, *others = get_args(each.type) if isinstance(each.type, UnionType) else [each.type]
            if value is None and NoneType in others:
                continue
            if "choices" in rules:
                vars(owner)[name] = self.choice(name, rules.get("aliases", {}).get(str(value), value), rules["choices"])
            elif "span" in rules and kind is int:
                vars(owner)[name] = self.integer(name, value, *rules["span"])
            elif "span" in rules:
                vars(owner)[name] = self.number(name, value, *rules["span"], above="above" in rules)
            elif others in ([], [NoneType]) and (kind := get_origin(kind) or kind) is not Sequence:
                self.instance(name, value, numbers.Integral if kind is int else kind)

    def names(self, owner: str, given: Iterable[str], known: Collection[str]) -> None:
        for name in given:
            if name not in known:
                raise self.error(f"{owner} has no option {name}. Its options are {', '.join(known)}.", name)


def _span(low: float, high: float) -> str:
    return f"of at least {low}" if high == math.inf else f"from {low} to {high}"
