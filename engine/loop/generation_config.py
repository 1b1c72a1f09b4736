"""What a model's makers say about sampling from it."""

import logging
import os
import reprlib
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import transformers

from engine.checkpoints.files import MEND, check_flags, checks_of, read_json
from engine.common.sampling_params import SamplingParams
from engine.errors import ModelError, RequestError

_PLAIN = SamplingParams()
_FILTERS = ("temperature", "top_k", "top_p", "min_p")
_GREEDY_FIELDS = ("repetition_penalty", "stop")
_FIELDS = {name: name for name in (*_FILTERS, "repetition_penalty")}
_FIELDS |= {"max_new_tokens": "max_tokens", "stop_strings": "stop"}
# Labels, what transformers returns, how it gets there, and the details of modes that are warned of themselves.
_CHANGES_NO_TOKEN = {
    *("_commit_hash", "_from_model_config", "transformers_version"),
    *("bos_token_id", "decoder_start_token_id", "pad_token_id"),
    *("output_attentions", "output_hidden_states", "output_logits", "output_scores", "return_dict_in_generate"),
    *("cache_config", "cache_implementation", "compile_config", "continuous_batching_config", "disable_compile"),
    *("attn_implementation", "low_memory", "max_cache_len", "prefill_chunk_size", "renormalize_logits", "use_cache"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_lookbehind", "target_lookbehind"),
    *("max_matching_ngram_size", "num_assistant_tokens", "num_assistant_tokens_schedule", "prompt_lookup_num_tokens"),
    *("diversity_penalty", "early_stopping", "length_penalty", "num_beam_groups"),
}
# The value that asks for nothing, where that is not zero, false or empty. Old files all have that max_length.
_NEUTRAL = {"max_length": 20} | dict.fromkeys(
    ("encoder_repetition_penalty", "guidance_scale", "num_beams", "num_return_sequences", "typical_p"), 1
)

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class GenerationConfig:
    defaults: dict[str, Any]
    """Arguments of SamplingParams."""
    end_tokens: frozenset[int]
    banned: frozenset[int] = frozenset()
    banned_first: frozenset[int] = frozenset()

    def warn_if_replaced(self, given: SamplingParams) -> None:
        """A SamplingParams brings defaults of its own. Say, once, which of the model's that costs."""
        used = self._unwarned.intersection(_GREEDY_FIELDS if given.greedy else _GREEDY_FIELDS + _FILTERS)
        if lost := sorted(name for name in used if getattr(given, name) == getattr(_PLAIN, name)):
            self._unwarned.difference_update(lost)
            values = ", ".join(f"{name}={self.defaults[name]!r}" for name in lost)
            logger.warning("The sampling parameters given replace the model's defaults, so it runs without %s.", values)

    @cached_property
    def _unwarned(self) -> set[str]:
        model = SamplingParams(**self.defaults)
        return {name for name in self.defaults if getattr(model, name) != getattr(_PLAIN, name)}


def read_generation_config(
    folder: Path, config: Any, tokenizer_end: int | None, *, text: bool = True, source: str = "auto"
) -> GenerationConfig:
    """Any end token of generation_config.json, config.json or the tokenizer ends a completion.

    Without `text` there is no tokenizer, which stop strings need. The `source` "vllm" leaves out the defaults, and
    a folder takes the place of the model's.
    """
    if source not in ("auto", "vllm"):
        folder = Path(source)
    file, unread = _settings(folder)
    check = checks_of(file)
    check_flags(unread, check)
    # Each setting is taken out as it is applied, and what is left is warned of.
    given = {name: unread.pop(name) for name in _FIELDS if name in unread and (text or name != "stop_strings")}
    defaults = _defaults(given, file)
    if not check.flag("do_sample", unread.pop("do_sample", True)):
        defaults["temperature"] = 0

    def tokens(name: str, value: Any) -> frozenset[int]:
        ids = [] if value is None else value if isinstance(value, list) else [value]
        if not all(type(token) is int for token in ids):
            check.refuse(name, "a token id or a list of them", value)
        return frozenset(token for token in ids if 0 <= token < config.vocab_size)

    own_ends = tokens("eos_token_id", unread.pop("eos_token_id", None))
    ends = own_ends | tokens("eos_token_id", config.eos_token_id) | tokens("eos_token_id", tokenizer_end)
    banned, first = (tokens(name, unread.pop(name, None)) for name in ("suppress_tokens", "begin_suppress_tokens"))
    words = unread.pop("bad_words_ids", [])
    if not isinstance(words, list):
        check.refuse("bad_words_ids", "a list of lists of token ids", words)
    for word in words:
        ids = tokens("bad_words_ids", word)
        if isinstance(word, list) and len(word) > 1:
            unread.setdefault("bad_words_ids", []).append(word)
        else:
            banned |= ids - own_ends  # As in transformers, these never bar the end.
    if len(banned | first) == config.vocab_size:
        raise ModelError(f"{file} suppresses every token. {MEND}")

    if "max_length" in unread:
        length = check.integer("max_length", unread["max_length"], 0)
        if "max_new_tokens" in given or length >= config.max_position_embeddings:
            del unread["max_length"]
    if rest := [f"{name}={reprlib.repr(value)}" for name, value in unread.items() if _has_effect(name, value)]:
        logger.warning("These settings in %s are not applied: %s.", file, ", ".join(rest))
    return GenerationConfig({} if source == "vllm" else defaults, ends, banned, first)


def _settings(folder: Path) -> tuple[str, dict[str, Any]]:
    """Models from before generation_config.json have its settings in config.json."""
    file = "generation_config.json"
    if os.path.lexists(folder / file):
        settings = read_json(folder / file)
    else:
        file, known = "config.json", vars(transformers.GenerationConfig())  # type: ignore[no-untyped-call]
        raw = read_json(folder / file)
        levels = (raw.get("text_config") or {}, raw)
        settings = {name: level[name] for level in levels for name in known if level.get(name) is not None}
    return file, {name: value for name, value in settings.items() if value is not None}


def _defaults(given: dict[str, Any], file: str) -> dict[str, Any]:
    for name, value in given.items():
        try:
            SamplingParams(**{_FIELDS[name]: value})
        except RequestError as error:
            raise ModelError(f"In {file}, {name}{str(error).removeprefix(_FIELDS[name])} {MEND}") from None
    return {_FIELDS[name]: value for name, value in given.items()}


def _has_effect(name: str, value: Any) -> bool:
    if name in _CHANGES_NO_TOKEN and value != "quantized":  # The one cache_implementation that rounds.
        return False
    if name in _NEUTRAL:
        return bool(value != _NEUTRAL[name])
    return bool(value) or name.endswith("_token_id")
