"""Shares out the memory that the weights leave: blocks of KV, and slots for recurrent states."""

from typing import NamedTuple

import torch

from engine.config import BLOCK_SIZE, EngineConfig
from engine.distributed.group import Group
from engine.errors import ConfigError, option
from engine.runner import host
from engine.scheduling.block_manager import blocks_for
from engine.scheduling.plan import Limits

_FRACTIONS = {"cpu": 0.5, "cuda": 0.9}
# What the driver and the allocator's rounding may still want from a GPU that is otherwise full.
_GPU_RESERVE = 512 * 2**20
# Slots for the prefix cache's recurrent states, beside those of a full batch.
_LEAST_SNAPSHOTS = 32


class Pools(NamedTuple):
    blocks: int
    states: int


class Meter:
    """On a GPU it counts all that is lost from now on, so also what NCCL and graphs take behind torch's back."""

    def __init__(self, config: EngineConfig, device: torch.device, sharers: int) -> None:
        self._device, self._sharers = device, sharers
        self._fraction = config.gpu_memory_utilization or _FRACTIONS[device.type]
        if device.type == "cuda":
            torch.cuda.empty_cache()
            self._free_at_start, self._total = torch.cuda.mem_get_info()

    def pools(self, limits: Limits, group: Group, block_bytes: int, slot_bytes: int, part: float) -> Pools:
        """The same on every rank, in this `part` of what is spare. The states take at most half of that."""
        spare, states = int(self._spare(group) * part) // self._sharers, useful_states(limits)
        if states:
            states = group.minimum(max(1, min(states, spare // 2 // slot_bytes)))
        useful = limits.max_num_seqs * len(limits.windows) * blocks_for(limits.max_model_len)
        blocks = group.minimum(min((spare - states * slot_bytes) // block_bytes, useful, 2**31 // BLOCK_SIZE - 1))
        if blocks < len(limits.windows):
            raise ConfigError(
                f"The model leaves no memory for a KV cache on {self._device}. Raise "
                f"{option('gpu_memory_utilization')} or {option('tensor_parallel_size')}, or lower "
                f"{option('max_num_batched_tokens')} or {option('max_num_seqs')}."
            )
        return Pools(blocks, states)

    def _spare(self, group: Group) -> int:
        """The bytes left of the fraction, once every rank that shares the device has got this far."""
        if self._device.type == "cpu":
            group.minimum(0)
            return int(self._fraction * host.free_memory())
        torch.cuda.synchronize()
        group.minimum(0)
        free, _ = torch.cuda.mem_get_info()
        return min(int(self._fraction * self._total) - (self._free_at_start - free), free - _GPU_RESERVE)


def useful_states(limits: Limits) -> int:
    seats = limits.max_num_seqs
    return seats + max(seats // 4, _LEAST_SNAPSHOTS) if limits.num_states else 0
