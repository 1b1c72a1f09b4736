"""Loads one rank's share of a model, sizes its caches, and captures its graphs."""

import logging
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch

from engine.attention.kv_cache import Cache, KVCache
from engine.attention.prefixes import PrefixPlanner
from engine.attention.selection import create_backend
from engine.attention.states import StatePool
from engine.checkpoints.tensors import open_checkpoint
from engine.config import BLOCK_SIZE, EngineConfig
from engine.distributed.group import Group, with_ordered_sums
from engine.errors import ConfigError, loading, option
from engine.layers.adapters import Adapters
from engine.layers.model import Model, SplitModel
from engine.layers.runtime import Runtime
from engine.layers.weights import Weights
from engine.models.settings import read_settings
from engine.native import loader
from engine.runner import costs, host, memory, rehearsal
from engine.runner.forward import Forward
from engine.runner.fp8_cache import use_fp8
from engine.runner.graphs import Graphs
from engine.runner.replays import Replays
from engine.runner.runner import Runner
from engine.scheduling.block_manager import blocks_for
from engine.scheduling.plan import MOST_DRAFTING, Limits, TailWindows

# The CPU's is two of `kBlockRows` in csrc/cpu/linear.h.
_BATCHED_TOKENS = {"cpu": 192, "cuda": 8192}
# Past this many rows, no device has arithmetic to spare for drafts.
_DRAFTED_ROWS = 128
# The part of the memory for KV that a draft model takes. It serves only small batches.
_DRAFT_SHARE = 1 / 8

logger = logging.getLogger(__name__)


class Placement(NamedTuple):
    device: torch.device
    sharers: int = 1
    """How many ranks draw on this device's memory."""
    join: Callable[[torch.device], Group] = lambda _: Group()


@torch.inference_mode()
def load_runner(config: EngineConfig, folder: Path, placement: Placement) -> Runner:
    try:
        loader.load(placement.device.type)
        if placement.device.type == "cpu":
            host.limit_threads(placement.sharers)
        meter = memory.Meter(config, placement.device, placement.sharers)
        return _Loader(config, folder, placement, placement.join(placement.device), meter).load()
    except RuntimeError as error:
        if not isinstance(error, torch.OutOfMemoryError) and "can't allocate memory" not in str(error):
            raise
        raise ConfigError(
            f"The model and its KV cache do not fit on {placement.device}. Raise {option('tensor_parallel_size')}, "
            f"use a 16-bit dtype, or lower {option('num_kv_blocks')}, {option('max_model_len')} or "
            f"{option('max_num_batched_tokens')}."
        ) from None


class _Loader:
    """Of one model. A draft model has the placement, group and meter of the one that it drafts for."""

    def __init__(
        self,
        config: EngineConfig,
        folder: Path,
        placement: Placement,
        group: Group,
        meter: memory.Meter,
        *,
        is_draft: bool = False,
    ) -> None:
        self._config, self._folder, self._placement, self._group, self._meter = config, folder, placement, group, meter
        self._device, self._on_gpu, self._is_draft = placement.device, placement.device.type == "cuda", is_draft
        self._settings = read_settings(folder, overrides=config.hf_overrides, model_impl=config.model_impl)
        self._length = self._settings.context_length(config.max_model_len)
        self._dtype = self._settings.dtype(config.dtype, self._device.type)
        # No draft changes a token.
        self._invariant = not is_draft and self._settings.keeps_invariance(config.batch_invariant, self._device.type)
        self._drafts = config.speculative.num_speculative_tokens if config.speculative else 0
        backend = create_backend(config.attention_backend, self._device, invariant=self._invariant)
        self._graphs = Graphs(backend, blocks_for(self._length), drafts=self._drafts > 0)

    def load(self) -> Runner:
        config, (model, weights) = self._config, self._build_model()
        tail = model.tail_caches if config.trim_prefill and isinstance(model, SplitModel) else []
        for each in tail:
            each.in_tail = True
        cache, states = KVCache(model.caches, self._dtype, self._device), StatePool(model.states, self._device)
        tail_windows = _tail_windows(tail, cache.tail_groups, bounded=config.swa_bounded_replay)
        forward, draft = self._forward(model, weights), self._load_draft()
        batched = config.max_num_batched_tokens or _BATCHED_TOKENS[self._device.type]
        limits = Limits(
            vocab_size=self._settings.text.vocab_size,
            max_model_len=self._length,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=batched,
            num_blocks=1,  # This and the states, until the memory has been measured.
            num_states=int(bool(model.states)),
            windows=cache.windows,
            steps_in_flight=2 if self._on_gpu else 1,
            step_bytes=model.step_bytes * self._placement.sharers,
            adapters=weights.adapters.room if weights.adapters else None,
            tail=tail_windows,
            batch_invariant=self._invariant,
            drafted_rows=self._drafts and min(config.max_num_seqs * (1 + self._drafts), _DRAFTED_ROWS, batched),
            costs=costs.estimate(model, cache, self._device.type, weights.runtime),
            draft=draft.limits if draft else None,
        )
        runner = Runner(model, weights, cache, forward, limits, draft)
        pools = self._size_pools(runner, forward, states)
        runner.limits = limits._replace(num_blocks=pools.blocks, num_states=pools.states)
        cache.allocate(pools.blocks)
        states.allocate(pools.states)
        self._capture_graphs(runner, forward)
        self._log(
            "%s on %s in %s, with a KV cache of %d tokens (%.2f GiB).",
            "Drafting" if self._is_draft else "Running",
            self._device,
            str(self._dtype).removeprefix("torch."),
            pools.blocks * BLOCK_SIZE // len(cache.windows),
            pools.blocks * cache.block_bytes / 2**30,
        )
        if count := pools.states:
            self._log("It has room for %d recurrent states (%.2f GiB).", count, count * states.slot_bytes / 2**30)
        return runner

    def _build_model(self) -> tuple[Model, Weights]:
        config, settings, invariant = self._config, self._settings, self._invariant
        checkpoint, adapters = open_checkpoint(config, settings.text, self._folder), None
        if config.enable_lora:
            adapters = Adapters(config.max_loras, config.max_lora_rank, self._dtype, self._device, invariant=invariant)
        runtime = Runtime(
            with_ordered_sums(self._group) if invariant else self._group, self._graphs, invariant=invariant
        )
        weights = Weights(checkpoint, runtime, self._device, self._dtype, adapters=adapters)
        model = settings.family.build(settings.whole, weights, self._length)
        checkpoint.account_for_unused(log=self._group.rank == 0)
        if model.states and (self._drafts or self._is_draft):
            raise ConfigError(
                f"{option('speculative_config')} does not work with {settings.whole.model_type} models, whose "
                "recurrent state cannot be wound back after a wrong draft. Leave it out."
            )
        if config.kv_cache_dtype == "fp8":
            use_fp8(model, weights, settings.text.vocab_size, self._length)
        self._log("The %s model runs through %s.", settings.whole.model_type, settings.family.route)
        if self._on_gpu and not model.gpu_graphs:
            self._log("Its code waits for the GPU within a step, so it runs without CUDA graphs.")
        return model, weights

    def _forward(self, model: Model, weights: Weights) -> Forward:
        replaying = self._group.replayable and model.cpu_replays and not (self._on_gpu or self._config.enforce_eager)
        planner = None
        if self._on_gpu and self._graphs.shares_prefixes and self._dtype != torch.float32:
            multiprocessors = torch.cuda.get_device_properties(self._device).multi_processor_count
            planner = PrefixPlanner.of(model.caches, self._group.size, multiprocessors)
        return Forward(
            model,
            self._graphs,
            self._device,
            trim_prefill=self._config.trim_prefill,
            replays=Replays(blocks_for(self._length)) if replaying else None,
            adapters=weights.adapters,
            planner=planner,
        )

    def _load_draft(self) -> Runner | None:
        """Before this model's cache, which takes all the memory that is left."""
        if not (wanted := self._config.speculative) or not wanted.model:
            return None
        folder = Path(wanted.model)
        config = replace(
            self._config,
            speculative_config=None,
            quantization=wanted.quantization,
            max_model_len=min(self._length, read_settings(folder).context_length(None)),
            # A sequence's first step may have two rows, of which a trim would cut one out of the graph.
            max_num_seqs=2 * min(self._config.max_num_seqs, MOST_DRAFTING),
            trim_prefill=False,
            swa_bounded_replay=False,
            enable_lora=False,
            hf_overrides=None,
            model_impl="auto",
        )
        with loading(f"the draft model {wanted.model}"):
            return _Loader(config, folder, self._placement, self._group, self._meter, is_draft=True).load()

    def _size_pools(self, runner: Runner, forward: Forward, states: StatePool) -> memory.Pools:
        limits, part = runner.limits, _DRAFT_SHARE if self._is_draft else 1
        if blocks := self._config.num_kv_blocks:
            return memory.Pools(blocks, min(memory.useful_states(limits), blocks))
        if self._on_gpu:
            runner.submit(replace(rehearsal.heaviest(limits), masked=True))
            runner.draw(rehearsal.heaviest_masks(limits))
            runner.collect()
            # Graphs hold the cache's address, so these are captured only to be measured.
            self._capture_graphs(runner, forward)
        pools = self._meter.pools(limits, self._group, runner.cache.block_bytes, states.slot_bytes, part)
        if self._on_gpu:
            self._graphs.clear()
            torch.cuda.empty_cache()
        return pools

    def _capture_graphs(self, runner: Runner, forward: Forward) -> None:
        if self._on_gpu and not self._config.enforce_eager and runner.model.gpu_graphs:
            with self._graphs.capturing():
                for chunks in rehearsal.graph_steps(runner.limits, forward.planner):
                    forward(chunks, None)

    def _log(self, message: str, *arguments: object) -> None:
        if self._group.rank == 0:
            logger.info(message, *arguments)


def _tail_windows(tail: Sequence[Cache], groups: frozenset[int], *, bounded: bool) -> TailWindows | None:
    """Each window in the tail reaches back to rows that need the window of the layer before, and so on."""
    if not (reaches := [cache.window - 1 for cache in tail]):
        if bounded:
            raise ConfigError(
                f"{option('swa_bounded_replay')} needs a model whose last layers keep only a window, such as "
                "DeepSeek-V4.1. Leave it out."
            )
        return None
    return TailWindows(groups, lead=max(reaches) if bounded else sum(reaches), unsettled=sum(reaches[:-1]))
