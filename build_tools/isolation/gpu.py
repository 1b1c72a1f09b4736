"""GPU memory, read through NVML so that this process never holds a CUDA context."""

import os
import time
from collections.abc import Mapping

import pynvml

# The driver's own use moves by a few MiB; the smallest CUDA context takes several hundred.
_SLACK_BYTES = 64 << 20


def used_memory() -> dict[str, int]:
    """Bytes in use on each visible GPU, by UUID. Empty on a machine with no NVIDIA driver."""
    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:
        return {}
    try:
        handles = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
        devices = {pynvml.nvmlDeviceGetUUID(handle): handle for handle in handles}
        return {
            uuid: pynvml.nvmlDeviceGetMemoryInfo(handle).used
            for index, (uuid, handle) in enumerate(devices.items())
            if _is_visible(index, uuid)
        }
    except (pynvml.NVMLError_NotSupported, pynvml.NVMLError_NoPermission):
        # GPUs that share the host's memory, and the parent of MIG slices, report no figure.
        return {}
    finally:
        pynvml.nvmlShutdown()


def _is_visible(index: int, uuid: str) -> bool:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    if visible is None:
        return True
    names = [name.strip() for name in visible.split(",")]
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
