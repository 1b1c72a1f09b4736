"""What the APIs' bodies share. Types are checked here, and the ranges of sampling options by SamplingParams."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field

from engine.common.sampling_params import check
from engine.common.structured_outputs import StructuredOutputsParams
from engine.errors import RequestError
from engine.server.api.fields import Entries, Few, Lacking, Object
from engine.text.tools import Offer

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


class Sampling(Object):
    """The fields that pass to SamplingParams as they are, in every API."""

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


class Body(Sampling):
    """Asks for generation."""

    lacking: ClassVar = SHAPING
    model: str
    logit_bias: Entries | None = None
    structured_outputs: Entries | None = None
    cache_salt: str | None = None
    stream: bool = False

    def sampling(self, schema: Mapping[str, Any] | None, schema_field: str, **own: Any) -> dict[str, Any]:
        """The arguments of SamplingParams that were given. `own` are those that this API spells in its own way."""
        given = {name: getattr(self, name) for name in self.model_fields_set & Sampling.model_fields.keys()}
        if self.logit_bias:
            given["logit_bias"] = {_token_id(token): bias for token, bias in self.logit_bias.items()}
        form = {name: value for name, value in (self.structured_outputs or {}).items() if value not in (None, False)}
        if form and schema is not None:
            raise RequestError(f"Send only one of {schema_field} and structured_outputs.", schema_field)
        if form or schema is not None:
            given["structured_outputs"] = StructuredOutputsParams(**form or {"json": schema})
        return given | {name: value for name, value in own.items() if value is not None}

    def names(self) -> Mapping[str, str]:
        """What this body calls the engine's parameters, for its refusals."""
        return {}


@dataclass
class Conversation:
    """What every API's messages, tools and wishes for reasoning are turned into."""

    messages: list[dict[str, Any]]
    offer: Offer
    variables: Mapping[str, Any] = field(default_factory=dict)
    effort: str | None = None
    """The template must be able to apply it."""
    hints: Mapping[str, Any] = field(default_factory=dict)
    """Variables that ask for no more than a model does by default, so that a template need not read them."""
    options: Mapping[str, bool] = field(default_factory=lambda: {"add_generation_prompt": True})
    add_special_tokens: bool = False


class Part(Object):
    text: str


class TextPart(Part):
    type: Literal["text"]


def text_in(content: str | Sequence[Part] | None) -> str:
    return content if isinstance(content, str) else "\n".join(part.text for part in content or ())


class DetokenizeBody(Object):
    model: str | None = None
    tokens: Annotated[list[int], Field(fail_fast=True)]


def _token_id(key: str) -> int:
    if not (key.isascii() and key.isdecimal() and len(key) <= 10):
        check.refuse("logit_bias", "keyed by token ids", key)
    return int(key)
