"""What a request gives back. The names are vLLM's."""

from dataclasses import dataclass, field


@dataclass(slots=True)
class Logprob:
    """The model's own log-probability of a token, before temperature, penalties and filters."""

    logprob: float
    rank: int
    decoded_token: str | None = None


Logprobs = dict[int, Logprob]


@dataclass
class ToolCall:
    id: str
    name: str
    arguments: str
    """A JSON object, as text."""


@dataclass
class CompletionOutput:
    """One of a request's `n` completions."""

    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[Logprobs] | None
    finish_reason: str | None
    """"stop", "length", "tool_calls", "abort" or "error"; None while it runs."""
    stop_reason: str | int | None
    """The stop string or stop token id that ended it; None for the model's end token."""
    content: str | None = None
    """Of a finished chat reply: `text` without the reasoning and the tool calls."""
    reasoning: str | None = None
    tool_calls: list[ToolCall] = field(default_factory=list)


@dataclass
class RequestOutput:
    """A prompt and its completions."""

    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[Logprobs | None] | None
    outputs: list[CompletionOutput]
    finished: bool
    num_cached_tokens: int
    """Prompt tokens that came from the prefix cache."""
    error: str | None = None
    """Why it failed, if it did. The outputs then hold what came before."""
    index: int = 0
    """The prompt's place in its call."""
