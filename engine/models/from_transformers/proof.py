"""Compares a short prompt through the engine's route with the model's own forward pass, over the same weights.

The two are compared at many points, and after each the route goes on from the model's own values. So rounding does not
build up from layer to layer, and the tolerance can be tight at any depth and in 16 bits.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from engine.attention.batch import Batch
from engine.config import BLOCK_SIZE
from engine.models.from_transformers.skeleton import refuse

# Where each step ends: two chunks, the second across a block's edge, and two decodes.
_STEP_ENDS = (11, 18, 19, 20)
_COMPARED_AT_ONCE = 1 << 16  # values, since float64 copies of all the logits would raise the peak of memory


@dataclass
class _Point:
    name: str
    expected: Tensor
    every_row: bool
    """For a single operation. After a whole layer the median row counts, as rounding may change a token's experts."""
    errors: list[Tensor] = field(default_factory=list)


class Proof:
    def __init__(self, config: Any, length: int, device: torch.device) -> None:
        self._config, self._ends = config, sorted({min(end, length) for end in _STEP_ENDS})
        vocabulary, generator = config.get_text_config().vocab_size, torch.Generator().manual_seed(0)
        # Special tokens, such as those that stand for images, lie at either end.
        self.tokens = torch.randint(vocabulary // 8, -(-vocabulary // 2), self._ends[-1:], generator=generator).to(
            device
        )
        self.blocks = -(-len(self.tokens) // BLOCK_SIZE)
        self._points: list[_Point] = []
        self._step: tuple[slice, Iterator[_Point]] | None = None

    def witness(self, name: str, values: Tensor, *, every_row: bool = False) -> Tensor:
        """Keep the model's own values, a row a token. In a step, compare with them, and return them."""
        if self._step is None:
            self._points.append(_Point(name, values.clone(), every_row))
            return values
        rows, points = self._step
        point = next(points, None)
        if point is None or point.name != name or point.expected[rows].shape != values.shape:
            refuse(self._config, "its steps differ from one input to another")
        at_once = max(1, _COMPARED_AT_ONCE // values[0].numel())
        for pair in zip(values.split(at_once), point.expected[rows].split(at_once), strict=True):
            ours, theirs = (each.flatten(1).double() for each in pair)
            point.errors.append((ours - theirs).norm(dim=1) / theirs.norm(dim=1).clamp(min=1e-3))
        return point.expected[rows].clone()

    def witness_layer(self, _module: Any, _inputs: Any, output: Any) -> None:
        """A forward hook."""
        hidden = output[0] if isinstance(output, tuple) else output
        rows = self._step and self._step[0]
        if torch.is_tensor(hidden) and hidden.shape[:2] == (
            (rows.stop - rows.start, 1) if rows else (1, len(self.tokens))
        ):
            hidden.copy_(self.witness("a layer's output", hidden.flatten(0, 1)).view(hidden.shape))

    def steps(self, groups: int) -> Iterator[Batch]:
        """For a cache with `blocks` blocks for each of its groups."""
        device = self.tokens.device

        def numbers(start: int, stop: int, step: int = 1) -> Tensor:
            return torch.arange(start, stop, step, dtype=torch.int32, device=device)

        firsts = range(0, groups * self.blocks, self.blocks)
        for start, end in pairwise([0, *self._ends]):
            self._step, count = (slice(start, end), iter(self._points)), end - start
            yield Batch(
                token_ids=self.tokens[start:end].int(),
                positions=numbers(start, end),
                slots=[numbers(start, end) + first * BLOCK_SIZE for first in firsts],
                tables=[numbers(first, first + self.blocks)[None] for first in firsts],
                query_start=numbers(0, count + 1, count),
                seq_lens=numbers(end, end + 1),
                query_counts=[count],
                key_counts=[end],
                num_decodes=int(count == 1),
                max_query_len=count,
            )

    def conclude(self, tolerance: float) -> None:
        for point in self._points:
            if not point.expected.isfinite().all():
                refuse(self._config, f"its own forward pass gives NaN or an infinity in {point.name}")
            errors = torch.cat(point.errors).nan_to_num(torch.inf)
            error = float(errors.max() if point.every_row else errors.median())
            if error > tolerance:
                refuse(
                    self._config,
                    f"a trial prompt does not agree with its own forward pass, by {error:.1%} in {point.name}",
                )
