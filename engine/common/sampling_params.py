"""How one request is sampled, and when it stops."""

import enum
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields

from engine.common.checks import SEEDS, Checks, setting
from engine.common.structured_outputs import StructuredOutputsParams
from engine.errors import RequestError

MAX_LOGPROBS = 100
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_BAD_WORDS = 1024
# Dividing logits by less than this can overflow float32, and draws the greedy token anyway.
_GREEDY_BELOW = 1e-5

check = Checks(RequestError)
_check_id = Checks(RequestError, "Each token id in {}".format)


class RequestOutputKind(enum.Enum):
    """What each result of `AsyncLLM.generate` holds."""

    CUMULATIVE = 0
    DELTA = 1
    FINAL_ONLY = 2


@dataclass(kw_only=True)
class SamplingParams:
    """The names and defaults are vLLM's; docs/python-api.md describes each field."""

    n: int = setting(1, span=(1,))
    temperature: float = setting(1.0, "0 is greedy", span=(0, 1000))
    top_k: int = setting(0, "sample from the N likeliest tokens", span=(-1,))
    top_p: float = setting(1.0, "sample from the likeliest tokens that add up to X", span=(0, 1))
    min_p: float = setting(0.0, "sample from tokens at least X as likely as the best", span=(0, 1))
    presence_penalty: float = setting(0.0, "subtract this from the logit of a token in the output", span=(-2, 2))
    frequency_penalty: float = setting(0.0, "subtract this for each time that it is there", span=(-2, 2))
    repetition_penalty: float = setting(1.0, "above 1, discourage tokens already seen", span=(0.001, 1000))
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = setting(None, span=SEEDS)
    max_tokens: int | None = setting(16, span=(0,))
    min_tokens: int = setting(0, span=(0,))
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    logprobs: int | None = setting(None, span=(0, MAX_LOGPROBS))
    prompt_logprobs: int | None = setting(None, span=(0, MAX_LOGPROBS))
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
        check.settings(self)
        if self.seed == -1:  # vLLM's other word for no seed.
            self.seed = None
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            check.refuse("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        self.stop = _strings("stop", self.stop, MAX_STOP_STRINGS)
        self.bad_words = _strings("bad_words", self.bad_words, MAX_BAD_WORDS) or None
        self.stop_token_ids = [] if self.stop_token_ids is None else token_ids("stop_token_ids", self.stop_token_ids)
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = token_ids("allowed_token_ids", self.allowed_token_ids)
            if not self.allowed_token_ids:
                check.refuse("allowed_token_ids", "at least one token id", self.allowed_token_ids)
        if self.truncate_prompt_tokens not in (None, -1):
            self.truncate_prompt_tokens = check.integer("truncate_prompt_tokens", self.truncate_prompt_tokens, 1)
        if self.logit_bias is not None:
            biases = [check.number("logit_bias", bias, -100, 100) for bias in self.logit_bias.values()]
            self.logit_bias = dict(zip(token_ids("logit_bias", self.logit_bias), biases, strict=True))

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


def token_ids(name: str, ids: object, highest: float = math.inf) -> list[int]:
    if not isinstance(ids, Iterable):
        check.refuse(name, "a list of token ids", ids)
    tokens = list(ids)
    if set(map(type, tokens)) <= {int} and min(tokens, default=0) >= 0 and max(tokens, default=0) <= highest:
        return tokens
    return [_check_id.integer(name, token, 0, highest) for token in tokens]
