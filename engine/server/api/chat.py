"""OpenAI's chat API."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, model_validator

from engine.errors import RequestError
from engine.loop.request import Request
from engine.loop.stream import Piece, Usage
from engine.server.api import logprobs
from engine.server.api.bodies import Effort, TextPart, text_in
from engine.server.api.completions import ChoicesBody, ChoicesReply, TopCount
from engine.server.api.fields import Entries, Few, Items, Object, refusal
from engine.server.api.models import Models
from engine.server.config import MAX_MESSAGES
from engine.text.chat import Conversation
from engine.text.events import Arguments, Call, Reasoning, Text, settled, text_of
from engine.text.tools import MAX_TOOLS, Offer


class CalledFunction(Object):
    name: str
    arguments: str | dict[str, Any] = "{}"


class ToolCall(Object):
    id: str | None = None
    type: Literal["function"] = "function"
    function: CalledFunction


class Message(Object):
    lacking: ClassVar = {"function_call": (), "audio": (), "refusal": ("",), "images": ([],)}
    # At other servers these make the message the start of the reply.
    lacking |= {"prefix": (False,), "partial": (False,)}
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: str | Few[TextPart] | None = None
    name: str | None = None
    tool_calls: Few[ToolCall] | None = None
    tool_call_id: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None

    @model_validator(mode="after")
    def _fits_its_role(self) -> "Message":
        if self.role != "assistant":
            self.need("content")
        owners = {"tool_calls": "assistant", "reasoning": "assistant", "reasoning_content": "assistant"}
        for name, role in (owners | {"tool_call_id": "tool"}).items():
            if getattr(self, name) and self.role != role:
                raise refusal(name, f"belongs in a message of the role {role}")
        return self


class Function(Object):
    lacking: ClassVar = {"input_schema": ()}
    name: str
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Object):
    type: Literal["function"]
    function: Function


Messages = Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class Rendering(Object):
    """What shapes a prompt, beside its messages."""

    tools: Annotated[Items[Tool], Field(max_length=MAX_TOOLS)] | None = None
    tool_choice: Literal["auto", "required", "none"] | Entries = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: Effort | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False
    chat_template_kwargs: Entries = Field(default_factory=dict)

    def conversation(self, messages: list[Message]) -> Conversation:
        tools = [tool.model_dump(exclude_none=True) for tool in self.tools or ()]
        return Conversation(
            [each.model_dump(exclude_none=True) | {"content": text_in(each.content)} for each in messages],
            Offer.of(tools, self.tool_choice, parallel=self.parallel_tool_calls),
            self.chat_template_kwargs,
            self.add_generation_prompt,
            self.continue_final_message,
            self.reasoning_effort,
        )


class ChatBody(ChoicesBody, Rendering):
    messages: Messages
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: TopCount = 0

    def prompts(self) -> list[Conversation]:
        return [self.conversation(self.messages)]

    def params(self) -> dict[str, Any]:
        if self.top_logprobs and not self.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true.", "top_logprobs")
        newer = {} if self.max_completion_tokens is None else {"max_tokens": self.max_completion_tokens}
        return super().params() | {"logprobs": self.top_logprobs if self.logprobs else None} | newer

    def names(self) -> Mapping[str, str]:
        newer = {} if self.max_completion_tokens is None else {"max_tokens": "max_completion_tokens"}
        return {**super().names(), "prompt": "messages", "logprobs": "top_logprobs", **newer}

    def reply(self, requests: list[Request], models: Models) -> "ChatReply":
        return ChatReply(self, requests, models.tokenizer)


class ChatReply(ChoicesReply):
    id_prefix, objects = "chatcmpl", ("chat.completion", "chat.completion.chunk")

    def opening(self) -> bytes:
        start = {"delta": {"role": "assistant", "content": ""}, "logprobs": None, "finish_reason": None}
        usage = Usage(len(self.requests[0].prompt_token_ids), 0, 0, 0)
        return b"".join(self._chunk({"index": n, **start}, usage, **self._prompt_ids()) for n in range(self.choices))

    def _prompt_ids(self) -> dict[str, Any]:
        return {"prompt_token_ids": self.requests[0].prompt_token_ids} if self._with_ids else {}

    def _content(self, piece: Piece) -> dict[str, Any]:
        events = piece.events if self.streamed else settled(piece.events)
        content, reasoning = text_of(events, Text), text_of(events, Reasoning)
        calls: dict[int, dict[str, Any]] = {}
        for each in events:
            if isinstance(each, Call):
                function = {"name": each.name, "arguments": ""}
                calls[each.index] = {"id": each.id, "type": "function", "function": function}
            elif isinstance(each, Arguments):
                calls.setdefault(each.index, {"function": {"arguments": ""}})["function"]["arguments"] += each.text
        message: dict[str, Any] = {"content": content}
        if reasoning:  # Clients know it by one name or the other.
            message |= {"reasoning": reasoning, "reasoning_content": reasoning}
        if calls:
            listed = [{"index": index, **call} if self.streamed else call for index, call in calls.items()]
            message |= {"content": content or None, "tool_calls": listed}
        top = piece.request.params.logprobs
        scores = None if top is None else logprobs.for_chat(self._tokenizer, piece.tokens, piece.logprobs, top)
        if self.streamed:
            return {"delta": message, "logprobs": scores}
        return {"message": {"role": "assistant", **message, "refusal": None}, "logprobs": scores}
