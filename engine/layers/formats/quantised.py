"""The one form in which every quantised scheme reaches a device's format."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

BLOCK = 32
"""The inputs, and the inputs that share a scale, come in multiples of this."""

FP4_SIZES = (0, 0.5, 1, 1.5, 2, 3, 4, 6)
"""What the low three bits of an E2M1 code stand for. The fourth is its sign."""


@dataclass(frozen=True)
class Quantised:
    """`weight[n, k]` is `(codes[n, k] - zeros[n, k // group]) * scales[n, k // group]`."""

    codes: Tensor
    """[outputs, inputs], one to a byte: uint8 below `2**bits`, or float8_e4m3fn."""
    scales: Tensor
    """[outputs, groups], finite and of either sign, in any floating-point type."""
    zeros: Tensor | None
    """uint8 [outputs, groups]. None stands for `2**(bits - 1)`, and with FP8 for 0."""
    bits: int
    rounds_inputs: bool = False
    """Whether the scheme lets a product round its inputs to 8 bits."""
    is_fp4: bool = False
    """Whether its 4-bit codes are floating-point numbers, which have no zeros."""

    @property
    def code(self) -> Literal["fp8", "fp4", "int8", "int4"]:
        return "fp8" if self.is_fp8 else "fp4" if self.is_fp4 else "int4" if self.bits == 4 else "int8"

    @property
    def is_fp8(self) -> bool:
        return self.codes.dtype == torch.float8_e4m3fn

    @property
    def group(self) -> int:
        return self.codes.shape[1] // self.scales.shape[1]

    def dense(self) -> Tensor:
        """The weights, in float32."""
        codes: Tensor
        if self.is_fp4:
            sizes = torch.tensor(FP4_SIZES, dtype=torch.float32, device=self.codes.device)
            codes = torch.cat([sizes, -sizes])[self.codes.int()].unflatten(1, (-1, self.group))
        else:
            centre = 0 if self.is_fp8 else 2 ** (self.bits - 1)
            codes = self.codes.float().unflatten(1, (-1, self.group))
            codes -= centre if self.zeros is None else self.zeros[..., None]
        return codes.mul_(self.scales[..., None]).flatten(1)
