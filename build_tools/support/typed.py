"""Reading TOML and JSON into typed data. An error names the file, the key and the cure.

A type is a `Table`, a msgspec `Struct` or a dataclass. `Annotated[str, Meta(pattern=..., description="a colour")]`
narrows a value, and the error then says that it must be a colour. A `ValueError` of `__post_init__` is shown as it is.

noxfile.py runs without msgspec, so what it imports must not import this.
"""

import dataclasses
import difflib
import json
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar, Union, get_args, get_origin, get_type_hints, is_typeddict

import msgspec

from build_tools.support.errors import UsageError
from build_tools.support.files import decode, parse_toml, read_text

T = TypeVar("T")

_KINDS = {
    "array": "a list",
    "bool": "true or false",
    "float": "a number",
    "int": "a whole number",
    "null": "nothing",
    "object": "a table",
    "str": "a text in quotes",
}


class Table(msgspec.Struct, frozen=True, rename="kebab", forbid_unknown_fields=True):
    """A table that people write. Its keys have hyphens, and an unknown one is refused."""


class NewerFormatError(UsageError):
    """A later release wrote the file, so it must be neither read nor replaced."""


@dataclasses.dataclass(frozen=True)
class _Versioned:
    format_version: int


def read_toml(path: Path, kind: type[T], cure: str = "Correct it.") -> T:
    return convert(load_toml(_read(path, cure), path, cure), kind, path, cure)


def load_toml(text: str, where: str | Path, cure: str) -> dict[str, Any]:
    try:
        return parse_toml(text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is not valid TOML: {error}. {cure}") from None


def read_json(path: Path, kind: type[T], cure: str, format_version: int | None = None) -> T:
    """With `format_version`, the file must have that key, and a newer one is refused."""
    return parse_json(_read(path, cure), kind, path, cure, format_version)


def parse_json(text: str | bytes, kind: type[T], where: str | Path, cure: str, format_version: int | None = None) -> T:
    try:
        document = json.loads(decode(text, where) if isinstance(text, bytes) else text)
    except (ValueError, RecursionError) as error:
        raise UsageError(f"{where} is damaged, or no JSON: {error}. {cure}") from None
    if format_version and (found := convert(document, _Versioned, where, cure).format_version) > format_version:
        raise NewerFormatError(
            f"{where} has format version {found}, and these tools read up to {format_version}. Use a newer release."
        )
    return convert(document, kind, where, cure)


def convert(document: object, kind: type[T], where: str | Path, cure: str) -> T:
    """For data that is parsed already, as after a migration."""
    try:
        return msgspec.convert(document, kind)
    except msgspec.ValidationError as error:
        raise UsageError(f"{where} is not valid: {_explain(document, kind, '', str(error))} {cure}") from None
    except UnicodeEncodeError as error:
        raise UsageError(f"{where} holds {error.object!a:.60}, which is not valid text. {cure}") from None


def suggestion(word: str, choices: Iterable[str]) -> str:
    """A sentence with the choice that was probably meant, or else with them all."""
    choices = list(choices)
    close = difflib.get_close_matches(word.lower(), choices, 1)
    return f"Did you mean {close[0]!r}?" if close else f"Choose from: {', '.join(choices) or 'nothing'}."


def _read(path: Path, cure: str) -> str:
    try:
        return read_text(path)
    except FileNotFoundError:
        raise UsageError(f"{path} is missing. {cure}") from None


def _explain(value: object, kind: Any, key: str, fault: str) -> str:
    """msgspec's own path leaves out the keys of mappings, so this goes down to the part that fails."""
    kind, description = _plain(kind)
    fields, subject = _fields(kind), key or "it"
    is_closed = fields and getattr(getattr(kind, "__struct_config__", None), "forbid_unknown_fields", False)
    if is_closed and isinstance(value, dict) and (unknown := [name for name in value if name not in fields]):
        return f"{subject} has the unknown key {unknown[0]!r}. {suggestion(unknown[0], fields)}"
    for part, part_kind, step in _parts(value, kind, fields):
        try:
            msgspec.convert(part, part_kind)
        except msgspec.ValidationError as error:
            return _explain(part, part_kind, (key + step).lstrip("."), str(error))
    if missing := re.match(r"Object missing required field `(.*?)`", fault):
        return f"{subject} lacks the key {missing[1]!r}."
    if get_origin(kind) is Literal:
        return f"{subject} cannot be {value!r:.60}. {suggestion(str(value), map(str, get_args(kind)))}"
    if not description and (expected := re.match(r"Expected `(.*?)`, got", fault)):
        description = " or ".join(_KINDS.get(name, name) for name in expected[1].split(" | ") if name != "null")
    if description and fault.startswith("Expected"):
        return f"{subject} must be {description}, and is {value!r:.60}."
    return f"{key}: {fault}".removeprefix(": ") + "." * (fault[-1] not in ".?")


def _plain(kind: Any) -> tuple[Any, str]:
    """The type without `| None` and annotations, and what those say of it."""
    arguments = [each for each in get_args(kind) if each is not NoneType]
    if get_origin(kind) is Annotated:
        plain, inner = _plain(arguments[0])
        return plain, getattr(arguments[-1], "description", None) or inner
    return _plain(arguments[0]) if get_origin(kind) in (Union, UnionType) and len(arguments) == 1 else (kind, "")


def _fields(kind: Any) -> dict[str, Any]:
    if get_origin(kind) is None and isinstance(kind, type) and issubclass(kind, msgspec.Struct):
        return {field.encode_name: field.type for field in msgspec.structs.fields(kind)}
    return get_type_hints(kind, include_extras=True) if dataclasses.is_dataclass(kind) or is_typeddict(kind) else {}


def _parts(value: object, kind: Any, fields: dict[str, Any]) -> Iterator[tuple[object, Any, str]]:
    """Each part of a value, with its type and the step that leads to it."""
    arguments = () if get_origin(kind) in (Union, UnionType, Literal) else get_args(kind)
    is_mapping = hasattr(get_origin(kind), "keys")
    if isinstance(value, dict) and fields:
        yield from ((part, fields[name], f".{name}") for name, part in value.items() if name in fields)
    elif isinstance(value, dict) and is_mapping and arguments:
        for name, part in value.items():
            yield from ((name, arguments[0], f".{name}"), (part, arguments[1], f".{name}"))
    elif isinstance(value, list) and not is_mapping and arguments[1:] in ((), (...,)) and arguments:
        yield from ((part, arguments[0], f"[{index}]") for index, part in enumerate(value))
