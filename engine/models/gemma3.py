"""Gemma 3's text model: Gemma 2 with normalised heads, and another RoPE on the layers that have a window."""

from typing import Any, ClassVar

import torch
from torch import Tensor

from engine.checkpoints.files import MEND
from engine.errors import ModelError
from engine.layers.rope import rope_table
from engine.models.gemma2 import Gemma2


def check_rope_by_layer_type(config: Any) -> None:
    for kind in config.layer_types:
        if not config.rope_parameters.get(kind):
            raise ModelError(f"config.json's rope_parameters has no entry for the {kind} layers. {MEND}")


class Gemma3(Gemma2):
    not_applied: ClassVar[tuple[str, ...]] = ("attn_logit_softcapping",)
    normalises_heads = True

    @classmethod
    def check(cls, whole: Any) -> None:
        super().check(whole)
        check_rope_by_layer_type(whole.get_text_config())

    def rope_tables(self, length: int, device: torch.device) -> list[Tensor]:
        kinds, parameters = self.config.layer_types, self.config.rope_parameters
        tables = {kind: rope_table(parameters[kind], self.head_size, length, device) for kind in set(kinds)}
        return [tables[kind] for kind in kinds]


class Gemma3WithVision(Gemma3):
    not_applied = (*Gemma3.not_applied, "final_logit_softcapping")
