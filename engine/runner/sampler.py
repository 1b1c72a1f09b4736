"""Drawing tokens from logits, on the device and without waiting for it."""

from array import array
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.native import ops
from engine.runner.inputs import upload
from engine.sampling_params import SamplingParams
from engine.scheduling.plan import Draw


class Sampler:
    """Applies logit_bias and min_tokens, the penalties, temperature, top_k, top_p and min_p, in that order."""

    def __init__(self, seed: int | None, device: torch.device) -> None:
        self._device = device
        self._floats = partial(upload, dtype=torch.float32, device=device)
        self._indices = partial(upload, dtype=torch.int64, device=device)
        self._shared, self._private = torch.Generator(device), torch.Generator(device)
        if seed is None:
            self._shared.seed()
        else:
            self._shared.manual_seed(seed)

    def __call__(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        """One token for each row of `logits`, which is left as it is."""
        if any(draw.banned or draw.history or draw.params.logit_bias for draw in draws):
            logits = logits.to(torch.float32, copy=True)
            self._bias(logits, draws)
            self._penalise(logits, draws)
        tokens = ops.argmax(logits)
        if random := [index for index, draw in enumerate(draws) if not draw.params.greedy]:
            rows = self._indices(random)
            tokens[rows] = self._draw(logits[rows].float(), [draws[index] for index in random])
        return tokens

    def _bias(self, logits: Tensor, draws: Sequence[Draw]) -> None:
        entries = [
            (row, token, value)
            for row, draw in enumerate(draws)
            for token, value in {**(draw.params.logit_bias or {}), **dict.fromkeys(draw.banned, -torch.inf)}.items()
        ]
        if entries:
            rows, tokens, values = zip(*entries, strict=True)
            logits[self._indices(rows), self._indices(tokens)] += self._floats(values)

    def _penalise(self, logits: Tensor, draws: Sequence[Draw]) -> None:
        penalised = [(row, draw.params, *draw.history) for row, draw in enumerate(draws) if draw.history]
        if not penalised:
            return
        rows = self._indices([row for row, *_ in penalised])
        penalties = [(p.repetition_penalty, p.frequency_penalty, p.presence_penalty) for _, p, _, _ in penalised]
        repetition, frequency, presence = self._floats(penalties).split(1, dim=1)
        values = logits[rows]
        produced = self._counts(values, [tokens[prompt:] for *_, tokens, prompt in penalised])
        seen = produced + self._counts(values, [tokens[:prompt] for *_, tokens, prompt in penalised]) > 0
        values = torch.where(seen, torch.where(values > 0, values / repetition, values * repetition), values)
        logits[rows] = values - frequency * produced - presence * (produced > 0)

    def _counts(self, like: Tensor, rows: "Sequence[array[int]]") -> Tensor:
        starts = np.repeat(np.arange(len(rows)) * like.shape[1], list(map(len, rows)))
        flat = self._indices(starts + np.frombuffer(b"".join(rows), np.int32))
        return like.new_zeros(like.numel()).index_add_(0, flat, like.new_ones(len(flat))).view_as(like)

    def _draw(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        params = [draw.params for draw in draws]
        temperature, top_p, min_p = self._floats([(p.temperature, p.top_p, p.min_p) for p in params]).split(1, dim=1)
        # Relative to the likeliest token, whose weight is 1.
        weights = logits.sub_(logits.amax(dim=1, keepdim=True)).div_(temperature).exp_()
        if any(p.top_k > 0 or p.top_p < 1 for p in params):
            min_p = torch.maximum(min_p, self._least_kept(weights, params, top_p))
        weights.masked_fill_(weights < min_p, 0)
        # A race of exponentials. Unlike a search of the cumulative sum, rounding that varies with the batch changes
        # its winner only in a photo finish.
        times = torch.empty_like(weights)
        if any(draw.seed is None for draw in draws):
            times.exponential_(generator=self._shared)
        for row, draw in enumerate(draws):
            if draw.seed is not None:
                times[row].exponential_(generator=self._private.manual_seed(draw.seed))
        return ops.argmax(weights.div_(times.clamp_(min=1e-30)))

    def _least_kept(self, weights: Tensor, params: Sequence[SamplingParams], top_p: Tensor) -> Tensor:
        """For each row, the smallest weight that top_k and then top_p keep."""
        vocabulary = weights.shape[1]
        limits = [min(max(p.top_k, 0), vocabulary) for p in params]
        count, top_k = max(limits), self._indices(limits)[:, None]
        if any(p.top_p < 1 and p.top_k <= 0 for p in params):
            # Lighter tokens add up to less than 1 - top_p, and need no sorting. A GPU would have to wait to count them.
            cutoff = torch.where(top_p < 1, (1 - top_p) / vocabulary, 1)
            count = max(count, 1, int((weights >= cutoff).sum(dim=1).max())) if weights.is_cpu else vocabulary
        ordered = weights.topk(count, dim=1).values
        kth = ordered.gather(1, (top_k - 1).clamp(min=0)) * (top_k > 0)
        total = weights.masked_fill(weights < kth, 0).sum(dim=1, keepdim=True)
        last = (ordered.cumsum(dim=1) < top_p * total).sum(dim=1, keepdim=True).clamp(max=count - 1)
        return torch.where(top_p < 1, torch.maximum(kth, ordered.gather(1, last)), kth)
