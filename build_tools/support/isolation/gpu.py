"""GPU memory, read through NVML so that this process never holds a CUDA context."""

import os
import time
from collections.abc import Mapping
from contextlib import ExitStack, suppress

import pynvml

# The driver's own use moves by a few MiB; the smallest CUDA context takes several hundred.
_SLACK_BYTES = 64 << 20


def is_present() -> bool:
    """Whether the driver shows this process a GPU."""
    return bool(used_memory())


def used_memory() -> dict[str, int]:
    """Bytes in use on each visible GPU, by UUID."""
    used = {}
    with suppress(pynvml.NVMLError), ExitStack() as stack:  # There may be no driver, or none that works.
        pynvml.nvmlInit()
        stack.callback(pynvml.nvmlShutdown)
        for index in range(pynvml.nvmlDeviceGetCount()):
            handle = pynvml.nvmlDeviceGetHandleByIndex(index)
            if _is_visible(index, uuid := pynvml.nvmlDeviceGetUUID(handle)):
                used[uuid] = 0  # GPUs that share the host's memory, and the parent of MIG slices, report no figure.
                with suppress(pynvml.NVMLError):
                    used[uuid] = pynvml.nvmlDeviceGetMemoryInfo(handle).used
    return used


def _is_visible(index: int, uuid: str) -> bool:
    names = [name.strip() for name in os.environ.get("CUDA_VISIBLE_DEVICES", str(index)).split(",")]
    return any(name == str(index) or (name.startswith("GPU-") and uuid.startswith(name)) for name in names)


def wait_for_memory(baseline: Mapping[str, int], timeout: float) -> int:
    """Wait until no GPU uses more than in `baseline`. Returns the bytes still held at the timeout, or 0."""
    deadline = time.monotonic() + timeout
    while True:
        growth = [used - baseline.get(uuid, used) for uuid, used in used_memory().items()]
        held = sum(size for size in growth if size > _SLACK_BYTES)
        if not held or time.monotonic() >= deadline:
            return held
        time.sleep(0.2)
