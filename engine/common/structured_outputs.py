"""The form that an output must take."""

import functools
import json
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, fields
from typing import Any

from engine.common.checks import Checks
from engine.common.decoding import as_text
from engine.common.schemas import UNWRITABLE, enforceable
from engine.errors import RequestError

MAX_GRAMMAR_CHARACTERS = 256 * 1024
# Schemas are rewritten in the engine's own process, and a small one can spell out to any size.
REWRITING_SECONDS, MAX_REWRITTEN_CHARACTERS = 2, 2**22
# A model that may put any white space between values often writes nothing else until max_tokens.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}
_NO_CODES = {"json_allowed_escapes": 'nrbtf\\"'}
_ENCODER = json.JSONEncoder(allow_nan=False, separators=(",", ":"))

check = Checks(lambda message, _: RequestError(message, "structured_outputs"))


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """Give exactly one. The names are vLLM's."""

    json: str | Mapping[str, Any] | None = None
    """A JSON schema, or its text."""
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """In Lark's syntax or GBNF."""
    json_object: bool | None = None

    def __new__(cls, /, **given: object) -> "StructuredOutputsParams":
        check.names("structured_outputs", given, [field.name for field in fields(cls)])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        check.settings(self)
        _ = self.source

    @functools.cached_property
    def source(self) -> tuple[str, ...]:
        """The format, as llguidance names it, and the text to compile."""
        given = {name: value for name, value in vars(self).items() if value is not None and value is not False}
        if len(given) != 1:
            check.refuse("structured_outputs", f"exactly one of {', '.join(vars(self))}", list(given))
        ((kind, value),) = given.items()
        if kind == "json_object":
            kind, value = "json", {"type": "object"}
        if kind == "json":
            return kind, schema_text(value)
        if kind == "choice":
            if not isinstance(value, list | tuple) or not value or not all(isinstance(each, str) for each in value):
                check.refuse(kind, "a non-empty list of strings", value)
            value = json.dumps(value)
        return kind, _within_limit(value)


@dataclass(frozen=True, kw_only=True)
class Composed(StructuredOutputsParams):
    """The engine's own grammar for a chat reply."""

    parts: tuple[str, ...]
    """A format and a text, and then those of the grammar that it calls `answer`."""
    parameter: str
    """What it was made from."""

    @functools.cached_property
    def source(self) -> tuple[str, ...]:
        return self.parts


def _within_limit(text: str) -> str:
    if len(text) > MAX_GRAMMAR_CHARACTERS:
        message = f"The schema or grammar has {len(text)} characters, and the limit is {MAX_GRAMMAR_CHARACTERS}."
        raise RequestError(f"{message} Send a smaller one.", "structured_outputs")
    return text


def check_rewritten(size: int) -> None:
    if size > MAX_REWRITTEN_CHARACTERS:
        message = f"Spelled out as a grammar, the schema has over {MAX_REWRITTEN_CHARACTERS} characters. Simplify it."
        raise RequestError(message, "structured_outputs")


@contextmanager
def rewriting() -> Iterator[None]:
    """Raises at this thread's first call of a function after its time is up. An outer block's time holds."""
    soonest, deadline = time.monotonic() + REWRITING_SECONDS, time.thread_time() + REWRITING_SECONDS

    def watch(*_: object) -> None:
        if time.monotonic() > soonest and time.thread_time() > deadline:
            message = f"Turning the schema into a grammar took over {REWRITING_SECONDS} s. Simplify it."
            raise RequestError(message, "structured_outputs")

    before = sys.gettrace()
    sys.settrace(before if getattr(before, "__code__", None) is watch.__code__ else watch)
    try:
        yield
    finally:
        sys.settrace(before)


def schema_text(given: object) -> str:
    """A schema as llguidance takes it."""
    try:
        schema = json.loads(as_text(given)) if isinstance(given, str) else given
        if isinstance(schema, Mapping) and "x-guidance" not in schema:
            _within_limit(_ENCODER.encode(schema))
            with rewriting():
                plain = enforceable(schema, schema) or {"allOf": [bool(not schema)]}
                pieces, size = [], 0
                for piece in _ENCODER.iterencode(plain):
                    check_rewritten(size := size + len(piece))
                    pieces.append(piece)
            text = "".join(pieces)
            escapes = _NO_CODES if f"{UNWRITABLE}]" in text else {}
            return f'{text.removesuffix("}")},"x-guidance":{_ENCODER.encode(_LAYOUT | escapes)}}}'
    except RequestError:
        raise
    except (TypeError, ValueError, RecursionError) as error:
        raise RequestError(f"The schema is not valid JSON: {error}.", "structured_outputs") from None
    raise RequestError(
        "A schema must be a JSON object without x-guidance. For a pydantic model, give its model_json_schema().",
        "structured_outputs",
    )
