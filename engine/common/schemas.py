"""Reads JSON schemas as pydantic and zod write them."""

import functools
import itertools
import json
import re
from collections.abc import Iterator, Mapping, Sized
from typing import Any
from urllib.parse import unquote

Schema = dict[str, Any]

# llguidance has patterns for these.
_ITS_FORMATS = {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid", "uri"}
_HEX, _OCTET = "[0-9a-fA-F]", "(25[0-5]|2[0-4][0-9]|1[0-9]{2}|[1-9]?[0-9])"
_FORMATS: dict[str, Schema] = {
    **{
        f"uuid{version}": {
            "pattern": f"^{_HEX}{{8}}-{_HEX}{{4}}-{version}{_HEX}{{3}}-[89abAB]{_HEX}{{3}}-{_HEX}{{12}}$"
        }
        for version in range(1, 9)
    },
    "base64": {"pattern": "^([A-Za-z0-9+/]{4})*([A-Za-z0-9+/]{2}==|[A-Za-z0-9+/]{3}=)?$"},
    "base64url": {"pattern": "^([A-Za-z0-9_-]{4})*([A-Za-z0-9_-]{2}(==)?|[A-Za-z0-9_-]{3}=?)?$"},
    "ipvanyaddress": {"anyOf": [{"format": "ipv4"}, {"format": "ipv6"}]},
    **{
        name: {"pattern": rf"^({_OCTET}\.){{3}}{_OCTET}/(3[0-2]|[12]?[0-9])$"}
        for name in ("ipv4network", "ipv4interface")
    },
}
# llguidance has no look-ahead. These are how zod's patterns begin, and what says as much without it.
_LOOK_AHEADS: dict[str, Schema] = {
    r"^(?!\.)(?!.*\.\.)": {"pattern": r"^([^.]+\.?)*$"},
    r"^(?=.{1,253}\.?$)": {"minLength": 1, "maxLength": 253},
}
_ZODS_DURATION = r"^P(?:(\d+W)|(?!.*W)"
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
# llguidance 1.6 drops all of a pattern that follows a literal which JSON escapes. So such a literal is put in a class
# with a character that the reply is then given no way to write.
UNWRITABLE = r"\x01"
_ATOM = re.compile(r"(?s)\[\^?\]?(?:\\.|\[:\w+:\]|[^]\\])*\]?|\\[xuU]\{\w*\}|\\x\w\w|\\u\w{4}|\\.|[\x00-\x1f\"]")
_ESCAPED = re.compile(r'(?s)\[?(?:\\?[\x00-\x1f"]|\\[\\nrtf]|\\[xuU]\{?0*(?:22|5[cC]|[9aAcCdD])\}?)\]?')
_LARGEST = 1e18
_LARGEST_SET = 8
_MOST_OPTIONS, _MOST_KEYS = 256, 1024
# Parsers read shapes between steps, so one may copy only this many entries. Following a part costs the second.
_SHAPE_BUDGET, _COST_OF_A_PART = 2**18, 128

_HOLD_SCHEMAS = {"items", "prefixItems", "additionalItems", "additionalProperties", "anyOf", "allOf", "oneOf"}
_NAME_SCHEMAS = {"properties", "patternProperties", "$defs", "definitions"}
_TYPES = {dict: "object", list: "array", str: "string", bool: "boolean", int: "integer", float: "number"}
_ALL_TYPES = frozenset({*_TYPES.values(), "null"})
_NOTES = {"title", "description", "default", "examples", "type", "properties", "required", "$defs", "definitions"}


def enforceable(schema: Any, root: Any) -> Any:
    """The schema in words that llguidance knows. All that fits the result fits the schema, formats aside."""
    if isinstance(schema, list | tuple):
        return [enforceable(each, root) for each in schema]
    if not isinstance(schema, Mapping):
        return schema
    if schema.get("not") in ({}, True):
        return False
    plain = dict(schema)
    if isinstance(options := plain.get("anyOf"), list):
        # pydantic's Decimal is a number, or a string whose pattern looks ahead.
        possible = [each for each in options if not _looks_around(each)]
        plain["anyOf"] = possible if any(each != {"type": "null"} for each in possible) else options
    if (
        "oneOf" in plain
        and "anyOf" not in plain
        and isinstance(tag := _part(plain, "discriminator").get("propertyName"), str)
    ):
        # The tag tells the options apart only if it is there, and pydantic lets it have a default.
        plain["anyOf"] = [{"allOf": [each, {"required": [tag]}]} for each in plain.pop("oneOf")]
    _name_keys(plain, root)
    _spell_out_set(plain, root)
    for key, value in plain.items():
        if key in _HOLD_SCHEMAS:
            plain[key] = enforceable(value, root)
        elif key in _NAME_SCHEMAS and isinstance(value, Mapping):
            spell = _without_escaped_literals if key == "patternProperties" else str
            plain[key] = {spell(name): enforceable(each, root) for name, each in value.items()}
        elif key.lower().endswith(("maximum", "minimum")) and isinstance(value, float):
            plain[key] = min(value, _LARGEST) if key.lower().endswith("maximum") else max(value, -_LARGEST)
    return _with_known_strings(plain)


def _looks_around(schema: Any) -> bool:
    return isinstance(schema, Mapping) and bool(
        _LOOK_AROUND.search(str(_with_known_strings(dict(schema)).get("pattern")))
    )


def _with_known_strings(schema: Schema) -> Schema:
    form, pattern, more = schema.get("format"), schema.get("pattern"), []
    # zod's times have no zone, which the format demands.
    if isinstance(form, str) and (form not in _ITS_FORMATS or (pattern and form == "time")):
        del schema["format"]
        more += [_FORMATS[form]] if form in _FORMATS and not pattern else []
    if isinstance(pattern, str):
        if start := next(filter(pattern.startswith, _LOOK_AHEADS), None):
            schema["pattern"] = "^" + pattern.removeprefix(start)
            more.append(_LOOK_AHEADS[start])
        elif form == "duration" and pattern.startswith(_ZODS_DURATION):
            del schema["pattern"]
    if isinstance(pattern := schema.get("pattern"), str):
        schema["pattern"] = _without_escaped_literals(pattern)
    return schema | {"allOf": [*schema.get("allOf", ()), *more]} if more else schema


def _without_escaped_literals(pattern: str) -> str:
    return _ATOM.sub(lambda atom: f"[{atom[0]}{UNWRITABLE}]" if _ESCAPED.fullmatch(atom[0]) else atom[0], pattern)


def _name_keys(schema: Schema, root: Any) -> None:
    """`propertyNames`, as a dictionary or record has it, becomes properties or a pattern."""
    if "propertyNames" not in schema:
        return
    options = Shape(schema["propertyNames"], root).options
    rules = {
        key: value for each in options for key, value in _with_known_strings(dict(each)).items() if key not in _NOTES
    }
    values = schema.get("additionalProperties", True)
    if rules:
        if schema.keys() & {"properties", "patternProperties"}:
            return
        if all("enum" in each for each in options) and sum(len(each["enum"]) for each in options) <= _MOST_KEYS:
            names = (name if isinstance(name, str) else json.dumps(name) for each in options for name in each["enum"])
            schema["properties"] = dict.fromkeys(names, values)
        elif len(options) == 1 and (pattern := _key_pattern(rules)):
            schema["patternProperties"] = {pattern: values}
        else:
            return
        schema["additionalProperties"] = False
    del schema["propertyNames"]


def _key_pattern(rules: Schema) -> str | None:
    if rules.keys() <= {"minLength", "maxLength"}:
        return f"^.{{{rules.get('minLength', 0)},{rules.get('maxLength', '')}}}$"
    if rules.keys() == {"allOf"} and len(rules["allOf"]) == 1:
        return _key_pattern(rules["allOf"][0])
    if rules == {"format": "uuid"}:
        return f"^{_HEX}{{8}}(-{_HEX}{{4}}){{3}}-{_HEX}{{12}}$"
    if rules == {"format": "date"}:
        return "^[0-9]{4}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)$"
    return rules.get("pattern") if rules.keys() <= {"pattern", "format"} else None


def _spell_out_set(schema: Schema, root: Any) -> None:
    """No grammar keeps items unique, but the subsets of a few choices can be listed."""
    if not schema.get("uniqueItems") or schema.get("maxItems") in (0, 1):
        schema.pop("uniqueItems", None)
        return
    options = Shape(schema.get("items", True), root).options
    choices = list({json.dumps(choice): choice for each in options for choice in each.get("enum", ())}.values())
    if all("enum" in each for each in options) and len(choices) <= _LARGEST_SET and "enum" not in schema:
        sizes = range(len(choices) + 1)
        schema["enum"] = [list(subset) for size in sizes for subset in itertools.combinations(choices, size)]
        del schema["uniqueItems"]


class Shape:
    """What a schema says of a value's type and parts, through `$ref` and `anyOf`. A faulty part says nothing."""

    def __init__(self, schema: Any, root: Any = None) -> None:
        self.schema, self.root = schema, schema if root is None else root
        self._parts: dict[str | int | None, Shape] = {}

    @functools.cached_property
    def options(self) -> list[Schema]:
        """The value fits one of these. One with `allOf` is only roughly right."""
        self._budget = _SHAPE_BUDGET
        return list(itertools.islice(self._options(self.schema, 0), _MOST_OPTIONS))

    @functools.cached_property
    def types(self) -> frozenset[str]:
        return frozenset(name for option in self.options for name in _types(option)) or _ALL_TYPES

    def at(self, place: str | int) -> "Shape":
        """That of a property or an item."""
        if isinstance(place, int):
            place = min(place, self._longest_tuple)
        known = place if isinstance(place, int) or place in self._names else None
        if known not in self._parts:
            kind = "array" if isinstance(place, int) else "object"
            parts = [
                part for each in self.options if kind in _types(each) and (part := _inner(each, known)) is not None
            ]
            self._parts[known] = Shape(parts[0] if len(parts) == 1 else {"anyOf": parts or [True]}, self.root)
        return self._parts[known]

    def may_have(self, name: str) -> bool:
        return name in self._names or not self._names

    def prefers(self, value: object, text: str) -> bool:
        """Whether a text without quotes means this value, and not a string."""
        if isinstance(value, str) or any(text in _part(option, "enum", list) for option in self.options):
            return False
        kind = _type_of(value)
        return kind in self.types or "string" not in self.types or (kind == "integer" and "number" in self.types)

    def bare_text(self) -> list[Schema] | None:
        """The options, if a grammar can hold the value without JSON's quotes."""
        texts = [each for each in self.options if "string" in _types(each)]
        if not texts or any(each.keys() & {"pattern", "format", "allOf"} for each in texts):
            return None
        listed = all("enum" in each or _types(each) <= {"string", "null"} for each in self.options)
        return self.options if listed else [each for each in texts if not each.keys() & {"enum", "minLength"}] or None

    @functools.cached_property
    def _names(self) -> set[str]:
        return {name for option in self.options for name in _part(option, "properties")}

    @functools.cached_property
    def _longest_tuple(self) -> int:
        return max((len(_tuple(option)) for option in self.options), default=0)

    def _options(self, schema: Any, depth: int) -> Iterator[Schema]:
        self._budget -= _COST_OF_A_PART + (_size(schema) if isinstance(schema, Mapping) else 0)
        if not isinstance(schema, Mapping) or depth > 16 or self._budget < 0:
            yield from [] if schema is False else [{} if schema is True else {"allOf": []}]
            return
        own = {key: value for key, value in schema.items() if key not in ("$ref", "allOf", "anyOf", "oneOf", "const")}
        own |= {"enum": [schema["const"]]} if "const" in schema else {}
        groups = [[each] for each in _part(schema, "allOf", list)]
        groups += [[self._follow(schema["$ref"])]] if "$ref" in schema else []
        groups += filter(None, (_part(schema, key, list) for key in ("anyOf", "oneOf")))
        if self._budget < _COST_OF_A_PART * sum(map(len, groups)):
            groups = [[None]]
        choices = [[option for each in group for option in self._options(each, depth + 1)] for group in groups]
        for parts in itertools.islice(itertools.product(*choices), _MOST_OPTIONS):
            self._budget -= len(parts) * sum(map(_size, (own, *parts)))
            if self._budget < 0:
                yield {"allOf": []}
                return
            yield functools.reduce(_both, parts, own)

    def _follow(self, reference: object) -> Any:
        found = self.root
        for step in unquote(str(reference)).split("/")[1:]:
            self._budget -= len(found) if isinstance(found, list) else 0
            inside = {str(at): each for at, each in enumerate(found)} if isinstance(found, list) else found
            found = inside.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(inside, Mapping) else None
        return found


def _size(schema: Mapping[str, Any]) -> int:
    """Its entries, and those that merging or following it goes through."""
    parts = map(schema.get, ("properties", "required", "enum", "type", "$ref", "allOf", "anyOf", "oneOf"))
    return len(schema) + sum(len(part) for part in parts if isinstance(part, Sized))


def _both(first: Schema, second: Schema) -> Schema:
    both = first | second
    if first.keys() & second.keys() - _NOTES:
        both["allOf"] = []
    if "properties" in first and "properties" in second:
        ours, theirs = _part(first, "properties"), _part(second, "properties")
        both["properties"] = ours | theirs | {key: {"allOf": [ours[key], theirs[key]]} for key in ours if key in theirs}
    if "required" in first:
        both["required"] = _part(first, "required", list) + _part(second, "required", list)
    return both


def _part(schema: Mapping[str, Any], key: str, kind: type = dict) -> Any:
    return schema[key] if isinstance(schema.get(key), kind) else kind()


def _tuple(option: Schema) -> list[Any]:
    return list(_part(option, "prefixItems", list) or _part(option, "items", list))


def _inner(option: Schema, place: str | int | None) -> Any:
    if isinstance(place, int):
        return _tuple(option)[place] if place < len(_tuple(option)) else _part(option, "items") or None
    if place is not None:
        return _part(option, "properties").get(place)
    others = [*_part(option, "patternProperties").values(), *filter(None, [_part(option, "additionalProperties")])]
    return {"anyOf": others} if others else None


def _type_of(value: object) -> str:
    return _TYPES.get(type(value), "null")


def _types(option: Schema) -> set[str]:
    if choices := _part(option, "enum", list):
        return set(map(_type_of, choices))
    given = option.get("type", "object" if "properties" in option else "array" if "items" in option else None)
    names = set(map(str, given if isinstance(given, list) else [given])) & _ALL_TYPES
    return (names | {"null"} if option.get("nullable") is True else names) if names else set(_ALL_TYPES)
