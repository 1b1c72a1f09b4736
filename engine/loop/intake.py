"""Turns a prompt into a request that is sure to run, or refuses it."""

import hashlib
import itertools
from bisect import bisect_right
from collections.abc import Iterable, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any

from engine.common.sampling_params import SamplingParams, check
from engine.config import BLOCK_SIZE
from engine.errors import ContextLengthError, RequestError, option
from engine.loop.generation_config import GenerationConfig
from engine.loop.request import Completion, Request
from engine.scheduling.adapters import Adapter
from engine.scheduling.block_manager import peak_blocks
from engine.scheduling.plan import Limits
from engine.scheduling.sequence import Sequence
from engine.text.chat import ChatPrompt
from engine.text.grammars import Grammars
from engine.text.guides import Constraint
from engine.text.reply_parsers import Syntax
from engine.text.tokenizer import Tokenizer

Prompt = str | list[int] | Mapping[str, Any]

_PROMPT_KEYS = {"prompt", "prompt_token_ids", "cache_salt"}


class Intake:
    """It touches none of the engine's state, so any thread may call it."""

    def __init__(
        self, limits: Limits, tokenizer: Tokenizer | None, generation: GenerationConfig, adapter: Adapter | None
    ) -> None:
        """`adapter` is for the requests that name none."""
        self._adapter = adapter
        self._limits, self._tokenizer, self._end_tokens = limits, tokenizer, generation.end_tokens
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
        prompt: Prompt,
        params: SamplingParams,
        *,
        new_message: bool = False,
        syntax: Syntax | None = None,
        add_special_tokens: bool = True,
        adapter: Adapter | None = None,
    ) -> Request:
        """What is left to do is `Request.compile`, which alone can take long."""
        if not isinstance(params, SamplingParams):
            check.refuse("sampling_params", "a SamplingParams", params)
        params = replace(params)  # A checked copy, which the caller's later changes do not reach.
        fields = _fields(prompt)
        text, tokens = self._read(fields, add_special_tokens=add_special_tokens)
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
        request = Request(str(next(self._ids)), text, tokens, params, self._tokenizer)
        request.new_message, request.syntax = new_message, syntax
        request.adapter, request.constraint = adapter or self._adapter, self._constraint(params)
        request.salt = _salt(fields.get("cache_salt"))
        if request.adapter:
            request.salt = hashlib.blake2b(request.salt, key=request.adapter.digest, digest_size=32).digest()
        self.rewind(request)
        return request

    def prepare_chat(
        self, chat: ChatPrompt, *, cache_salt: str | None = None, adapter: Adapter | None = None
    ) -> Request:
        prompt = {"prompt": chat.text, "prompt_token_ids": chat.tokens, "cache_salt": cache_salt}
        request = self.prepare(prompt, chat.params, new_message=chat.new_message, syntax=chat.syntax, adapter=adapter)
        if chat.holds_calls and request.constraint:
            request.constraint.parameter = "tools"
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

    def _constraint(self, params: SamplingParams) -> Constraint | None:
        if not (params.structured_outputs or params.allowed_token_ids or params.bad_words):
            return None
        grammar = None
        if params.structured_outputs:
            self._need_tokenizer("structured_outputs", "Structured output")
            assert self.grammars is not None
            grammar = self.grammars, params.structured_outputs.source
        words = self._spell(tuple(params.bad_words)) if params.bad_words else []
        size = self.grammars.size if self.grammars else self._limits.vocab_size
        return Constraint(size, self._end_tokens, params.allowed_token_ids, words, grammar)

    def _spellings(self, words: tuple[str, ...]) -> list[list[int]]:
        encode = self._need_tokenizer("bad_words", "A bad word").encode
        forms = (form for word in words for form in ((word.lstrip(), f" {word.lstrip()}") if word.strip() else (word,)))
        return [tokens for form in forms if (tokens := encode(form, add_special_tokens=False, parameter="bad_words"))]

    def _read(self, fields: Mapping[str, Any], *, add_special_tokens: bool) -> tuple[str | None, list[int]]:
        text, ids = fields.get("prompt"), fields.get("prompt_token_ids")
        if ids is None:
            if not isinstance(text, str):
                check.refuse("prompt", "a string", text)
            ids = []
            if text:
                tokenizer = self._need_tokenizer("prompt", "A text prompt")
                ids = tokenizer.encode(text, add_special_tokens=add_special_tokens)
        if not isinstance(ids, Iterable):
            check.refuse("prompt", "a list of token ids", ids)
        tokens = self._token_ids("prompt", ids)
        if not tokens:
            raise RequestError("The prompt is empty. It needs at least 1 token.", "prompt")
        return text, tokens

    def _check(self, params: SamplingParams) -> None:
        self._token_ids("stop_token_ids", params.stop_token_ids or ())
        self._token_ids("allowed_token_ids", params.allowed_token_ids or ())
        self._token_ids("logit_bias", params.logit_bias or ())
        if params.n > self._limits.max_num_seqs:
            check.refuse("n", f"at most max_num_seqs ({self._limits.max_num_seqs})", params.n)
        if params.stop:
            self._need_tokenizer("stop", "A stop string")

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

    def _token_ids(self, name: str, ids: Iterable[Any]) -> list[int]:
        tokens, highest = list(ids), self._limits.vocab_size - 1
        if set(map(type, tokens)) <= {int} and min(tokens, default=0) >= 0 and max(tokens, default=0) <= highest:
            return tokens
        try:
            return [check.integer(f"Each token id in {name}", token, 0, highest) for token in tokens]
        except RequestError as error:
            raise RequestError(str(error), name) from None

    def _need_tokenizer(self, parameter: str, subject: str) -> Tokenizer:
        if self._tokenizer is None:
            raise RequestError(f"{subject} needs the tokenizer. Use token ids, or drop skip_tokenizer_init.", parameter)
        return self._tokenizer


def keep_apart(request: Request, owner: str) -> None:
    """Let it share the prefix cache only with this owner's requests, whatever salts the others choose."""
    request.salt = hashlib.blake2b(request.salt + _salt(owner), person=b"owner", digest_size=32).digest()
    for completion in request.completions:
        completion.sequence.salt = request.salt


def _fields(prompt: Prompt) -> Mapping[str, Any]:
    if isinstance(prompt, str | list):
        return {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
    if not isinstance(prompt, Mapping) or not prompt or not prompt.keys() <= _PROMPT_KEYS:
        check.refuse("prompt", 'a string or {"prompt_token_ids": [...]}', prompt)
    return prompt


def _salt(given: object) -> bytes:
    if given is None:
        return b""
    if not isinstance(given, str) or not given:
        check.refuse("cache_salt", "a string that is not empty", given)
    # Not sha256, or a salt could be chosen to equal the digest of another's prefix.
    return hashlib.blake2b(given.encode(errors="surrogatepass"), digest_size=32).digest()
