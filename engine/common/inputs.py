"""Prompts as dictionaries. The names are vLLM's."""

from typing import TypedDict


class _Salted(TypedDict, total=False):
    cache_salt: str
    """Only prompts with the same salt share the prefix cache."""


class TextPrompt(_Salted):
    prompt: str


class TokensPrompt(_Salted):
    prompt_token_ids: list[int]
