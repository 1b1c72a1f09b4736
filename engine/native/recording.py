"""The CPU's counterpart of a CUDA graph: operators that run once from Python, and again without it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from engine.native import loader


class Recording:
    """Runs `function` and records it. `replay` repeats its operators on the same memory, which this keeps alive.

    Each run of native operators becomes one call, and torch's own operators are called between them. As in a CUDA
    graph, the function must not decide anything by the values in a tensor.
    """

    def __init__(self, function: Callable[[], Sequence[Tensor]]) -> None:
        loader.load("cpu")
        recorder = _Recorder()
        torch.ops.pinion.start_recording()
        try:
            with recorder:
                self.outputs = function()
        finally:
            recorder.end_native_run()
        self._steps, self._operands = recorder.steps, recorder.operands

    def replay(self) -> Sequence[Tensor]:
        for step in self._steps:
            step()
        return self.outputs


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.steps: list[Callable[[], object]] = []
        self.operands: list[object] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """The default wraps the handler in a way that imports torch's compiler, which takes seconds."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        call = partial(func, *args, **kwargs or {})
        result = call()
        self.operands.append((call, result))
        if func.namespace == "pinion" or "empty" in func.name() or (func.is_view and _is_view(result, args[0])):
            return result
        self.end_native_run()
        self.steps.append(call if func._schema.is_mutable else partial(_refill, result, call))
        torch.ops.pinion.start_recording()
        return result

    def end_native_run(self) -> None:
        if len(calls := torch.ops.pinion.stop_recording()):
            self.steps.append(partial(torch.ops.pinion.replay.default, calls))


def _is_view(result: Tensor | list[Tensor], source: Tensor) -> bool:
    """Some operators that may return a view, such as `reshape` and `to`, copy when they must."""
    return not isinstance(result, Tensor) or result.untyped_storage().data_ptr() == source.untyped_storage().data_ptr()


def _refill(result: Tensor | Sequence[Tensor], call: Callable[[], Any]) -> None:
    if isinstance(result, Tensor):
        result.copy_(call())
    else:
        torch._foreach_copy_(list(result), call())
