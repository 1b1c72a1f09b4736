"""Drafts from a smaller model, which has a KV cache of its own and reads a sequence only once drafts are wanted."""

from array import array
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace

from engine.scheduling.block_manager import BlockManager, peak_blocks
from engine.scheduling.plan import Chunk, Draw, Limits, Plan
from engine.scheduling.sequence import Sequence, agreeing
from engine.scheduling.speculation import DraftSource

_CHANCE = 0.7
# After a step that took every draft, the model has yet to see the last of them and the token that followed.
_USUAL_BACKLOG = 2

Run = Callable[[list[Plan]], list[list[int]]]
"""Takes steps of the draft model, one straight after the other, and returns the tokens of each."""


@dataclass
class _Shadow:
    sequence: Sequence
    """Its `computed` counts only tokens that were really drawn, so nothing else is published or slides a window."""
    cached: int
    guessed: list[int] = field(default_factory=list)
    """The drafts whose KV follows."""


class DraftModel(DraftSource):
    """It draws with the request's own seeds, so the two models tend to agree even where they sample."""

    def __init__(self, limits: Limits, run: Run, *, prefix_caching: bool) -> None:
        assert limits.draft is not None
        self._limits, self._run, self.costs = limits.draft, run, limits.draft.costs
        # Models that share a tokenizer may still pad their vocabularies differently.
        self._highest = min(limits.vocab_size, limits.draft.vocab_size) - 1
        self.blocks = BlockManager(self._limits.num_blocks, self._limits.windows, None, prefix_caching=prefix_caching)
        self._shadows: dict[Sequence, _Shadow] = {}

    def chances(self, sequence: Sequence, most: int) -> list[float]:
        limits, shadow = self._limits, self._shadows.get(sequence)
        most = min(most, limits.max_model_len - sequence.length)
        peak = peak_blocks(limits.windows, sequence.length + most, limits.max_num_batched_tokens)
        has_room = (shadow and shadow.sequence.tables) or peak <= self.blocks.pool.num_free
        return [_CHANCE] * most if has_room else []

    def backlog(self, sequence: Sequence) -> int:
        shadow = self._shadow(sequence)
        return max(0, sequence.length - (shadow.sequence.computed or shadow.cached) - _USUAL_BACKLOG)

    def draft(self, wanted: dict[Sequence, int]) -> dict[Sequence, list[int]]:
        self._read_backlogs(wanted)
        # The deepest first, so that each keeps its place among the draws of every step.
        ready = [each for each in sorted(wanted, key=lambda each: -wanted[each]) if self._reserve(each, wanted[each])]
        if not ready:
            return {}
        plans = [Plan() for _ in range(wanted[ready[0]])]
        for place, sequence in enumerate(ready):
            own = self._shadows[sequence].sequence
            fed, start = own.tokens[own.computed :], own.computed
            for depth, plan in enumerate(plans[: wanted[sequence]]):
                # A chunk for each token makes it a step of decodes, which graphs and replays hold whole.
                plan.chunks += [Chunk([token], at, own.tables, 1) for at, token in enumerate(fed, start)]
                plan.draws.append(self._draw(sequence, depth, place))
                plan.draw_rows.append(len(plan.chunks) - 1)
                fed, start = [~place], start + len(fed)
        steps, drafts = self._run(plans), {}
        for place, sequence in enumerate(ready):
            shadow, tokens = self._shadows[sequence], [step[place] for step in steps[: wanted[sequence]]]
            shadow.sequence.computed, shadow.guessed = shadow.sequence.length, tokens[:-1]
            self.blocks.publish(shadow.sequence)
            drafts[sequence] = [min(max(0, token), self._highest) for token in tokens]
        return drafts

    def forget(self, sequence: Sequence) -> None:
        if shadow := self._shadows.pop(sequence, None):
            self.blocks.free(shadow.sequence)

    def forget_prefixes(self) -> None:
        self.blocks.forget_prefixes()

    def _shadow(self, sequence: Sequence) -> _Shadow:
        """With every token that the sequence has drawn so far."""
        if not (shadow := self._shadows.get(sequence)):
            bias = {token: by for token, by in (sequence.params.logit_bias or {}).items() if token <= self._highest}
            params = replace(sequence.params, logprobs=None, prompt_logprobs=None, logit_bias=bias)
            own = Sequence(self._known(sequence.tokens), params, sequence.max_length, salt=sequence.salt)
            self.blocks.attach(own)
            shadow = self._shadows[sequence] = _Shadow(own, own.computed)
            self.blocks.free(own)
        elif new := self._known(sequence.tokens[shadow.sequence.length :]):
            own = shadow.sequence
            own.tokens += new
            own.length = len(own.tokens)
            own.computed, shadow.guessed = own.computed + agreeing(shadow.guessed, new[:-1]), []
        return shadow

    def _known(self, tokens: list[int]) -> list[int]:
        return [min(token, self._highest) for token in tokens]

    def _read_backlogs(self, sequences: Iterable[Sequence]) -> None:
        """In full steps, as far as there are blocks."""
        plan, budget = Plan(), self._limits.max_num_batched_tokens
        for sequence in sequences:
            own = self._shadow(sequence).sequence
            if not own.tables:
                self.blocks.attach(own)
            while own.length - own.computed > _USUAL_BACKLOG:
                tokens = own.tokens[own.computed : min(own.length - 1, own.computed + budget)]
                if not self.blocks.extend(own, len(tokens)):
                    break
                plan.chunks.append(Chunk(tokens, own.computed, own.tables, 0))
                own.computed += len(tokens)
                self.blocks.publish(own)
                if not (budget := budget - len(tokens)):
                    self._run([plan])
                    plan, budget = Plan(), self._limits.max_num_batched_tokens
        if plan.chunks:
            self._run([plan])

    def _reserve(self, sequence: Sequence, count: int) -> bool:
        """Blocks for its drafts. One that cannot have them gives up the rest."""
        own = self._shadows[sequence].sequence
        backlog = own.length - own.computed
        if not (fits := backlog <= _USUAL_BACKLOG and self.blocks.extend(own, backlog + count - 1)):
            self.forget(sequence)
        return fits

    def _draw(self, sequence: Sequence, depth: int, place: int) -> Draw:
        own = self._shadows[sequence].sequence
        seed = sequence.seed_at(sequence.length + depth)
        if not own.params.penalised:
            return Draw(own.params, seed)
        history = None if depth else (array("i", own.tokens), sequence.prompt_length)
        return Draw(own.params, seed, history=history, penalty_slot=place)
