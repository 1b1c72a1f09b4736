"""What a client may send. Types are checked here, and the ranges of sampling options by SamplingParams."""

import json
import reprlib
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import PydanticCustomError, from_json

from engine.common.sampling_params import MAX_BAD_WORDS, MAX_STOP_STRINGS
from engine.errors import RequestError
from engine.server.config import MAX_CHOICES, MAX_ENTRIES, MAX_MESSAGES, MAX_N, MAX_TOP_LOGPROBS
from engine.text.tools import MAX_TOOLS

Item = TypeVar("Item")
# Otherwise a long list of wrong items costs an error each.
Items = Annotated[list[Item], Field(fail_fast=True)]
Entries = Annotated[dict[str, Any], Field(max_length=MAX_ENTRIES)]
TopCount = Annotated[int, Field(ge=0, le=MAX_TOP_LOGPROBS)]

_UNION_FORMS = {
    "prompt": f"a string, a list of token ids, or a list of at most {MAX_CHOICES} of either",
    "stop": f"a string or a list of at most {MAX_STOP_STRINGS} strings",
    "tool_choice": 'auto, required, none, or {"type": "function", "function": {"name": ...}}',
}


def _refusal(field: str, complaint: str) -> PydanticCustomError:
    return PydanticCustomError("refused", "{complaint}", {"field": field, "complaint": complaint})


class _Object(BaseModel):
    """Null means left out, and nothing is accepted only to be ignored."""

    model_config = ConfigDict(strict=True, extra="forbid")
    lacking: ClassVar[dict[str, tuple[object, ...]]] = {}
    """OpenAI's fields for features that this server lacks, each with the values that do not ask for the feature."""

    @model_validator(mode="before")
    @classmethod
    def _screen(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        kept = {}
        for name, value in given.items():
            if value is None or value in cls.lacking.get(name, ()):
                continue
            if name in cls.lacking:
                harmless = " or ".join(json.dumps(value) for value in (None, *cls.lacking[name]))
                raise _refusal(name, f"is not supported. Leave it out, or send {harmless}")
            if name not in cls.model_fields and all(field.alias != name for field in cls.model_fields.values()):
                raise _refusal(name[:100], "is not a parameter of this server. Leave it out")
            kept[name] = value
        return kept


class StreamOptions(_Object):
    lacking: ClassVar = {"include_obfuscation": (True, False), "continuous_usage_stats": (False,)}
    include_usage: bool = False


class Sampling(_Object):
    """The fields that pass to SamplingParams as they are."""

    n: Annotated[int, Field(ge=1, le=MAX_N)] = 1
    max_tokens: int | None = None
    temperature: float | None = None
    top_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    seed: int | None = None
    stop: str | Annotated[Items[str], Field(max_length=MAX_STOP_STRINGS)] | None = None

    top_k: int | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    stop_token_ids: Annotated[Items[int], Field(max_length=MAX_ENTRIES)] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    prompt_logprobs: TopCount | None = None
    allowed_token_ids: Annotated[Items[int], Field(max_length=MAX_ENTRIES)] | None = None
    bad_words: Annotated[Items[str], Field(max_length=MAX_BAD_WORDS)] | None = None
    truncate_prompt_tokens: int | None = None


class JsonSchema(_Object):
    name: str | None = None
    description: str | None = None
    strict: bool = True
    """The schema holds either way."""
    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(_Object):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class Body(Sampling):
    model: str
    logit_bias: Entries | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: Entries | None = None
    cache_salt: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    # A client's own labels, which change no answer at OpenAI either.
    user: str | None = None
    safety_identifier: str | None = None
    prompt_cache_key: str | None = None
    metadata: Entries | None = None


class CompletionBody(Body):
    lacking: ClassVar = {"suffix": ("",), "best_of": (1,)}
    prompt: (
        str
        | Items[int]
        | Annotated[Items[str], Field(max_length=MAX_CHOICES)]
        | Annotated[Items[Items[int]], Field(max_length=MAX_CHOICES)]
    )
    add_special_tokens: bool = True
    echo: bool = False
    logprobs: TopCount | None = None


class TextPart(_Object):
    lacking: ClassVar = {"prompt_cache_breakpoint": ()}
    type: Literal["text"]
    text: str

    @model_validator(mode="before")
    @classmethod
    def _only_text(cls, given: object) -> object:
        if isinstance(given, dict) and (kind := given.get("type", "text")) != "text":
            raise _refusal("type", f"is {reprlib.repr(kind)}, which is not supported. Send only text")
        return given


class CalledFunction(_Object):
    name: str
    arguments: str | dict[str, Any] = "{}"
    parsed_arguments: Any = Field(default=None, exclude=True)
    """The openai client's own copy of `arguments`."""


class ToolCall(_Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction
    index: int | None = Field(default=None, exclude=True)
    """Left over where a client has put a stream together."""


class Message(_Object):
    lacking: ClassVar = {"function_call": (), "audio": (), "refusal": (), "annotations": ([],)}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Annotated[Items[TextPart], Field(max_length=MAX_ENTRIES)] | None = None
    name: str | None = None
    tool_calls: Annotated[Items[ToolCall], Field(max_length=MAX_ENTRIES)] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    parsed: Any = Field(default=None, exclude=True)
    """The openai client's own copy of `content`."""

    @model_validator(mode="after")
    def _fits_its_role(self) -> "Message":
        if self.content is None and self.role != "assistant":
            raise _refusal("content", "is required")
        owners = {"tool_calls": "assistant", "reasoning": "assistant", "reasoning_content": "assistant"}
        for name, role in (owners | {"tool_call_id": "tool"}).items():
            if getattr(self, name) and self.role != role:
                raise _refusal(name, f"belongs in a message of the role {role}")
        return self


class Function(_Object):
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = Field(default=None, exclude=True)


class Tool(_Object):
    type: Literal["function"]
    function: Function


Messages = Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]
Tools = Annotated[Items[Tool], Field(max_length=MAX_TOOLS)]


class ChatBody(Body):
    lacking: ClassVar = {
        "functions": ([],),
        "function_call": ("none", "auto"),
        "modalities": (["text"],),
        "audio": (),
        "prediction": (),
        "moderation": (),
        "web_search_options": (),
        "verbosity": ("medium",),
        "store": (False,),
        "service_tier": ("auto", "default"),
        "prompt_cache_options": ({},),
        "prompt_cache_retention": ("in_memory",),
    }
    messages: Messages
    tools: Tools | None = None
    tool_choice: Literal["auto", "required", "none"] | Entries = "auto"
    parallel_tool_calls: bool = True
    add_special_tokens: bool = False
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Entries = Field(default_factory=dict)


class TokenizeBody(_Object):
    """It has either `prompt` or `messages`."""

    model: str | None = None
    prompt: str | None = None
    messages: Messages | None = None
    tools: Tools | None = None
    add_special_tokens: bool | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Entries = Field(default_factory=dict)
    return_token_strs: bool = False


class DetokenizeBody(_Object):
    model: str | None = None
    tokens: Items[int]


class LoadAdapterBody(_Object):
    lora_name: Annotated[str, Field(min_length=1, max_length=256)]
    lora_path: Annotated[str, Field(min_length=1, max_length=4096)]
    load_inplace: bool = False
    """Replace an adapter of this name."""


class UnloadAdapterBody(_Object):
    lacking: ClassVar = {"lora_int_id": ()}
    lora_name: str


Parsed = TypeVar("Parsed", bound=BaseModel)


def parse(kind: type[Parsed], raw: bytes) -> Parsed:
    try:
        # Unlike the standard library's, this parser bounds nesting and refuses half a surrogate pair.
        document = from_json(raw, allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The body is not valid JSON: {error}.") from None
    if not isinstance(document, dict):
        raise RequestError("The body must be a JSON object.")
    try:
        return kind.model_validate(document)
    except ValidationError as error:
        raise _explain(error) from None


def _explain(error: ValidationError) -> RequestError:
    """The first field's problem. A union gives one for each of its forms, and the deepest is the likeliest meant."""
    problems = error.errors(include_url=False, include_input=False)
    field = problems[0]["loc"][:1]
    problem = max((p for p in problems if p["loc"][:1] == field), key=lambda p: len(p["loc"]))
    steps = [step for step in problem["loc"] if isinstance(step, int) or (step.isidentifier() and step != "str")]
    if steps and (forms := _UNION_FORMS.get(name := str(steps[0]))) and problem["type"] != "missing":
        return RequestError(f"{name} must be {forms}.", name)
    if refused := problem["type"] == "refused":
        steps.append(problem["ctx"]["field"])
    name = "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps).removeprefix(".")
    return RequestError(f"{name}{'' if refused else ':'} {problem['msg']}.", name)
