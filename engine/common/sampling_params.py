"""How one request is sampled, and when it stops."""

import enum
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields

from engine.common.checks import Checks
from engine.common.structured_outputs import StructuredOutputsParams
from engine.errors import RequestError

MAX_LOGPROBS = 100
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 1024
# Dividing logits by less than this can overflow float32, and draws the greedy token anyway.
_GREEDY_BELOW = 1e-5

check = Checks(RequestError)


class RequestOutputKind(enum.Enum):
    """What each result of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(kw_only=True)
class SamplingParams:
    """The names and defaults are vLLM's; docs/python-api.md describes each field."""

    n: int = 1
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    max_tokens: int | None = 16
    min_tokens: int = 0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    structured_outputs: StructuredOutputsParams | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    truncate_prompt_tokens: int | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __new__(cls, /, *_: object, **given: object) -> "SamplingParams":
        if given:  # Unpickling gives none, and the ranks do that in every step.
            check.names("SamplingParams", given, [field.name for field in fields(cls)])
        return super().__new__(cls)

    def __post_init__(self) -> None:
        self.n = check.integer("n", self.n, 1)
        self.temperature = check.number("temperature", self.temperature, 0, 1000)
        self.top_k = check.integer("top_k", self.top_k, -1)
        self.top_p = check.number("top_p", self.top_p, 0, 1)
        self.min_p = check.number("min_p", self.min_p, 0, 1)
        self.presence_penalty = check.number("presence_penalty", self.presence_penalty, -2, 2)
        self.frequency_penalty = check.number("frequency_penalty", self.frequency_penalty, -2, 2)
        self.repetition_penalty = check.number("repetition_penalty", self.repetition_penalty, 0.001, 1000)
        if self.seed == -1:  # vLLM's other word for no seed.
            self.seed = None
        if self.seed is not None:
            self.seed = check.integer("seed", self.seed, -(2**63), 2**64 - 1)
        if self.max_tokens is not None:
            self.max_tokens = check.integer("max_tokens", self.max_tokens, 0)
        self.min_tokens = check.integer("min_tokens", self.min_tokens, 0)
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            check.refuse("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        for name in ("logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                setattr(self, name, check.integer(name, getattr(self, name), 0, MAX_LOGPROBS))
        for name in ("ignore_eos", "include_stop_str_in_output", "skip_special_tokens"):
            check.flag(name, getattr(self, name))
        self.stop = _strings("stop", self.stop, MAX_STOP_STRINGS)
        self.bad_words = _strings("bad_words", self.bad_words, MAX_BAD_WORDS) or None
        self.stop_token_ids = _token_ids("stop_token_ids", self.stop_token_ids)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                check.refuse("allowed_token_ids", "at least one token id", self.allowed_token_ids)
        if self.truncate_prompt_tokens not in (None, -1):
            self.truncate_prompt_tokens = check.integer("truncate_prompt_tokens", self.truncate_prompt_tokens, 1)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            check.refuse("structured_outputs", "a StructuredOutputsParams", self.structured_outputs)
        if not isinstance(self.output_kind, RequestOutputKind):
            check.refuse("output_kind", "a RequestOutputKind", self.output_kind)
        self.logit_bias = _logit_bias(self.logit_bias)

    @property
    def greedy(self) -> bool:
        return self.temperature < _GREEDY_BELOW

    @property
    def penalised(self) -> bool:
        return bool(self.presence_penalty or self.frequency_penalty or self.repetition_penalty != 1)


def _strings(name: str, given: object, most: int) -> list[str]:
    strings = [] if given is None else [given] if isinstance(given, str) else given
    if not isinstance(strings, Sequence) or len(strings) > most:
        check.refuse(name, f"a string or a list of at most {most} strings", given)
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= MAX_STOP_LENGTH:
            check.refuse(name, f"made of strings of 1 to {MAX_STOP_LENGTH} characters", string)
    return list(strings)


def _token_ids(name: str, ids: object) -> list[int]:
    if ids is None:
        return []
    if not isinstance(ids, Iterable):
        check.refuse(name, "a list of token ids", ids)
    return [check.integer(name, token, 0) for token in ids]


def _logit_bias(bias: object) -> dict[int, float] | None:
    if bias is None:
        return None
    if not isinstance(bias, Mapping):
        check.refuse("logit_bias", "a mapping of token ids to numbers", bias)
    return {check.integer("logit_bias", k, 0): check.number("logit_bias", v, -100, 100) for k, v in bias.items()}
