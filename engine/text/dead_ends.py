"""Finds the schemas that llguidance accepts and then cannot finish. It runs in a grammar's worker."""

import json
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

Objects = list[dict[str, Any]]


def refuse(source: Sequence[str], vocabulary: Any) -> None:
    """Raises a ValueError that says why. `source` has compiled."""
    for kind, text in zip(source[::2], source[1::2], strict=True):
        starts = {"json": [0], "lark": [each.end() for each in re.finditer(r"(?m)^r\d+: %json ", text)]}
        for start in starts.get(kind, ()):
            root = json.JSONDecoder().raw_decode(text, start)[0]
            objects = _objects(root)
            _refuse_endless_references(root, objects)
            _refuse_spent_patterns(objects, vocabulary)


def _objects(value: Any) -> Objects:
    if isinstance(value, dict):
        return [value, *_objects(list(value.values()))]
    return [found for each in value for found in _objects(each)] if isinstance(value, list) else []


def _refuse_endless_references(root: Any, objects: Objects) -> None:
    endless = {each["$ref"]: _follow(root, each["$ref"]) for each in objects if isinstance(each.get("$ref"), str)}

    def ends(schema: Any) -> bool:
        if not isinstance(schema, dict):
            return True
        needed = list(schema.get("allOf", ()))
        if schema.get("type") == "object":
            needed += map(schema.get("properties", {}).get, schema.get("required", ()))
        if schema.get("type") == "array":
            needed += [*schema.get("prefixItems", ()), schema.get("items")][: int(schema.get("minItems", 0))]
        options = schema.get("anyOf") or schema.get("oneOf") or [True]
        return schema.get("$ref") not in endless and all(map(ends, needed)) and any(map(ends, options))

    while ending := [reference for reference, target in endless.items() if ends(target)]:
        for reference in ending:
            del endless[reference]
    if endless:
        raise ValueError(f"the $ref {next(iter(endless))} leads back to itself, with no way to end")


def _follow(found: Any, reference: str) -> Any:
    for step in unquote(reference).split("/")[1:]:
        found = found.get(step.replace("~1", "/").replace("~0", "~")) if isinstance(found, dict) else None
    return found if reference.startswith("#/") or reference == "#" else None


def _refuse_spent_patterns(objects: Objects, vocabulary: Any) -> None:
    """llguidance lets a comma promise one more key, even where a pattern has none to give."""
    from llguidance import LLMatcher, regex_to_lark

    merged = any(isinstance(each.get("allOf"), list) for each in objects)
    for schema in objects:
        if not isinstance(patterns := schema.get("patternProperties"), dict):
            continue
        listed = [each.get(key) for each in (objects if merged else [schema]) for key in ("properties", "required")]
        keys = " | ".join(json.dumps(key) for names in listed if isinstance(names, dict | list) for key in names)
        for pattern in patterns:
            if keys and pattern.startswith("^") and pattern.endswith("$"):
                inside = regex_to_lark(pattern[1:-1].replace("$|^", "|"), "dw")
                probe = LLMatcher(vocabulary, f"start: KEY\nKEY: /{inside}/ & ~({keys})", log_level=0)
                if not probe.is_error() and probe.compute_bitmask() and probe.is_error():
                    raise ValueError(f"patternProperties has {pattern}, which admits no key but those listed")
