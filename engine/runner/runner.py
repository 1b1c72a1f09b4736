"""Loads one rank's share of a model and runs plans on it."""

import logging
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from engine.attention.kv_cache import Cache, KVCache
from engine.attention.prefixes import PrefixPlanner
from engine.attention.selection import create_backend
from engine.attention.states import StatePool
from engine.checkpoints.tensors import open_checkpoint
from engine.config import BLOCK_SIZE, EngineConfig
from engine.distributed.group import Group, with_ordered_sums
from engine.errors import ConfigError, loading, option
from engine.layers.adapters import Adapters
from engine.layers.model import SplitModel
from engine.layers.runtime import Runtime
from engine.layers.weights import Weights
from engine.models.settings import read_settings
from engine.native import loader
from engine.runner import costs, memory, rehearsal, threads
from engine.runner.forward import Forward
from engine.runner.fp8_cache import use_fp8
from engine.runner.graphs import Graphs
from engine.runner.inputs import is_adapted, upload
from engine.runner.replays import Replays
from engine.runner.sampler import Sampler
from engine.runner.scores import Scores
from engine.scheduling.block_manager import blocks_for
from engine.scheduling.plan import MOST_DRAFTING, Draw, Limits, Masks, Plan, Replay, StepResult

# The CPU's is two of `kBlockRows` in csrc/cpu/linear.h.
_BATCHED_TOKENS = {"cpu": 192, "cuda": 8192}
# On a CPU more rows of logits at once are no faster, and beside a small model their memory counts.
_CPU_LOGIT_ROWS = 32
# Slots for the prefix cache's recurrent states, beside those of a full batch.
_LEAST_SNAPSHOTS = 32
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


class _Pending(NamedTuple):
    tokens: Tensor | None
    token_scores: list[Scores]
    prompt_scores: list[Scores]
    done: torch.cuda.Event | None


class Runner:
    @torch.inference_mode()
    def __init__(
        self, config: EngineConfig, folder: Path, placement: Placement, drafts_for: "Runner | None" = None
    ) -> None:
        device = self._device = placement.device
        on_gpu = device.type == "cuda"
        loader.load(device.type)
        if not on_gpu:
            threads.limit_threads(placement.sharers)
        self._meter: memory.GpuMeter | None = drafts_for._meter if drafts_for else memory.GpuMeter() if on_gpu else None
        self.group: Group = drafts_for.group if drafts_for else placement.join(device)

        settings = read_settings(folder, overrides=config.hf_overrides, model_impl=config.model_impl)
        length = settings.context_length(config.max_model_len)
        dtype = settings.dtype(config.dtype, device.type)
        # No draft changes a token.
        invariant = not drafts_for and settings.keeps_invariance(config.batch_invariant, device.type)
        self.group = with_ordered_sums(self.group) if invariant else self.group
        drafts = config.speculative.num_speculative_tokens if config.speculative else 0
        backend = create_backend(config.attention_backend, device, invariant=invariant)
        self._graphs = Graphs(backend, blocks_for(length), drafts=drafts > 0)
        checkpoint = open_checkpoint(config, settings.text, folder)
        adapters = None
        if config.enable_lora:
            adapters = Adapters(config.max_loras, config.max_lora_rank, dtype, device, invariant=invariant)
        self._adapters = adapters
        runtime = Runtime(self.group, self._graphs, invariant=invariant)
        weights = Weights(checkpoint, runtime, device, dtype, adapters=adapters)
        self.model = settings.family.build(settings.whole, weights, length)
        checkpoint.account_for_unused(log=self.group.rank == 0)
        if self.model.states and (config.speculative or drafts_for):
            raise ConfigError(
                f"{option('speculative_config')} does not work with {settings.whole.model_type} models, whose "
                "recurrent state cannot be wound back after a wrong draft. Leave it out."
            )
        if config.kv_cache_dtype == "fp8":
            use_fp8(self.model, weights, settings.text.vocab_size, length)
        tail = self.model.tail_caches if config.trim_prefill and isinstance(self.model, SplitModel) else []
        for cache in tail:
            cache.in_tail = True
        self.cache = KVCache(self.model.caches, dtype, device)
        self._states = StatePool(self.model.states, device)
        replaying = self.group.replayable and self.model.cpu_replays and not (on_gpu or config.enforce_eager)
        replays = Replays(blocks_for(length)) if replaying else None
        planner = None
        if on_gpu and self._graphs.shares_prefixes and dtype != torch.float32:
            multiprocessors = torch.cuda.get_device_properties(device).multi_processor_count
            planner = PrefixPlanner.of(self.model.caches, self.group.size, multiprocessors)
        self._forward = Forward(
            self.model,
            self._graphs,
            device,
            trim_prefill=config.trim_prefill,
            replays=replays,
            adapters=adapters,
            planner=planner,
        )
        self._sampler = Sampler(device, self.group)
        self._pending: deque[_Pending] = deque()
        self._undrawn: tuple[Plan, Tensor | None, list[Scores]] | None = None
        self._previous: Tensor | None = None
        self._uses_graphs = on_gpu and not config.enforce_eager and self.model.gpu_graphs
        if self.group.rank == 0:
            logger.info("The %s model runs through %s.", settings.whole.model_type, settings.family.route)
            if on_gpu and not self.model.gpu_graphs:
                logger.info("Its code waits for the GPU within a step, so it runs without CUDA graphs.")

        replay = _replay(tail, self.cache.tail_groups, bounded=config.swa_bounded_replay)
        batched = config.max_num_batched_tokens or _BATCHED_TOKENS[device.type]
        self._draft = self._load_draft(config, placement, length)
        self.limits: Limits = Limits(
            vocab_size=settings.text.vocab_size,
            max_model_len=length,
            max_num_seqs=config.max_num_seqs,
            max_num_batched_tokens=batched,
            num_blocks=1,  # Until the memory has been measured.
            windows=self.cache.windows,
            steps_in_flight=2 if on_gpu else 1,
            adapters=adapters.room if adapters else None,
            replay=replay,
            num_states=int(bool(self.model.states)),
            batch_invariant=invariant,
            drafted_rows=drafts and min(config.max_num_seqs * (1 + drafts), _DRAFTED_ROWS, batched),
            costs=costs.estimate(self.model, self.cache, device.type, weights.runtime),
            draft=self._draft.limits if self._draft else None,
        )
        blocks, states = self._pool_sizes(config, placement.sharers, _DRAFT_SHARE if drafts_for else 1)
        step_bytes = self.model.step_bytes * placement.sharers
        self.limits = self.limits._replace(num_blocks=blocks, num_states=states, step_bytes=step_bytes)
        self.cache.allocate(blocks)
        self._states.allocate(states)
        self._capture_graphs()
        if self.group.rank == 0:
            size, tokens = blocks * self.cache.block_bytes / 2**30, blocks * BLOCK_SIZE // len(self.cache.windows)
            logger.info(
                "%s on %s in %s, with a KV cache of %d tokens (%.2f GiB).",
                "Drafting" if drafts_for else "Running",
                device,
                str(dtype).removeprefix("torch."),
                tokens,
                size,
            )
            if states:
                logger.info(
                    "It has room for %d recurrent states (%.2f GiB).", states, states * self._states.slot_bytes / 2**30
                )

    @torch.inference_mode()
    def submit(self, plan: Plan) -> None:
        """Start a step. On a GPU this returns while it runs. After a masked plan, the next call is `draw`."""
        for slot, adapter in plan.loads:
            assert self._adapters is not None
            self._adapters.load(slot, adapter)
        if plan.copies:
            self.cache.copy_blocks(upload(plan.copies, torch.int32, self._device))
        if self._graphs.reads_unused_rows and (begun := _begun_blocks(plan)):
            self.cache.clear_blocks(upload(begun, torch.int64, self._device))
        hidden = self._forward(plan.chunks, self._previous)
        self._undrawn = plan, hidden, [] if hidden is None else self._score_prompts(plan, hidden)
        if not plan.masked:
            self.draw(None)

    @torch.inference_mode()
    def draw(self, masks: Masks | None) -> None:
        """Finish the newest step."""
        assert self._undrawn is not None
        (plan, hidden, prompt_scores), self._undrawn = self._undrawn, None
        tokens = None
        token_scores: list[Scores] = []
        if hidden is not None and plan.draws:
            drawn, token_scores = self._sample(plan, hidden, masks)
            tokens = drawn.to("cpu", non_blocking=True)
            # The next step may be planned before the host learns of a NO_TOKEN, and then feeds it to the model.
            self._previous = drawn.clamp(min=0)
        done = torch.cuda.current_stream(self._device).record_event() if self._device.type == "cuda" else None
        self._pending.append(_Pending(tokens, token_scores, prompt_scores, done))

    def collect(self) -> StepResult:
        """Wait for the oldest step."""
        step = self._pending.popleft()
        if step.done is not None:
            step.done.synchronize()
        return StepResult(
            [] if step.tokens is None else step.tokens.tolist(),
            [score for scores in step.token_scores for score in scores.read()],
            [score for scores in step.prompt_scores for score in scores.read()],
        )

    def draft(self, plans: list[Plan]) -> list[list[int]]:
        """Run steps of the draft model, with no wait between them, and return their tokens."""
        assert self._draft is not None
        self._draft.reset()
        for plan in plans:
            self._draft.submit(plan)
        return [self._draft.collect().tokens for _ in plans]

    def reset(self) -> None:
        """Forget the steps that were not collected."""
        self._pending.clear()
        self._undrawn = None

    def _load_draft(self, config: EngineConfig, placement: Placement, length: int) -> "Runner | None":
        """Before this model's cache, which takes all the memory that is left."""
        if not (wanted := config.speculative) or not wanted.model:
            return None
        own = replace(
            config,
            speculative_config=None,
            quantization=wanted.quantization,
            max_model_len=min(length, read_settings(Path(wanted.model)).context_length(None)),
            # A sequence's first step may have two rows, of which a trim would cut one out of the graph.
            max_num_seqs=2 * min(config.max_num_seqs, MOST_DRAFTING),
            trim_prefill=False,
            swa_bounded_replay=False,
            enable_lora=False,
            hf_overrides=None,
            model_impl="auto",
        )
        with loading(f"the draft model {wanted.model}"):
            return Runner(own, Path(wanted.model), placement, drafts_for=self)

    def _sample(self, plan: Plan, hidden: Tensor, masks: Masks | None) -> tuple[Tensor, list[Scores]]:
        step = _CPU_LOGIT_ROWS if hidden.is_cpu else len(plan.draws)
        slots = self._kept_slots(plan)
        parts = [
            self._draw(
                self._logits(hidden, slots, plan.draw_rows[start : start + step]),
                plan.draws[start : start + step],
                masks and masks.part(start, step),
            )
            for start in range(0, len(plan.draws), step)
        ]
        tokens = torch.cat([tokens for tokens, _ in parts]) if len(parts) > 1 else parts[0][0]
        return tokens, [scores for _, scores in parts if scores]

    def _draw(self, logits: Tensor, draws: Sequence[Draw], masks: Masks | None) -> tuple[Tensor, Scores | None]:
        tokens = self._sampler(logits, draws, masks)
        tops = {row: draw.params.logprobs for row, draw in enumerate(draws) if draw.params.logprobs is not None}
        if not tops:
            return tokens, None
        return tokens, Scores(self._rows(logits, list(tops)), self._rows(tokens, list(tops)), list(tops.values()))

    def _score_prompts(self, plan: Plan, hidden: Tensor) -> list[Scores]:
        """A few rows at a time, since the logits of a whole prompt can outweigh the model."""
        scores = []
        step = _CPU_LOGIT_ROWS if hidden.is_cpu else self.limits.max_num_seqs
        slots = self._kept_slots(plan) if plan.scorings else None
        for row, targets, top in plan.scorings:
            for start in range(0, len(targets), step):
                tokens = upload(targets[start : start + step], torch.int32, self._device)
                logits = self._logits(hidden, slots, list(range(row + start, row + start + len(tokens))))
                scores.append(Scores(logits, tokens, [top] * len(tokens)))
        return scores

    def _kept_slots(self, plan: Plan) -> list[int] | None:
        """The adapter of each row that reaches the head, if any has one."""
        if self._adapters and is_adapted(plan.chunks):
            return [chunk.adapter for chunk in plan.chunks for _ in range(chunk.kept)]
        return None

    def _logits(self, hidden: Tensor, slots: list[int] | None, rows: list[int]) -> Tensor:
        if not (self._adapters and slots):
            return self.model.logits(self._rows(hidden, rows))
        with self._adapters.applied(upload([slots[row] for row in rows], torch.int32, self._device)):
            return self.model.logits(self._rows(hidden, rows))

    def _rows(self, tensor: Tensor, rows: list[int]) -> Tensor:
        return tensor if rows == list(range(len(tensor))) else tensor[upload(rows, torch.int64, self._device)]

    def _capture_graphs(self) -> None:
        if self._uses_graphs:
            with self._graphs.capturing():
                for chunks in rehearsal.graph_steps(self.limits, self._forward.planner):
                    self._forward(chunks, None)

    def _pool_sizes(self, config: EngineConfig, sharers: int, share: float) -> tuple[int, int]:
        """The KV cache's blocks, and the slots for recurrent states, which take at most half of the memory."""
        seats, meter = self.limits.max_num_seqs, self._meter
        states = seats + max(seats // 4, _LEAST_SNAPSHOTS) if self.limits.num_states else 0
        if config.num_kv_blocks:
            return config.num_kv_blocks, min(states, config.num_kv_blocks)
        if meter is None:
            self.group.minimum(0)
            spare = int((config.gpu_memory_utilization or memory.HOST_FRACTION) * memory.free_host_memory())
        else:
            # Graphs hold the cache's address, so these are captured only to be measured.
            self.submit(replace(rehearsal.heaviest(self.limits), masked=True))
            self.draw(rehearsal.heaviest_masks(self.limits))
            self.collect()
            self._capture_graphs()
            spare = meter.spare(config.gpu_memory_utilization or memory.GPU_FRACTION, self.group)
        spare = int(spare * share)
        if states:
            states = self.group.minimum(max(1, min(states, spare // sharers // 2 // self._states.slot_bytes)))
            spare -= states * self._states.slot_bytes * sharers
        useful = self.limits.max_num_seqs * len(self.limits.windows) * blocks_for(self.limits.max_model_len)
        blocks = self.group.minimum(min(spare // sharers // self.cache.block_bytes, useful, 2**31 // BLOCK_SIZE - 1))
        if meter is not None:
            self._graphs.clear()
            torch.cuda.empty_cache()
        if blocks < len(self.limits.windows):
            raise ConfigError(
                f"The model leaves no memory for a KV cache on {self._device}. Raise "
                f"{option('gpu_memory_utilization')} or {option('tensor_parallel_size')}, or lower "
                f"{option('max_num_batched_tokens')} or {option('max_num_seqs')}."
            )
        return blocks, states


def _replay(tail: Sequence[Cache], groups: frozenset[int], *, bounded: bool) -> Replay | None:
    """Each window in the tail reaches back to rows that need the window of the layer before, and so on."""
    if not (reaches := [cache.window - 1 for cache in tail]):
        if bounded:
            raise ConfigError(
                f"{option('swa_bounded_replay')} needs a model whose last layers keep only a window, such as "
                "DeepSeek-V4.1. Leave it out."
            )
        return None
    return Replay(groups, lead=max(reaches) if bounded else sum(reaches), unsettled=sum(reaches[:-1]))


def _begun_blocks(plan: Plan) -> list[int]:
    """Those in which the step writes the first rows and leaves the last as an earlier owner left them."""
    ends = ((chunk, *divmod(chunk.start + len(chunk.tokens), BLOCK_SIZE)) for chunk in plan.chunks)
    return [table[last] for chunk, last, used in ends if 0 < used <= len(chunk.tokens) for table in chunk.tables]
