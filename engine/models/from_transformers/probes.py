"""Finds out by trial whether a module computes what one of the engine's kernels does. Its name is no evidence."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from engine.layers.mlp import activation
from engine.native import ops

_ACTIVATIONS = ("silu", "gelu", "gelu_pytorch_tanh")


@contextmanager
def standing_in(module: nn.Module, forward: Callable[..., Any]) -> Iterator[None]:
    module.forward = forward
    try:
        yield
    finally:
        del module.forward


def is_linear(module: nn.Module | None) -> bool:
    """A subclass may do more than multiply, as some routers do."""
    if type(module) in (nn.Linear, Conv1D):
        return True
    if not isinstance(module, nn.Linear):
        return False
    x, given = _sample(2, 3, 8), {"weight": _sample(4, 8)} | ({} if module.bias is None else {"bias": _sample(4)})
    return _agree(lambda: torch.func.functional_call(module, given, x), F.linear(x, *given.values()))


def gate_activation(gate: Callable[[Tensor], Tensor]) -> str | None:
    """The activation with which `gate` multiplies the first half of its input by the second, if that is all it does."""
    # Sizes far apart, so that a clamp shows.
    gates = _sample(6, 64) * torch.logspace(-1, 4, 64)
    ups = gates.flip(0, 1)
    both = torch.cat([gates, ups], -1)
    return next(
        (name for name in _ACTIVATIONS if _agree(lambda: gate(both.clone()) / ups, activation(name)(gates))), None
    )


def gated_mlp(module: nn.Module) -> tuple[list[str], str] | None:
    """The names of the projections before the gate, and its activation, if the module is the usual gated MLP."""
    children = dict(module.named_children())
    ups = ["gate_up_proj"] if "gate_up_proj" in children else ["gate_proj", "up_proj"]
    parts = [children.get(name) for name in (*ups, "down_proj")]
    if not (all(isinstance(part, nn.Linear) and is_linear(part) for part in parts) and _takes_one_input(module)):
        return None
    if len(module.state_dict()) not in (len(parts), 2 * len(parts)) or len({each.bias is None for each in parts}) > 1:  # type: ignore[union-attr]
        return None

    def gate(both: Tensor) -> Tensor:
        x, result, inputs = _sample(2, 3, 8), _sample(2, 3, 8).flip(2), []

        def giving(output: Tensor) -> Callable[[Tensor], Tensor]:
            return lambda given: inputs.append(given) or output.clone()  # type: ignore[func-returns-value]

        with ExitStack() as stack:
            for name, output in zip(
                (*ups, "down_proj"), (*both.view(2, 3, -1).chunk(len(ups), -1), result), strict=True
            ):
                stack.enter_context(standing_in(children[name], giving(output)))
            plain = torch.equal(module(x.clone()), result) and all(torch.equal(each, x) for each in inputs[:-1])
        return inputs[-1].flatten(0, 1) * (1 if plain else torch.nan)

    name = gate_activation(gate)
    return (ups, name) if name else None


def fused_norm(module: nn.Module, dtype: torch.dtype) -> Callable[[Tensor], Tensor] | None:
    """The kernel that does a loaded RMS norm's work in one launch."""
    weight, eps = getattr(module, "weight", None), getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not (isinstance(weight, Tensor) and weight.ndim == 1 and weight.dtype == dtype and isinstance(eps, float)):
        return None
    if list(module.state_dict()) != ["weight"] or not _takes_one_input(module):
        return None
    # With a mean, and with rows so small that eps counts.
    x, trial = (_sample(2, 3, len(weight)) + 1) * torch.logspace(-4, 1, 3)[:, None], _sample(len(weight))
    for offset in (0.0, 1.0):
        ours = ops.rms_norm(x, trial, eps, offset=offset)
        if _agree(lambda: torch.func.functional_call(module, {"weight": trial}, x.clone()), ours):
            break
    else:
        return None
    if module(weight.expand(1, 1, -1)).dtype != dtype:
        return None
    own = module.forward

    def norm(x: Tensor) -> Tensor:
        if x.dtype != dtype:
            return own(x)  # type: ignore[no-any-return]
        return ops.rms_norm(x.reshape(-1, len(weight)).contiguous(), weight, eps, offset=offset).view(x.shape)

    return norm


def _takes_one_input(module: nn.Module) -> bool:
    return len(inspect.signature(module.forward).parameters) == 1


def _sample(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0), dtype=torch.float32)


def _agree(theirs: Callable[[], Tensor], ours: Tensor) -> bool:
    try:
        result = theirs()
        return result.shape == ours.shape and torch.allclose(result, ours, rtol=1e-4, atol=2e-5)
    except Exception:  # A module that does something else can fail in any way.
        return False
