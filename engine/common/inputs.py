"""What a request brings: its prompt as a dictionary, and its adapter. The names are vLLM's."""

import os
from dataclasses import dataclass
from typing import TypedDict

from engine.common.sampling_params import check


class _Salted(TypedDict, total=False):
    cache_salt: str
    """Only prompts with the same salt share the prefix cache."""


class TextPrompt(_Salted):
    prompt: str


class TokensPrompt(_Salted):
    prompt_token_ids: list[int]


@dataclass(frozen=True)
class LoRARequest:
    """`lora_path` is a folder that PEFT saved, or a hub id. The name and the id are only labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]

    def __post_init__(self) -> None:
        check.settings(self)
        if not isinstance(self.lora_path, str | os.PathLike) or not self.lora_path:
            check.refuse("lora_path", "a hub id or a folder", self.lora_path)
