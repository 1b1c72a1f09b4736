"""What the APIs' bodies share. Types are checked here, and the ranges of sampling options by SamplingParams."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import fields
from typing import Any, ClassVar, Literal

from engine.common.sampling_params import SamplingParams, check
from engine.common.structured_outputs import StructuredOutputsParams
from engine.errors import RequestError
from engine.loop.intake import Prompt
from engine.loop.request import Request
from engine.server.api import limits
from engine.server.api.fields import Entries, Few, Lacking, Object
from engine.server.api.models import Models
from engine.server.api.replies import Json, Reply
from engine.text.chat import Conversation

_PARAMETERS = {each.name for each in fields(SamplingParams)}
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]

# What shapes a reply in one of our APIs, or at vLLM, SGLang or llama.cpp. A body that does not apply one refuses it.
SHAPING: Lacking = {
    **dict.fromkeys(("n", "best_of", "num_beams", "length_penalty", "typical_p", "tfs_z", "repeat_penalty"), (1,)),
    **dict.fromkeys(("top_a", "mirostat", "no_repeat_ngram_size", "dry_multiplier", "xtc_probability"), (0,)),
    **dict.fromkeys(("echo", "logprobs", "top_logprobs", "use_beam_search", "return_token_ids"), (False,)),
    **dict.fromkeys(("return_tokens_as_token_ids", "continue_final_message", "no_stop_trim"), (False,)),
    **dict.fromkeys(("include_reasoning", "spaces_between_special_tokens", "add_generation_prompt"), (True,)),
    **dict.fromkeys(("stop", "stop_sequences", "tools", "functions", "documents", "logits_processors"), ([],)),
    **dict.fromkeys(("extra_body", "vllm_xargs", "mm_processor_kwargs", "chat_template_kwargs", "reasoning"), ({},)),
    **dict.fromkeys(("suffix", "system", "instructions"), ("",)),
    **dict.fromkeys(("tool_choice", "function_call"), ("none", "auto")),
    **dict.fromkeys(("max_tokens", "max_completion_tokens", "max_output_tokens", "max_new_tokens", "n_predict"), ()),
    **dict.fromkeys(("prompt", "messages", "input", "prompt_embeds", "prompt_logprobs", "chat_template"), ()),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structural_tag"), ()),
    **dict.fromkeys(("grammar", "json_schema", "regex", "ebnf", "text", "output_config", "output_format"), ()),
    **dict.fromkeys(("thinking", "enable_thinking", "thinking_token_budget", "reasoning_effort", "do_sample"), ()),
    **dict.fromkeys(("audio", "moderation", "web_search_options", "lora_path", "previous_response_id"), ()),
    **dict.fromkeys(("stop_regex", "sampling_params", "custom_logit_processor", "thinking_budget", "think"), ()),
    **dict.fromkeys(("truncation_side", "repetition_detection", "logprob_token_ids", "top_n_sigma"), ()),
    "response_format": ({"type": "text"},),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}


class Posted(Object):
    """A route's body."""

    @abstractmethod
    def answer(self, models: Models, owner: str = "", /) -> Reply | Json:
        """A reply that is still to be generated, or a finished one. It does not belong on the event loop."""

    def names(self) -> Mapping[str, str]:
        """What it calls the engine's parameters, for its refusals."""
        return {}


class Body(Posted):
    """Asks for generation. A field that SamplingParams has too passes to it, unless `params` says otherwise."""

    lacking: ClassVar = SHAPING
    own_names: ClassVar[dict[str, str]]
    usual_length: ClassVar[int | None] = None
    model: str
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    seed: int | None = None
    min_tokens: int | None = None
    stop_token_ids: Few[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    allowed_token_ids: Few[int] | None = None
    bad_words: Few[str] | None = None
    truncate_prompt_tokens: int | None = None
    logit_bias: Entries | None = None
    structured_outputs: Entries | None = None
    add_special_tokens: bool | None = None
    cache_salt: str | None = None
    stream: bool = False

    @abstractmethod
    def prompts(self) -> Sequence[Prompt | Conversation]: ...

    @abstractmethod
    def form(self) -> Mapping[str, Any] | None:
        """The JSON schema that it asks for in its API's own way."""

    @abstractmethod
    def reply(self, requests: list[Request], models: Models, /) -> Reply: ...

    def params(self) -> dict[str, Any]:
        """The arguments of SamplingParams that were given."""
        given = {name: getattr(self, name) for name in self.model_fields_set & _PARAMETERS}
        if self.logit_bias:
            given["logit_bias"] = {_token_id(token): bias for token, bias in self.logit_bias.items()}
        form = {
            name: value for name, value in given.pop("structured_outputs", {}).items() if value not in (None, False)
        }
        if (schema := self.form()) is not None and form:
            own = self.own_names["structured_outputs"]
            raise RequestError(f"Send only one of {own} and structured_outputs.", own)
        if form or schema is not None:
            given["structured_outputs"] = StructuredOutputsParams(**form or {"json": schema})
        return given

    def names(self) -> Mapping[str, str]:
        return self.own_names | ({"structured_outputs": "structured_outputs"} if self.structured_outputs else {})

    def answer(self, models: Models, owner: str = "") -> Reply | Json:
        engine, adapter, given, prompts = models.engine, models.require(self.model), self.params(), self.prompts()
        params = SamplingParams(**{"max_tokens": self.usual_length, **engine.model.generation.defaults, **given})
        limits.check_choices(params, len(prompts), models.max_choices)
        how: dict[str, Any] = self.model_dump(include={"add_special_tokens", "cache_salt"})
        requests, tokens, asked = [], 0, given.get("max_tokens")
        for index, prompt in enumerate(prompts):
            try:
                request = engine.intake.prepare(prompt, params, chat=models.chat, adapter=adapter, owner=owner, **how)
                limits.check_room(len(request.prompt_token_ids), asked or 0, engine.limits.max_model_len)
            except RequestError as error:
                raise error.about(f"Prompt {index}") if len(prompts) > 1 else error from None
            requests.append(request)
            limits.check_prompt_tokens(tokens := tokens + params.n * len(request.prompt_token_ids))
        limits.bound_scores(requests, streamed=self.stream, asked=asked is not None)
        return self.reply(requests, models)


class Part(Object):
    text: str


class TextPart(Part):
    type: Literal["text"]


def text_in(content: str | Sequence[Part] | None) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content or ())


def _token_id(key: str) -> int:
    if not (key.isascii() and key.isdecimal() and len(key) <= 10):
        check.refuse("logit_bias", "keyed by token ids", key)
    return int(key)
