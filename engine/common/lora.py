"""How a request names its adapter. The names are vLLM's."""

import numbers
import os
from dataclasses import dataclass

from engine.common.sampling_params import check


@dataclass(frozen=True)
class LoRARequest:
    """`lora_path` is a folder that PEFT saved, or a hub id. The name and the id are only labels."""

    lora_name: str
    lora_int_id: int
    lora_path: str | os.PathLike[str]

    def __post_init__(self) -> None:
        if not isinstance(self.lora_name, str):
            check.refuse("lora_name", "a string", self.lora_name)
        if not isinstance(self.lora_int_id, numbers.Integral):
            check.refuse("lora_int_id", "an integer", self.lora_int_id)
        if not isinstance(self.lora_path, str | os.PathLike) or not self.lora_path:
            check.refuse("lora_path", "a hub id or a folder", self.lora_path)
