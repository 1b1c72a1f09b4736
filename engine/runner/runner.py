"""Runs plans on one rank's share of a model."""

from collections import deque
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from engine.attention.kv_cache import KVCache
from engine.config import BLOCK_SIZE
from engine.layers.model import Model
from engine.layers.weights import Weights
from engine.runner.forward import Forward
from engine.runner.inputs import is_adapted, upload
from engine.runner.sampler import Sampler
from engine.runner.scores import Scores
from engine.scheduling.plan import Draw, Limits, Masks, Plan, StepResult

# On a CPU more rows of logits at once are no faster, and beside a small model their memory counts.
_CPU_LOGIT_ROWS = 32


class _Pending(NamedTuple):
    tokens: Tensor | None
    token_scores: list[Scores]
    prompt_scores: list[Scores]
    done: torch.cuda.Event | None


class Runner:
    def __init__(
        self, model: Model, weights: Weights, cache: KVCache, forward: Forward, limits: Limits, draft: "Runner | None"
    ) -> None:
        self.model, self.cache, self.limits, self.group = model, cache, limits, weights.runtime.group
        self._device, self._backend, self._adapters = weights.device, weights.runtime.backend, weights.adapters
        self._forward, self._draft, self._sampler = forward, draft, Sampler(self._device, self.group)
        self._pending: deque[_Pending] = deque()
        self._undrawn: tuple[Plan, Tensor | None, list[Scores]] | None = None
        self._previous: Tensor | None = None

    @torch.inference_mode()
    def submit(self, plan: Plan) -> None:
        """Start a step. On a GPU this returns while it runs. After a masked plan, the next call is `draw`."""
        for slot, adapter in plan.loads:
            assert self._adapters is not None
            self._adapters.load(slot, adapter)
        if plan.copies:
            self.cache.copy_blocks(upload(plan.copies, torch.int32, self._device))
        if self._backend.reads_unused_rows and (begun := _begun_blocks(plan)):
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

    def _sample(self, plan: Plan, hidden: Tensor, masks: Masks | None) -> tuple[Tensor, list[Scores]]:
        step = _CPU_LOGIT_ROWS if hidden.is_cpu else len(plan.draws)
        adapters = self._kept_adapters(plan)
        parts = [
            self._draw(
                self._logits(hidden, adapters, plan.draw_rows[start : start + step]),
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
        adapters = self._kept_adapters(plan) if plan.scorings else None
        for row, targets, top in plan.scorings:
            for start in range(0, len(targets), step):
                tokens = upload(targets[start : start + step], torch.int32, self._device)
                logits = self._logits(hidden, adapters, list(range(row + start, row + start + len(tokens))))
                scores.append(Scores(logits, tokens, [top] * len(tokens)))
        return scores

    def _kept_adapters(self, plan: Plan) -> list[int] | None:
        """The adapter of each row that reaches the head, if any has one."""
        if self._adapters and is_adapted(plan.chunks):
            return [chunk.adapter for chunk in plan.chunks for _ in range(chunk.kept)]
        return None

    def _logits(self, hidden: Tensor, adapters: list[int] | None, rows: list[int]) -> Tensor:
        if not (self._adapters and adapters):
            return self.model.logits(self._rows(hidden, rows))
        with self._adapters.applied(upload([adapters[row] for row in rows], torch.int32, self._device)):
            return self.model.logits(self._rows(hidden, rows))

    def _rows(self, tensor: Tensor, rows: list[int]) -> Tensor:
        return tensor if rows == list(range(len(tensor))) else tensor[upload(rows, torch.int64, self._device)]


def _begun_blocks(plan: Plan) -> list[int]:
    """Those in which the step writes the first rows and leaves the last as an earlier owner left them."""
    ends = ((chunk, *divmod(chunk.start + len(chunk.tokens), BLOCK_SIZE)) for chunk in plan.chunks)
    return [table[last] for chunk, last, used in ends if 0 < used <= len(chunk.tokens) for table in chunk.tables]
