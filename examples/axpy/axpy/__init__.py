"""`a * x + y` as one torch operator, on the CPU and on CUDA."""

from pathlib import Path
from typing import Any

import torch

torch.ops.load_library(Path(__file__).parent / "lib" / "libaxpy.so")


def axpy(a: float, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    """`x` and `y` have one shape, device and floating-point type."""
    result: torch.Tensor = torch.ops.axpy.axpy(a, x, y)
    return result


@torch.library.register_fake("axpy::axpy")
def _shape_for_torch_compile(a: float, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
    return x.new_empty(x.shape)


def _remember(ctx: Any, inputs: tuple[float, torch.Tensor, torch.Tensor], output: torch.Tensor) -> None:
    ctx.a = inputs[0]


def _backward(ctx: Any, gradient: torch.Tensor) -> tuple[None, torch.Tensor, torch.Tensor]:
    return None, ctx.a * gradient, gradient


torch.library.register_autograd("axpy::axpy", _backward, setup_context=_remember)
