"""Rough costs of a model's steps, by which the scheduler judges whether drafts pay."""

from engine.attention.kv_cache import KVCache
from engine.config import BLOCK_SIZE
from engine.layers.model import Model
from engine.layers.runtime import Runtime
from engine.scheduling.plan import Costs

# What a row's arithmetic adds to a step, as a share of reading the weights. Most machines take less.
_ROW = {"cpu": 0.15, "cuda": 0.01}
# In a mixture, a row also reads experts that the others do not.
_ROUTED_ROW = 0.6
# On an H100, a layer's launches take 20 microseconds, and the host 400 from one step's tokens to the next step.
_LAYER_BYTES, _WAIT_BYTES = {"cpu": 0, "cuda": 60e6}, {"cpu": 0, "cuda": 1.2e9}


def estimate(model: Model, cache: KVCache, device: str, runtime: Runtime) -> Costs:
    """They are the same on every rank, since under torchrun each plans the steps for itself."""
    weights, block = runtime.group.minimum(model.step_bytes), runtime.group.minimum(cache.block_bytes)
    row = weights * (_ROW[device] + bool(runtime.mixtures) * _ROUTED_ROW)
    step = weights - row + len(model.caches) * _LAYER_BYTES[device]
    return Costs(step, row, block / BLOCK_SIZE, cache.windows, _WAIT_BYTES[device])
