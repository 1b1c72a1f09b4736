"""Drawing tokens from logits, on the device and without waiting for it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from engine.distributed.group import Group
from engine.native import ops
from engine.runner.inputs import upload, upload_records
from engine.runner.penalties import Penalties
from engine.scheduling.plan import Draw, Masks

# The bias of a banned token. It stays finite under any penalty, since an infinity would fail the request.
_BAN = -1e30
# Lower still, under any penalty: where a mask leaves only banned tokens, as min_tokens can bring about, it wins.
_MASKED = -1e34


class Sampler:
    """Applies masks, logit_bias and min_tokens, the penalties, temperature, top_k, top_p and min_p, in that order."""

    def __init__(self, device: torch.device, group: Group | None = None) -> None:
        self._device, self._group = device, group or Group()
        self._penalties = Penalties(device)
        self._bit_values = upload([1 << bit for bit in range(8)], torch.uint8, device)

    def __call__(self, logits: Tensor, draws: Sequence[Draw], masks: Masks | None = None) -> Tensor:
        """One token for each row of `logits`, which is left as it is. A row that is not finite gets NO_TOKEN."""
        biased = any(draw.banned or draw.params.logit_bias for draw in draws)
        penalised = any(draw.penalty_slot >= 0 or draw.history for draw in draws)
        if biased or penalised or (masks and masks.draws):
            logits = logits.to(torch.float32, copy=True)
        if masks and masks.draws:
            self._mask(logits, masks)
        if biased:
            self._bias(logits, draws)
        slots = self._penalties.apply(logits, draws) if penalised else None
        if all(draw.params.greedy for draw in draws):
            tokens = ops.sample(logits, None)
        else:
            # Each rank feeds its own copy of these into the next step.
            tokens = self._group.broadcast(ops.sample(logits, self._settings(draws)))
        if slots is not None:
            self._penalties.count(slots, tokens)
        return tokens

    def _mask(self, logits: Tensor, masks: Masks) -> None:
        bits = upload(masks.bits, torch.uint8, self._device)
        barred = ((bits.unsqueeze(2) & self._bit_values) == 0).flatten(1)[:, : logits.shape[1]]
        if len(masks.draws) == len(logits):
            logits.add_(barred, alpha=_MASKED)
        else:
            rows = upload(masks.draws, torch.int64, self._device)
            logits.index_copy_(0, rows, logits.index_select(0, rows).add_(barred, alpha=_MASKED))

    def _bias(self, logits: Tensor, draws: Sequence[Draw]) -> None:
        """Like a mask, it adds to the logits, so that a NaN among them is still found."""
        width = logits.shape[1]
        biases = {
            row * width + token: value
            for row, draw in enumerate(draws)
            for token, value in {**(draw.params.logit_bias or {}), **dict.fromkeys(draw.banned, _BAN)}.items()
        }
        places = upload(list(biases), torch.int64, self._device)
        logits.view(-1).index_add_(0, places, upload(list(biases.values()), torch.float32, self._device))

    def _settings(self, draws: Sequence[Draw]) -> Tensor:
        rows = [
            (
                seed,
                0 if params.greedy else params.temperature,
                params.top_p,
                params.min_p,
                params.top_k if params.top_k < 2**31 else 0,
            )
            for params, seed, _, _, _ in draws
        ]
        return upload_records(rows, ops.SAMPLING, self._device)
