"""The one way in: it turns a prompt or a conversation into a request that is sure to run, or refuses it."""

import hashlib
import itertools
from bisect import bisect_right
from collections.abc import Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from engine.common.sampling_params import SamplingParams, check, token_ids
from engine.common.structured_outputs import Composed
from engine.config import BLOCK_SIZE
from engine.errors import ContextLengthError, RequestError, option
from engine.loop.loading import LoadedModel
from engine.loop.request import Completion, Request
from engine.scheduling.adapters import Adapter
from engine.scheduling.block_manager import peak_blocks
from engine.scheduling.sequence import Sequence
from engine.text.chat import Chat, Conversation
from engine.text.grammars import Grammars
from engine.text.guides import Constraint
from engine.text.reply_parsers import Syntax
from engine.text.response_forms import HARMONY, MESSAGE_END

Prompt = str | list[int] | Mapping[str, Any]

_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}


class Intake:
    """It touches none of the engine's state, so any thread may call it."""

    def __init__(self, model: LoadedModel) -> None:
        limits, tokenizer, generation = model.executor.limits, model.tokenizer, model.generation
        self._model, self._limits, self._end_tokens = model, limits, generation.end_tokens
        self._sequence = partial(Sequence, banned=generation.banned, banned_first=generation.banned_first)
        self._ids = itertools.count()
        # Every prompt of a call has the same ones.
        self._spell = lru_cache(maxsize=8)(self._spellings)
        self.grammars = Grammars(tokenizer, limits.vocab_size, self._end_tokens) if tokenizer else None
        self.longest_cached = bisect_right(
            range(1, limits.max_model_len + 1),
            limits.num_blocks,
            key=lambda length: peak_blocks(limits.windows, length, limits.max_num_batched_tokens),
        )
        """The longest sequence whose KV fits the cache."""

    def prepare(
        self,
        prompt: Prompt | Conversation,
        params: SamplingParams,
        *,
        chat: Chat | None = None,
        add_special_tokens: bool | None = None,
        adapter: Adapter | None = None,
        cache_salt: str | None = None,
        owner: str = "",
        **changes: Any,
    ) -> Request:
        """What is left to do is `Request.compile`, which alone can take long. `changes` are made to `params`.

        The request shares the prefix cache only with those of its `owner`, whatever salts the others choose.
        """
        check.instance("sampling_params", params, SamplingParams)
        params, syntax = replace(params, **changes), None  # A checked copy, which the caller cannot reach.
        if isinstance(prompt, Conversation):
            prompt, params, syntax = (chat or Chat(self._model.need_tokenizer())).prompt(prompt, params)
        fields = _fields(prompt)
        # A chat template writes the special tokens itself.
        text, tokens = self._read(fields, special=not syntax if add_special_tokens is None else add_special_tokens)
        if (kept := params.truncate_prompt_tokens) == -1:
            longest = min(self._limits.max_model_len, self.longest_cached + 1)
            if (kept := longest - (params.max_tokens or 1)) < 1:
                raise ContextLengthError(
                    f"max_tokens leaves no room for a prompt in {longest} tokens. Lower it, or do not truncate.",
                    "max_tokens",
                )
        if kept and kept < len(tokens):
            text, tokens = None, tokens[-kept:]
        self._check(params)
        adapter = adapter or self._model.own_adapter
        salt = _salt(fields.get("cache_salt", cache_salt), owner, adapter)
        tokenizer, constraint = self._model.tokenizer, self._constraint(params, syntax)
        request = Request(str(next(self._ids)), text, tokens, params, tokenizer, syntax, constraint, adapter, salt)
        self.rewind(request)
        return request

    def rewind(self, request: Request) -> None:
        """Put a request at its start."""
        params, tokens = request.params, request.prompt_token_ids
        max_length = self._max_length(len(tokens), params)
        # Nothing can follow the end of a grammar.
        endless = params.ignore_eos and not params.structured_outputs
        ends = frozenset(params.stop_token_ids or ()) | (frozenset() if endless else self._end_tokens)
        # Every step carries them to the ranks, which get masks in place of these.
        drawn = params
        if request.constraint:
            drawn = replace(params, structured_outputs=None, allowed_token_ids=None, bad_words=None)
        sequences = [
            self._sequence(tokens[:], drawn, max_length, ends, index, salt=request.salt, adapter=request.adapter)
            for index in range(params.n)
        ]
        sequences[0].forks = sequences[1:]
        request.completions = [Completion(request, sequence) for sequence in sequences]
        request.prompt_logprobs, request.error, request.at_fault = [None], None, None

    def _constraint(self, params: SamplingParams, syntax: Syntax | None) -> Constraint | None:
        form, grammar, closing = params.structured_outputs, None, []
        if syntax and syntax.reasoning and syntax.reasoning_budget:
            tag = MESSAGE_END if syntax.reasoning == HARMONY else syntax.reasoning.closing
            closing = self._model.need_tokenizer().encode(tag, add_special_tokens=False)
        if not (form or closing or params.allowed_token_ids or params.bad_words):
            return None
        if form:
            self._model.need_tokenizer("Structured output", "structured_outputs")
            assert self.grammars is not None
            grammar = self.grammars, form.source
        words = self._spell(tuple(params.bad_words)) if params.bad_words else []
        size = self.grammars.size if self.grammars else self._limits.vocab_size
        parameter = form.parameter if isinstance(form, Composed) else "structured_outputs"
        return Constraint(size, params.allowed_token_ids, words, grammar, parameter, closing)

    def _spellings(self, words: tuple[str, ...]) -> list[list[int]]:
        encode = self._model.need_tokenizer("A bad word", "bad_words").encode
        forms = (form for word in words for form in ((word.lstrip(), f" {word.lstrip()}") if word.strip() else (word,)))
        return [tokens for form in forms if (tokens := encode(form, add_special_tokens=False, parameter="bad_words"))]

    def _read(self, fields: Mapping[str, Any], *, special: bool) -> tuple[str | None, list[int]]:
        text, ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if ids is None:
            text = check.instance("prompt", text, str)
            ids = text and self._model.need_tokenizer("A text", "prompt").encode(text, add_special_tokens=special)
        tokens = token_ids("prompt", ids, self._limits.vocab_size - 1)
        if not tokens:
            raise RequestError("The prompt is empty. It needs at least 1 token.", "prompt")
        return text, tokens

    def _check(self, params: SamplingParams) -> None:
        for name in ("stop_token_ids", "allowed_token_ids", "logit_bias"):
            token_ids(name, getattr(params, name) or (), self._limits.vocab_size - 1)
        if params.n > self._limits.max_num_seqs:
            check.refuse("n", f"at most max_num_seqs ({self._limits.max_num_seqs})", params.n)
        if params.stop:
            self._model.need_tokenizer("A stop string", "stop")

    def _max_length(self, prompt: int, params: SamplingParams) -> int:
        context = self._limits.max_model_len
        if prompt + (params.max_tokens != 0) > context:
            raise ContextLengthError(
                f"The prompt has {prompt} tokens, and {option('max_model_len')} is {context}, output included. "
                f"Shorten it, or raise {option('max_model_len')} if the model takes more.",
                "prompt",
            )
        # The last token is never fed back, so it needs no KV.
        cached = self.longest_cached
        length = min(context, max(prompt, cached) + 1 if params.max_tokens is None else prompt + params.max_tokens)
        if max(prompt, length - 1) > cached:
            raise ContextLengthError(
                f"The request may grow to {length} tokens, and the KV cache ({self._limits.num_blocks} blocks of "
                f"{BLOCK_SIZE}) holds at most {cached} of one sequence. Ask for fewer, or give the cache more memory.",
                "prompt" if prompt > cached else "max_tokens",
            )
        return length


def _fields(prompt: Prompt) -> Mapping[str, Any]:
    if isinstance(prompt, str | list):
        return {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    if not isinstance(prompt, Mapping) or not prompt or not prompt.keys() <= _PROMPT_KEYS:
        check.refuse("prompt", 'a string or {"prompt_token_ids": [...]}', prompt)
    return prompt


def _salt(given: object, owner: str, adapter: Adapter | None) -> bytes:
    if given is not None and (not isinstance(given, str) or not given):
        check.refuse("cache_salt", "a string that is not empty", given)
    parts = given, owner, adapter and adapter.digest
    # Not sha256, or a salt could be chosen to equal the digest of another's prefix.
    return hashlib.blake2b(repr(parts).encode(), digest_size=32).digest() if any(parts) else b""
