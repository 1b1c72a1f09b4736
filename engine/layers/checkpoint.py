"""What layers need of stored weights."""

from dataclasses import dataclass
from typing import Literal, Protocol

import torch
from torch import Tensor

FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
"""The types of weights that are not quantised."""

Width = Literal["fp8", "fp4", "int8", "int4"]
Layout = Literal[
    "plain", "pack-quantized", "awq", "gptq", "gptqmodel", "gptq_v2", "mxfp4", "mxfp4_blocks", "rounded", "random"
]


@dataclass(frozen=True)
class Scheme:
    """How one layer is quantised."""

    layout: Layout
    """That of its tensors. The last two store no codes, which are made as the model loads."""
    width: Width
    group: int = 0
    """How many inputs share a scale, or 0 for all."""
    height: int = 1
    """How many outputs do."""
    symmetric: bool = True
    act_order: bool = False
    """Whether a stored index gives each input its group."""
    activations: Literal["dynamic", "static"] | None = None
    """The kind of scale with which its maker rounds the inputs to 8 bits."""

    @property
    def bits(self) -> int:
        return 4 if self.width in ("int4", "fp4") else 8


class Checkpoint(Protocol):
    @property
    def is_quantised(self) -> bool:
        """Whether any layer so far was."""

    def stored_name(self, name: str) -> str:
        """What the files call a tensor."""

    def has_prefix(self, prefix: str) -> bool: ...

    def dtype(self, name: str) -> torch.dtype: ...

    def describe(self, name: str) -> Tensor | None:
        """A tensor with the shape and type of the stored one, if there is one, and no values."""

    def scheme(self, layer: str) -> Scheme | None:
        """None for a layer that stays in 16 or 32 bits."""

    def read(self, name: str, shape: tuple[int, ...], index: tuple[slice, ...], out: Tensor) -> None:
        """Fill `out` with part of a tensor. Raises ModelError when the tensor is missing or has another shape."""

    def equal(self, first: str, second: str) -> bool: ...

    def skip(self, prefix: str) -> None:
        """Whatever is stored here is known to change nothing."""
