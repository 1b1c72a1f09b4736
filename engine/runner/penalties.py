"""How often each sequence has seen each token. The device keeps count, so the host need not wait for a token."""

import itertools
from array import array
from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from engine.native import ops
from engine.runner.inputs import upload, upload_records
from engine.scheduling.plan import Draw


class Penalties:
    """`apply` them to a batch of logits, then `count` the tokens that were drawn from it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._indices = partial(upload, dtype=torch.int64, device=device)
        self._counts = torch.empty(0, dtype=torch.int32, device=device)
        self._named_slots = 0

    def apply(self, logits: Tensor, draws: Sequence[Draw]) -> Tensor:
        """Change float32 `logits` in place. Returns each row's slot, or -1."""
        # A draw that brings a history and no slot is counted past those that the scheduler has named.
        self._named_slots = max(self._named_slots, *(draw.penalty_slot + 1 for draw in draws))
        spare = itertools.count(self._named_slots)
        slots = [next(spare) if draw.history and draw.penalty_slot < 0 else draw.penalty_slot for draw in draws]
        self._reserve(max(slots) + 1, logits.shape[1])
        if histories := {slot: draw.history for slot, draw in zip(slots, draws, strict=True) if draw.history}:
            self._recount(histories)
        params = (draw.params for draw in draws)
        rows = [
            (slot, p.repetition_penalty, p.frequency_penalty, p.presence_penalty)
            for slot, p in zip(slots, params, strict=True)
        ]
        records = upload_records(rows, ops.PENALTIES, self._device)
        ops.penalise(logits, self._counts, records)
        return records[:, 0]

    def count(self, slots: Tensor, tokens: Tensor) -> None:
        """A row with no slot adds nothing, and one with no token belongs to a sequence that ends."""
        places = torch.add(tokens.clamp(min=0), slots.long().clamp_(min=0), alpha=self._counts.shape[1])
        self._counts.view(-1).index_add_(0, places, (slots >= 0).int(), alpha=2)

    def _reserve(self, slots: int, vocabulary: int) -> None:
        if (held := len(self._counts)) < slots:
            self._counts.resize_(max(slots, 2 * held), vocabulary)

    def _recount(self, histories: "dict[int, tuple[array[int], int]]") -> None:
        def places(parts: "list[array[int]]") -> Tensor:
            starts = np.repeat(np.array(list(histories)) * self._counts.shape[1], list(map(len, parts)))
            return self._indices(starts + np.frombuffer(b"".join(parts), np.int32))

        flat = self._counts.index_fill_(0, self._indices(list(histories)), 0).view(-1)
        flat.index_fill_(0, places([tokens[:prompt] for tokens, prompt in histories.values()]), 1)
        drawn = places([tokens[prompt:] for tokens, prompt in histories.values()])
        flat.index_add_(0, drawn, flat.new_ones(len(drawn)), alpha=2)
