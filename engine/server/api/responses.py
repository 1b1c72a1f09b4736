"""OpenAI's Responses API, with no stored state."""

import functools
import itertools
import json
import time
import uuid
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import Field, model_validator

from engine.errors import RequestError
from engine.loop.request import Request
from engine.loop.stream import End, Usage
from engine.server.api.blocks import Block, BlockReply, function, joined, past_call
from engine.server.api.bodies import SHAPING, Body, Effort, Part, text_in
from engine.server.api.errors import ApiError
from engine.server.api.fields import Entries, Few, Items, Object, near_miss, refusal
from engine.server.api.models import Models
from engine.server.api.replies import Json, encode, event
from engine.server.config import MAX_MESSAGES
from engine.text.chat import Conversation
from engine.text.events import Call, Reasoning, Text
from engine.text.lark_patterns import as_group, as_pattern
from engine.text.tools import MAX_TOOLS, Offer

_OWN_TOOLS = ("function", "custom", "namespace")
_RESEND = "This server stores nothing. Send the whole conversation as input, with the items of each earlier output"


class InputPart(Part):
    type: Literal["input_text", "output_text", "reasoning_text", "summary_text", "text"]


class InputFormat(Object):
    type: Literal["text", "grammar"]
    syntax: Literal["lark", "regex"] | None = None
    definition: str | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> "InputFormat":
        if self.type == "grammar":
            self.need("syntax", "definition")
        elif self.definition is not None:
            raise refusal("definition", 'needs the type "grammar"')
        return self


class ResponsesTool(Object):
    type: str
    name: str | None = None
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None
    format: InputFormat | None = None
    tools: "Annotated[Items[ResponsesTool], Field(max_length=MAX_TOOLS)] | None" = None

    @model_validator(mode="before")
    @classmethod
    def _without_hosted_fields(cls, given: object) -> object:
        if isinstance(given, dict) and isinstance(kind := given.get("type"), str) and kind not in _OWN_TOOLS:
            if meant := near_miss(kind, _OWN_TOOLS):
                raise refusal("type", f"is {kind!r}. Did you mean {meant}? Mend it")
            return {"type": kind}
        return given

    @model_validator(mode="after")
    def _is_whole(self) -> "ResponsesTool":
        if self.type in _OWN_TOOLS:
            self.need("name", *["tools"] * (self.type == "namespace"))
        if any(tool.type not in ("function", "custom") for tool in self.tools or ()):
            raise refusal("tools", "may hold only function and custom tools")
        return self


class InputItem(Object):
    lacking: ClassVar = {"tool_calls": ([],)}
    type: Literal[
        "message", "reasoning", "function_call", "function_call_output", "custom_tool_call", "custom_tool_call_output"
    ] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: str | Few[InputPart] | None = None
    summary: Few[InputPart] | None = None
    call_id: str | None = None
    namespace: str | None = None
    name: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: str | Few[InputPart] | None = None
    id: str | None = None
    status: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _is_no_reference(cls, given: object) -> object:
        if isinstance(given, dict) and (given.get("type") == "item_reference" or given.keys() == {"id"}):
            raise refusal("id", f"refers to a stored item. {_RESEND}")
        return given

    @model_validator(mode="after")
    def _is_whole(self) -> "InputItem":
        needs = {
            "message": ("role", "content"),
            "reasoning": (),
            "function_call": ("call_id", "name", "arguments"),
            "custom_tool_call": ("call_id", "name", "input"),
        }
        self.need(*needs.get(self.type, ("call_id", "output")))
        return self


class TextFormat(Object):
    type: Literal["text", "json_object", "json_schema"] = "text"
    name: str | None = None
    description: str | None = None
    strict: bool | None = None
    definition: dict[str, Any] | None = Field(default=None, alias="schema")

    @model_validator(mode="after")
    def _is_whole(self) -> "TextFormat":
        if (self.type == "json_schema") != (self.definition is not None):
            raise refusal("schema", 'and the type "json_schema" go together')
        return self


class TextOptions(Object):
    lacking: ClassVar = {"verbosity": ("medium",)}
    format: TextFormat = TextFormat()


class ReasoningOptions(Object):
    lacking: ClassVar = {"mode": ("standard",)}
    effort: Effort | None = None


class _Offered(NamedTuple):
    tool: ResponsesTool
    group: ResponsesTool | None

    @property
    def address(self) -> tuple[str | None, str | None]:
        return self.group.name if self.group else None, self.tool.name


class ResponsesBody(Body):
    lacking: ClassVar = SHAPING | {"background": (False,), "truncation": ("disabled",), "context_management": ([],)}
    own_names: ClassVar = {
        **dict.fromkeys(("prompt", "messages"), "input"),
        "max_tokens": "max_output_tokens",
        "reasoning_effort": "reasoning.effort",
        "structured_outputs": "text.format",
    }
    input: str | Annotated[Items[InputItem], Field(max_length=MAX_MESSAGES)]
    instructions: str | None = None
    max_output_tokens: int | None = None
    tools: Annotated[Items[ResponsesTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: Literal["auto", "required", "none"] | Entries = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = TextOptions()
    reasoning: ReasoningOptions = ReasoningOptions()
    include: Few[str] = Field(default_factory=list)
    chat_template_kwargs: Entries = Field(default_factory=dict)
    metadata: Entries = Field(default_factory=dict)

    @model_validator(mode="before")
    @classmethod
    def _needs_no_state(cls, given: Any) -> Any:
        for name in ("previous_response_id", "conversation"):
            if isinstance(given, dict) and given.get(name) is not None:
                raise refusal(name, f"is not supported. {_RESEND}")
        return given

    @functools.cached_property
    def offered(self) -> dict[str, _Offered]:
        """By the name that the model sees, which holds the namespace only where it must."""
        own = [
            _Offered(inner, tool if tool.type == "namespace" else None)
            for tool in self.tools
            if tool.type in _OWN_TOOLS
            for inner in (tool.tools or () if tool.type == "namespace" else [tool])
        ]
        if len(own) > MAX_TOOLS:
            raise RequestError(f"There are {len(own)} tools, and the limit is {MAX_TOOLS}. Send fewer.", "tools")
        uses = Counter(each.tool.name for each in own)
        named = {"__".join(filter(None, each.address[uses[each.tool.name] == 1 :])): each for each in own}
        if len(named) < len(own):
            raise RequestError("Two tools have the same name. Rename one.", "tools")
        return named

    def prompts(self) -> list[Conversation]:
        items = [InputItem(role="user", content=self.input)] if isinstance(self.input, str) else self.input
        first = [{"role": "system", "content": self.instructions}] if self.instructions else []
        effort = self.reasoning.effort
        hints = {"reasoning_effort": effort, "enable_thinking": True} if effort == "medium" else {}
        messages = joined([*first, *map(self._part, items)])
        effort = None if hints else effort
        return [Conversation(messages, self._offer(), self.chat_template_kwargs, effort=effort, hints=hints)]

    def form(self) -> Mapping[str, Any] | None:
        return {"type": "object"} if self.text.format.type == "json_object" else self.text.format.definition

    def params(self) -> dict[str, Any]:
        if "message.output_text.logprobs" in self.include:
            raise RequestError("Log-probabilities are not supported here. Use /v1/chat/completions.", "include")
        return super().params() | ({} if self.max_output_tokens is None else {"max_tokens": self.max_output_tokens})

    def reply(self, requests: list[Request], _: Models) -> "ResponsesReply":
        return ResponsesReply(self, requests[0])

    def _part(self, item: InputItem) -> Json:
        if item.type == "message":
            return {"role": item.role, "content": text_in(item.content)}
        if item.type == "reasoning":
            return {"role": "assistant", "reasoning": text_in(item.content or item.summary)}
        if item.type.endswith("_output"):
            return {"role": "tool", "tool_call_id": item.call_id, "content": text_in(item.output)}
        arguments = item.arguments if item.type == "function_call" else {"input": item.input}
        return past_call(item.call_id, self._shown_name(item.namespace, item.name) or item.name, arguments)

    def _shown_name(self, namespace: object, name: object) -> str | None:
        for shown in (f"{namespace}__{name}", str(name)):
            if shown in self.offered and self.offered[shown].address == (namespace, name):
                return shown
        return str(name) if namespace is None and str(name) in self.offered else None

    def _offer(self) -> Offer:
        choice, shown = self.tool_choice, list(self.offered)
        if isinstance(choice, dict):
            several = choice.get("type") == "allowed_tools"
            listed = choice.get("tools") if several else [choice]
            if (
                not isinstance(listed, list)
                or len(listed) > MAX_TOOLS
                or not all(isinstance(each, dict) for each in listed)
            ):
                raise RequestError(f"The tools of tool_choice must be at most {MAX_TOOLS} objects.", "tool_choice")
            shown = [name for each in listed for name in self._chosen(each)]
            choice = choice.get("mode", "auto") if several else "required"
        if choice == "required" and not shown:
            message = "tool_choice demands a call, and this server runs no hosted tool. Offer a function."
            raise RequestError(message, "tool_choice")
        one = isinstance(self.tool_choice, dict) and self.tool_choice.get("type") in ("function", "custom")
        tools = [_function(name, each) for name, each in self.offered.items() if one or name in shown]
        named = {"type": "function", "function": {"name": shown[0]}} if one else choice
        offer = Offer.of(tools, named, parallel=self.parallel_tool_calls)
        # The prompt shows a grammar as it was written, and the reply is held to its pattern.
        held = {name: {**each, **_held_to(self.offered[name].tool)} for name, each in offer.callable.items()}
        return replace(offer, callable=held)

    def _chosen(self, choice: Mapping[str, Any]) -> list[str]:
        """The shown names of what one entry of tool_choice names. A hosted tool has none."""
        kind, name = choice.get("type"), choice.get("name")
        if kind == "namespace":
            return [shown for shown, each in self.offered.items() if each.group and each.group.name == name]
        if kind not in _OWN_TOOLS:
            return []
        if not (shown := self._shown_name(choice.get("namespace"), name)):
            raise RequestError("tool_choice must have a name from tools.", "tool_choice")
        return [shown]


def _function(name: str, offered: _Offered) -> Json:
    tool, group = offered
    about = [f"Part of {group.name}. {group.description or ''}".strip() if group else None, tool.description]
    if tool.type == "function":
        return function(name, about, tool.parameters, tool.strict)
    if tool.format and tool.format.syntax:
        about.append(f"The input must follow this {tool.format.syntax} grammar:\n{tool.format.definition}")
    return function(name, about, _one_text(), strict=True)


def _held_to(tool: ResponsesTool) -> Json:
    if tool.type != "custom" or not tool.format or (definition := tool.format.definition) is None:
        return {}
    try:
        pattern = (as_pattern if tool.format.syntax == "lark" else as_group)(definition)
    except ValueError as error:
        raise RequestError(f"The grammar of {tool.name} cannot be enforced: {error}. Mend it.", "tools") from None
    return {"parameters": _one_text(pattern=f"^{pattern}$")}


def _one_text(**rules: str) -> Json:
    """A custom tool takes free text, and models know only functions."""
    properties = {"input": {"type": "string", **rules}}
    return {"type": "object", "properties": properties, "required": ["input"], "additionalProperties": False}


class ResponsesReply(BlockReply):
    def __init__(self, body: ResponsesBody, request: Request) -> None:
        super().__init__(request, streamed=body.stream)
        self._offered, self._numbers = body.offered, itertools.count()
        self._output: list[Json] = []
        echoed = {"model", "instructions", "max_output_tokens", "tool_choice", "parallel_tool_calls", "metadata"}
        self._response: Json = {
            "id": f"resp_{uuid.uuid4().hex}",
            "object": "response",
            "created_at": int(time.time()),
            "status": "in_progress",
            **body.model_dump(include=echoed | {"reasoning"}),
            "text": body.text.model_dump(exclude_none=True, by_alias=True),
            "tools": [tool.model_dump(exclude_none=True) for tool in body.tools if tool.type in _OWN_TOOLS],
            "temperature": request.params.temperature,
            "top_p": request.params.top_p,
            "store": False,
            "truncation": "disabled",
            "output": self._output,
            **dict.fromkeys(("error", "incomplete_details", "previous_response_id", "usage")),
        }
        for name, value in self._response.items():
            try:
                encode(value)
            except ValueError:  # JSON's 1e999 is read as infinity, which cannot be sent back.
                raise RequestError(f"{name} holds a number beyond a float's range. Send a smaller one.", name) from None

    def opening(self) -> bytes:
        return b"".join(event(self._event(kind, response=self._response)) for kind in ("created", "in_progress"))

    def failure(self, error: ApiError) -> bytes:
        """The openai client raises at the first of these, and Codex reads the second."""
        code = "invalid_prompt" if error.status == 400 else "server_error"
        self._response |= {"status": "failed", "error": {"code": code, "message": str(error)}}
        raised = self._event("") | error.body()["error"] | error.body() | {"type": "error"}
        return event(raised) + event(self._event("failed", response=self._response))

    def _document(self) -> Json:
        return self._response

    def _start(self, block: Block) -> Iterator[Json]:
        if isinstance(block, Call):
            # A custom tool's text can be read only from whole arguments.
            if not self._is_custom(block):
                yield self._add("fc", type="function_call", arguments="", status="in_progress", **self._callee(block))
            return
        if isinstance(block, Text):
            yield self._add("msg", type="message", role="assistant", content=[], status="in_progress")
        else:
            yield self._add("rs", type="reasoning", summary=[], content=[], status="in_progress")
        yield self._of_item("content_part.added", content_index=0, part=_part(block, ""))

    def _grow(self, block: Block, text: str) -> Iterator[Json]:
        if not isinstance(block, Call):
            yield self._of_text(block, "delta", delta=text)
        elif not self._is_custom(block):
            yield self._of_item("function_call_arguments.delta", delta=text)

    def _stop(self, block: Block, text: str, cut: str | None, *, whole: bool) -> Iterator[Json]:
        if not isinstance(block, Call):
            self._output[-1]["content"] = [_part(block, text)]
            yield self._of_text(block, "done", text=text)
            yield self._of_item("content_part.done", content_index=0, part=_part(block, text))
        elif not self._is_custom(block):
            self._output[-1]["arguments"] = text
            yield self._of_item("function_call_arguments.done", name=self._output[-1]["name"], arguments=text)
        elif cut is not None:
            yield from itertools.chain(self._start(said := Text(cut)), self._grow(said, cut))
            yield from self._stop(said, cut, None, whole=False)
            return
        else:
            yield self._add("ctc", type="custom_tool_call", input="", status="in_progress", **self._callee(block))
            given = self._output[-1]["input"] = _free_text(text)
            yield self._of_item("custom_tool_call_input.delta", delta=given)
            yield self._of_item("custom_tool_call_input.done", input=given)
        self._output[-1]["status"] = "completed" if whole else "incomplete"
        yield self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _end(self, end: End, usage: Usage) -> Iterator[Json]:
        status = self._response["status"] = "incomplete" if end.reason == "length" else "completed"
        self._response["incomplete_details"] = {"reason": "max_output_tokens"} if end.reason == "length" else None
        self._response["usage"] = {
            "input_tokens": usage.prompt,
            "input_tokens_details": {"cached_tokens": usage.cached, "cache_write_tokens": 0},
            "output_tokens": usage.output,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning},
            "total_tokens": usage.prompt + usage.output,
        }
        yield self._event(status, response=self._response)

    def _is_custom(self, call: Call) -> bool:
        return self._offered[call.name].tool.type == "custom"

    def _callee(self, call: Call) -> Json:
        namespace, name = self._offered[call.name].address
        return {"call_id": call.id, "name": name} | ({"namespace": namespace} if namespace else {})

    def _add(self, prefix: str, **item: Any) -> Json:
        self._output.append({"id": f"{prefix}_{uuid.uuid4().hex}", **item})
        return self._event("output_item.added", output_index=len(self._output) - 1, item=self._output[-1])

    def _of_text(self, block: Text | Reasoning, stage: str, **fields: Any) -> Json:
        if isinstance(block, Text):
            return self._of_item(f"output_text.{stage}", content_index=0, logprobs=[], **fields)
        return self._of_item(f"reasoning_text.{stage}", content_index=0, **fields)

    def _of_item(self, kind: str, **fields: Any) -> Json:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}


def _part(block: Text | Reasoning, text: str) -> Json:
    if isinstance(block, Text):
        return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
    return {"type": "reasoning_text", "text": text}


def _free_text(arguments: str) -> str:
    """The one string among them, whatever the model called it. Anything else is passed on as it was written."""
    with suppress(ValueError, RecursionError):
        (value,) = json.loads(arguments).values()
        if isinstance(value, str):
            return value
    return arguments
