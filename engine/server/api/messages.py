"""Anthropic's Messages API."""

import base64
import json
import math
import uuid
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from engine.common.sampling_params import MAX_STOP_STRINGS, SamplingParams
from engine.loop.request import Request
from engine.loop.stream import End, Usage
from engine.server.api.blocks import Block, BlockReply, function, joined, past_call
from engine.server.api.bodies import SHAPING, Body, Effort, TextPart, text_in
from engine.server.api.errors import ApiError
from engine.server.api.fields import Entries, Few, Items, Object, refusal
from engine.server.api.models import Models
from engine.server.api.replies import Json, event
from engine.server.config import MAX_MESSAGES
from engine.text.chat import Conversation
from engine.text.events import Call, Reasoning, Text
from engine.text.tools import MAX_TOOLS, Offer

# Clients hand back a thinking block only if it has a signature. Where the text is omitted, ours carries it.
_SIGNATURE = "pinion:"


class ContentBlock(Object):
    type: Literal["text", "thinking", "redacted_thinking", "tool_use", "tool_result"]
    text: str | None = None
    thinking: str | None = None
    signature: str = ""
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: str | Few[TextPart] = ""
    is_error: bool = False

    @model_validator(mode="after")
    def _is_whole(self) -> "ContentBlock":
        needs = {"text": ["text"], "tool_use": ["id", "name", "input"], "tool_result": ["tool_use_id"]}
        self.need(*needs.get(self.type, ()))
        return self


class Turn(Object):
    lacking: ClassVar = {"tool_calls": ([],)}
    role: Literal["system", "user", "assistant"]
    content: str | Few[ContentBlock]

    @model_validator(mode="after")
    def _fits_its_role(self) -> "Turn":
        for block in () if isinstance(self.content, str) else self.content:
            if block.type != "text" and self.role != (role := "user" if block.type == "tool_result" else "assistant"):
                raise refusal("content", f"has a {block.type} block, which belongs in a message of the role {role}")
        return self

    def parts(self) -> Iterator[Json]:
        if isinstance(self.content, str) or not self.content:
            yield {"role": self.role, "content": self.content or ""}
            return
        texts = [block.text or "" for block in self.content if block.type == "text"]
        for block in self.content:
            if block.type == "tool_use":
                yield past_call(block.id, block.name, block.input)
            elif block.type == "tool_result":
                result = "Error: " * block.is_error + text_in(block.content)
                yield {"role": "tool", "tool_call_id": block.tool_use_id, "content": result}
            elif block.type != "text":
                yield {"role": "assistant", "reasoning": block.thinking or _omitted(block.signature)}
        if texts:
            yield {"role": self.role, "content": "\n".join(texts)}


class MessagesTool(Object):
    """Anthropic's own kinds of tool come with no schema, so only its models can call them."""

    type: Literal["custom"] = "custom"
    name: str
    description: str | None = None
    input_schema: dict[str, Any]
    input_examples: Few[dict[str, Any]] | None = None
    strict: bool | None = None

    def as_function(self) -> Json:
        examples = f"Examples: {json.dumps(self.input_examples, ensure_ascii=False)}" if self.input_examples else None
        return function(self.name, [self.description, examples], self.input_schema, self.strict)


class ToolChoice(Object):
    type: Literal["auto", "any", "tool", "none"]
    name: str | None = None
    disable_parallel_tool_use: bool = False


class Thinking(Object):
    type: Literal["enabled", "adaptive", "disabled"]
    display: Literal["summarized", "omitted"] = "summarized"
    budget_tokens: Annotated[int, Field(ge=1)] | None = None


class OutputFormat(Object):
    type: Literal["json_schema"]
    definition: dict[str, Any] = Field(alias="schema")


class OutputConfig(Object):
    effort: Effort | None = None
    format: OutputFormat | None = None


class MessagesBody(Body):
    own_names: ClassVar = {"prompt": "messages", "stop": "stop_sequences", "structured_outputs": "output_config.format"}
    lacking: ClassVar = SHAPING | {"mcp_servers": ([],), "container": (), "compaction": (), "thread": ()}
    messages: Annotated[Items[Turn], Field(min_length=1, max_length=MAX_MESSAGES)]
    system: str | Few[TextPart] = ""
    max_tokens: int
    stop_sequences: Annotated[Items[str], Field(max_length=MAX_STOP_STRINGS)] | None = None
    tools: Annotated[Items[MessagesTool], Field(max_length=MAX_TOOLS)] = Field(default_factory=list)
    tool_choice: ToolChoice = ToolChoice(type="auto")
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = None
    """The older place of `output_config.format`."""
    context_management: Entries = Field(default_factory=dict)
    chat_template_kwargs: Entries = Field(default_factory=dict)
    # They change no answer.
    metadata: Entries | None = None
    speed: str | None = None

    @model_validator(mode="after")
    def _can_be_honoured(self) -> "MessagesBody":
        edits = self.context_management.get("edits") or []
        if not isinstance(edits, list) or not all(isinstance(e, dict) and e.get("keep") == "all" for e in edits):
            raise refusal("context_management", "is not supported. Leave it out, and shorten the messages yourself")
        if self.truncate_prompt_tokens:  # Its -1 leaves room for max_tokens, which here is only a bound.
            raise refusal("truncate_prompt_tokens", "is not supported here. Leave it out, and shorten the messages")
        if self.output_format and self.output_config.format:
            raise refusal("output_format", "and output_config.format say the same. Send only one")
        return self

    def prompts(self) -> list[Conversation]:
        first = [{"role": "system", "content": text_in(self.system)}] if self.system else []
        messages = joined([*first, *(part for turn in self.messages for part in turn.parts())])
        # A last message of the assistant's is the start of the reply.
        last = messages[-1]
        goes_on = last["role"] == "assistant" and "tool_calls" not in last
        if goes_on and not last["content"]:
            messages, goes_on = messages[:-1], False
        choice = self.tool_choice
        named = {"type": "function", "function": {"name": choice.name}}
        chosen = {"any": "required", "tool": named}.get(choice.type, choice.type)
        tools = [tool.as_function() for tool in self.tools]
        offer = Offer.of(tools, chosen, parallel=not choice.disable_parallel_tool_use)
        effort = self.output_config.effort
        hints: Json = {"enable_thinking": True} if self.thinking else {}
        if self.thinking and self.thinking.type == "disabled":
            effort = "none"
        elif effort == "high":  # Anthropic's default.
            effort, hints = None, hints | {"reasoning_effort": effort}
        budget = self.thinking.budget_tokens if self.thinking else None
        return [Conversation(messages, offer, self.chat_template_kwargs, not goes_on, goes_on, effort, hints, budget)]

    def form(self) -> Mapping[str, Any] | None:
        return form.definition if (form := self.output_config.format or self.output_format) else None

    def params(self) -> dict[str, Any]:
        """Clients must name a length, and by default name one beyond many a model's context. So it is only a bound."""
        stop = {} if self.stop_sequences is None else {"stop": self.stop_sequences}
        return super().params() | stop | {"max_tokens": None}

    def reply(self, requests: list[Request], _: Models) -> "MessagesReply":
        requests[0].shorten(self.max_tokens)
        return MessagesReply(self, requests[0])


class CountBody(MessagesBody):
    max_tokens: int = 0

    def answer(self, models: Models, _: str = "") -> Json:
        models.require(self.model)
        text = models.chat.render(self.prompts()[0], SamplingParams(**self.params()))
        return {"input_tokens": len(models.tokenizer.encode(text, add_special_tokens=bool(self.add_special_tokens)))}


def _omitted(signature: str) -> str:
    with suppress(ValueError):
        if signature.startswith(_SIGNATURE):
            return base64.b64decode(signature.removeprefix(_SIGNATURE)).decode()
    return ""


class MessagesReply(BlockReply):
    def __init__(self, body: MessagesBody, request: Request) -> None:
        super().__init__(request, streamed=body.stream)
        self._omits = body.thinking is not None and body.thinking.display == "omitted"
        self._max_tokens, self._has_cut_call = body.max_tokens, False
        self._content: list[Json] = []
        self._message: Json = {"id": f"msg_{uuid.uuid4().hex}", "type": "message", "role": "assistant"}
        self._message |= {"model": body.model, "content": self._content, "stop_reason": None, "stop_sequence": None}

    def failure(self, error: ApiError) -> bytes:
        return event(error.anthropic_body())

    def _document(self) -> Json:
        return self._message

    def _begin(self, usage: Usage) -> Iterator[Json]:
        """Only with the first token is it known how much of the prompt was cached."""
        yield {"type": "message_start", "message": self._message | {"usage": _usage(usage._replace(output=0))}}

    def _start(self, block: Block) -> Iterator[Json]:
        if isinstance(block, Call):
            self._content.append({"type": "tool_use", "id": block.id, "name": block.name, "input": {}})
        elif isinstance(block, Text):
            self._content.append({"type": "text", "text": ""})
        else:
            self._content.append({"type": "thinking", "thinking": "", "signature": ""})
        yield self._event("start", content_block=self._content[-1])

    def _grow(self, block: Block, text: str) -> Iterator[Json]:
        if isinstance(block, Call):
            yield self._event("delta", delta={"type": "input_json_delta", "partial_json": text})
        elif isinstance(block, Text):
            yield self._event("delta", delta={"type": "text_delta", "text": text})
        elif not self._omits:
            yield self._event("delta", delta={"type": "thinking_delta", "thinking": text})

    def _stop(self, block: Block, text: str, cut: str | None, *, whole: bool) -> Iterator[Json]:
        if isinstance(block, Reasoning):
            signature = _SIGNATURE + (base64.b64encode(text.encode()).decode() if self._omits else "")
            self._content[-1] |= {"thinking": "" if self._omits else text, "signature": signature}
            yield self._event("delta", delta={"type": "signature_delta", "signature": signature})
        elif isinstance(block, Text):
            self._content[-1]["text"] = text
        elif not self.streamed:
            self._content[-1]["input"] = json.loads(text, parse_float=_number, parse_int=_number)
        self._has_cut_call |= cut is not None
        yield self._event("stop")

    def _end(self, end: End, usage: Usage) -> Iterator[Json]:
        stop = end.stop if isinstance(end.stop, str) and end.reason == "stop" else None
        reason = "stop_sequence" if stop else "tool_use" if end.reason == "tool_calls" else "end_turn"
        if end.reason == "length":
            reason = "max_tokens" if usage.output >= self._max_tokens else "model_context_window_exceeded"
        elif self._has_cut_call and not stop:  # By this clients know not to run half a call.
            reason = "max_tokens"
        delta = {"stop_reason": reason, "stop_sequence": stop}
        self._message |= delta | {"usage": _usage(usage)}
        yield {"type": "message_delta", "delta": delta, "usage": _usage(usage)}
        yield {"type": "message_stop"}

    def _event(self, stage: str, **fields: Any) -> Json:
        return {"type": f"content_block_{stage}", "index": len(self._content) - 1, **fields}


def _number(text: str) -> Any:
    """A model can write one that is too large for a float."""
    return json.loads(text) if math.isfinite(float(text)) else text


def _usage(usage: Usage) -> Json:
    """Here the cached tokens are not among the input's."""
    return {
        "input_tokens": usage.prompt - usage.cached,
        "cache_read_input_tokens": usage.cached,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.output,
        "output_tokens_details": {"thinking_tokens": min(usage.reasoning, usage.output)},
    }
