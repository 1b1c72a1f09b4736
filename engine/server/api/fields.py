"""How a body is read: which of its fields are used, refused or ignored, and how a mistake is named."""

import functools
import json
import logging
import reprlib
from typing import Annotated, Any, ClassVar, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationError, ValidationInfo, model_validator
from pydantic_core import PydanticCustomError, from_json

from engine.common.sampling_params import MAX_STOP_STRINGS
from engine.errors import RequestError
from engine.server.config import MAX_CHOICES, MAX_ENTRIES

Item = TypeVar("Item")
Parsed = TypeVar("Parsed", bound=BaseModel)
# Otherwise a long list of wrong items costs an error each.
Items = Annotated[list[Item], Field(fail_fast=True)]
Few = Annotated[list[Item], Field(fail_fast=True, max_length=MAX_ENTRIES)]
Choices = Annotated[list[Item], Field(fail_fast=True, max_length=MAX_CHOICES)]
Entries = Annotated[dict[str, Any], Field(max_length=MAX_ENTRIES)]
Lacking = dict[str, tuple[object, ...]]

MAX_IGNORED = 256
_UNION_FORMS = {
    "prompt": f"a string, a list of token ids, or a list of at most {MAX_CHOICES} of either",
    "stop": f"a string or a list of at most {MAX_STOP_STRINGS} strings",
    "tool_choice": "auto, required, none, or an object that names a tool",
}
_logged: set[str] = set()

logger = logging.getLogger(__name__)


def refusal(field: str, complaint: str) -> PydanticCustomError:
    return PydanticCustomError("refused", "{complaint}", {"field": field, "complaint": complaint})


class Object(BaseModel):
    """Null means left out. An unknown field is ignored, unless it is `lacking` or looks like a misspelling."""

    model_config = ConfigDict(strict=True)
    lacking: ClassVar[Lacking] = {}
    """Fields that would change the reply, each with the values that do not. One of the model's own outranks these."""

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, given: object, info: ValidationInfo) -> object:
        if not isinstance(given, dict):
            return given
        (known, kinds), kept = _vocabulary(cls), {}
        if kinds and (kind := given.get("type")) is not None and kind not in kinds:
            raise refusal("type", f"is {reprlib.repr(kind)}, which is not supported. Send only {' or '.join(kinds)}")
        ignored = set() if info.context is None else info.context
        for name, value in given.items():
            if value is None:
                continue
            if name in known:
                kept[name] = value
            elif name in cls.lacking:
                if value not in cls.lacking[name]:
                    harmless = " or ".join(json.dumps(value) for value in (None, *cls.lacking[name]))
                    raise refusal(name, f"is not supported here. Leave it out, or send {harmless}")
            elif (cls, name) not in ignored:
                if meant := near_miss(name, (*known, *(other for other in cls.lacking if len(other) > 5))):
                    raise refusal(name, f"is not a parameter of this server. Did you mean {meant}? Mend or drop it")
                ignored.add((cls, name))
                if len(ignored) > MAX_IGNORED:
                    raise refusal(name[:100], f"is past the limit of {MAX_IGNORED} unknown fields. Send fewer")
        return kept

    def need(self, *names: str) -> None:
        """For an object whose type decides which fields it must have."""
        if missing := [name for name in names if getattr(self, name) is None]:
            raise refusal(missing[0], "is required")


@functools.cache
def _vocabulary(kind: type[Object]) -> tuple[dict[str, None], tuple[str, ...]]:
    """Its fields' names on the wire, and the values that its `type` may have."""
    fields = kind.model_fields
    kinds = get_args(fields["type"].annotation) if "type" in fields else ()
    return dict.fromkeys(field.alias or name for name, field in fields.items()), kinds


def near_miss(name: str, known: tuple[str, ...]) -> str | None:
    """The known name from which it differs in case, underscores, or one slip of a letter (two, in a long name)."""
    if len(name) > 40:
        return None
    return next((other for other in known if not _slips(name).isdisjoint(_slips(other))), None)


@functools.lru_cache(maxsize=1024)
def _slips(name: str) -> frozenset[str]:
    """Two names that differ by a letter added, changed or moved are equal once each has lost one."""
    forms = {word := name.lower().replace("_", "").replace("-", "")}
    for _ in range((len(word) >= 4) + (len(word) >= 11)):
        forms |= {form[:at] + form[at + 1 :] for form in forms for at in range(len(form))}
    return frozenset(forms)


def read_object(raw: bytes, subject: str = "The body") -> dict[str, Any]:
    try:
        # Unlike the standard library's, this parser bounds nesting and refuses half a surrogate pair.
        document = from_json(raw, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"{subject} is not valid JSON in UTF-8: {error}.") from None
    if not isinstance(document, dict):
        raise RequestError(f"{subject} must be a JSON object.")
    return document


def parse(kind: type[Parsed], raw: bytes) -> Parsed:
    ignored: set[tuple[type, str]] = set()
    try:
        body = kind.model_validate(read_object(raw), context=ignored)
    except ValidationError as error:
        raise _explain(error) from None
    for name in sorted({name[:100] for _, name in ignored} - _logged)[: max(0, 4 * MAX_IGNORED - len(_logged))]:
        _logged.add(name)
        logger.warning("Requests have the field %r, which this server ignores.", name)
    return body


def _explain(error: ValidationError) -> RequestError:
    """The first field's problem. A union gives one for each of its forms, and the deepest is the likeliest meant."""
    problems = error.errors(include_url=False, include_input=False)
    field = problems[0]["loc"][:1]
    problem = max((p for p in problems if p["loc"][:1] == field), key=lambda p: len(p["loc"]))
    steps = [step for step in problem["loc"] if isinstance(step, int) or (step.isidentifier() and step != "str")]
    if len(problems) > 1 and (forms := _UNION_FORMS.get(name := str(steps[0]))) and problem["type"] != "missing":
        return RequestError(f"{name} must be {forms}.", name)
    if refused := problem["type"] == "refused":
        steps.append(problem["ctx"]["field"])
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")
    return RequestError(f"{name}{'' if refused else ':'} {problem['msg']}.", name)
