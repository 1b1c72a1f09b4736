"""Which tokens may come next, under a grammar, `allowed_token_ids` and `bad_words`."""

import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from engine.errors import EngineError, RequestError
from engine.scheduling.plan import Limits, Masks
from engine.scheduling.sequence import Sequence
from engine.text.grammar_program import FAILED, START, drafted, mask_bytes
from engine.text.grammars import GrammarError, Grammars, Source, Worker, readable

Bits = NDArray[np.uint8]

MAX_BAD_WORD_TOKENS = 128
# In seconds. A shared engine waits this long for a request's masks: at most, and on average for a step and each mask.
_LONGEST_WAIT, _WAIT_A_STEP, _WAIT_A_MASK = 0.05, 0.005, 0.0002
_IDLE_WAIT = 0.005
# A request's lag is the time by which its masks were late, less this much for each step.
_FORGIVEN = 0.1
_LAG_TO_YIELD, _LAG_TO_FAIL = 1, 5
_SPARE_WORKERS, _STARTS_A_STEP = 32, 32


@dataclass(eq=False)
class Constraint:
    """What a request's completions have in common."""

    size: int
    allowed: Iterable[int] | None = None
    bad_words: Iterable[list[int]] = ()
    grammar: tuple[Grammars, Source] | None = None
    parameter: str = "structured_outputs"
    """What a refusal calls the grammar."""
    closing: list[int] = field(default_factory=list)
    """The tokens that end reasoning which has spent its budget."""
    overdue: dict[int, bool] = field(default_factory=dict)
    """For each completion, whether it must write those now."""

    def __post_init__(self) -> None:
        self.width = mask_bytes(self.size)
        self._allowed = None if self.allowed is None else self._bits(self.allowed)
        self._last_tokens: dict[tuple[int, ...], list[int]] = {}
        for *start, last in self.bad_words:
            self._last_tokens.setdefault(tuple(start), []).append(last)
        self._lengths = {len(start) for start in self._last_tokens}
        if max(self._lengths, default=0) >= MAX_BAD_WORD_TOKENS:
            raise RequestError(f"A bad word may have at most {MAX_BAD_WORD_TOKENS} tokens. Shorten it.", "bad_words")

    @property
    def compiled(self) -> bool:
        return self.grammar is None or self.grammar[0].knows(self.grammar[1])

    def compile(self) -> None:
        """This can take seconds, and refuses a faulty grammar before the engine gets the request."""
        if self.grammar and not self.compiled:
            try:
                self.grammar[0].check(self.grammar[1])
            except RequestError as error:
                raise RequestError(str(error), self.parameter) from None

    def narrow(self, mask: Bits, sequence: Sequence, drafts: int) -> None:
        """After this many of its drafts. A list that would leave no token gives way, so that a grammar always holds."""
        tokens = sequence.tokens + sequence.drafts[:drafts] if drafts else sequence.tokens
        end = len(tokens)
        barred = [
            token
            for length in self._lengths
            if end - length >= sequence.prompt_length
            for token in self._last_tokens.get(tuple(tokens[end - length :]), ())
        ]
        closing = None
        if self.overdue.get(sequence.index):
            written = max(n for n in range(len(self.closing)) if tokens[end - n :] == self.closing[:n])
            closing = self._bits([self.closing[written]])
        for other in (closing, self._allowed, ~self._bits(barred) if barred else None):
            if other is not None and (both := mask & other).any():
                mask[:] = both

    def _bits(self, tokens: Iterable[int]) -> Bits:
        flags = np.zeros(8 * self.width, bool)
        flags[list(tokens)] = True
        return np.packbits(flags, bitorder="little")


class _Guide:
    """Follows one request. It lives with the text, so preemption does not touch it."""

    def __init__(self, constraint: Constraint, sequences: list[Sequence]) -> None:
        self.constraint = constraint
        self.sequences = {sequence.index: sequence for sequence in sequences}
        self.masks: dict[int, bytes] = {}
        self.ahead: dict[int, list[bytes]] = {}
        """The masks that follow each draft of the newest step."""
        self.unanswered: Counter[int] = Counter()
        self.question: list[int] = []
        self.credit, self.lag, self.late_at = _LONGEST_WAIT, 0.0, 0.0
        self.steps = self.trusted_from = 0
        """After a late mask, its passes wait for their masks until this step."""

    def take(self, index: int, mask: bytes) -> None:
        if index < FAILED:
            self.ahead.get(drafted(index), []).append(mask)
        elif self.unanswered[index] > 1:  # The step took drafts, and only the mask after its last token counts.
            self.unanswered[index] -= 1
        else:
            del self.unanswered[index]
            for each in self.sequences if index == START else self.sequences.keys() & {index}:
                self.masks[each], self.sequences[each].held = mask, False

    def mask(self, index: int, drafts: int) -> bytes:
        """The grammar's, after this many drafts. It is empty if it has not come, or one of those is refused."""
        return b"".join(self.ahead.get(index, [])[drafts - 1 : drafts]) if drafts else self.masks.get(index, b"")


class Guides:
    """The masks of all requests. A sequence is `held` while it has none, and the others go on without it."""

    def __init__(self, limits: Limits, agree: Callable[[int], bool]) -> None:
        self.shared = False
        """Whether several callers use the engine. A lone one waits for every mask, so its steps never vary."""
        self._agree = agree
        # Where the device runs a pass while the host goes on, the pass is begun before its masks have come.
        self._ahead = limits.steps_in_flight > 1
        self._most_workers = limits.max_num_seqs + _SPARE_WORKERS
        self._guides: dict[Sequence, _Guide] = {}
        self._queued: dict[_Guide, None] = {}
        self._started: dict[_Guide, Worker] = {}
        self._failed: dict[_Guide, str] = {}

    def add(self, constraint: Constraint, sequences: list[Sequence]) -> None:
        guide = _Guide(constraint, sequences)
        self._guides |= dict.fromkeys(sequences, guide)
        for sequence in sequences:
            # Whether reasoning is overdue is known only for tokens that the reply's parser has read.
            sequence.may_draft = not constraint.closing
        if constraint.grammar:
            self._queued[guide] = None
            sequences[0].held = True

    def replace(self, old: Sequence, new: Sequence) -> None:
        if guide := self._guides.pop(old, None):
            self._guides[new], guide.sequences[new.index] = guide, new

    def remove(self, sequence: Sequence) -> None:
        if guide := self._guides.pop(sequence, None):
            del guide.sequences[sequence.index]
            if not guide.sequences and guide.constraint.grammar:
                self._queued.pop(guide, None)
                if worker := self._started.pop(guide, None):
                    guide.constraint.grammar[0].give_back(worker)

    def clear(self) -> None:
        for worker in self._started.values():
            worker.close()
        self._guides, self._queued, self._started, self._failed = {}, {}, {}, {}

    def guides_any(self, sequences: list[Sequence]) -> bool:
        return bool(self._guides) and not self._guides.keys().isdisjoint(sequences)

    def follow(self, sequence: Sequence, token: int) -> None:
        if (guide := self._guides.get(sequence)) and guide.constraint.grammar:
            guide.masks.pop(sequence.index, None)
            guide.unanswered[sequence.index] += 1
            guide.question += sequence.index, token

    def foresee(self, drawn: list[Sequence]) -> bool:
        """Note the drafts of a step. Returns whether their masks are to be gathered."""
        trying = {each: self._guides[each] for each in drawn if each.drafts and each in self._guides}
        for guide in trying.values():
            guide.ahead = {}
        # A worker that lags is not asked, so no answer can be taken for that of a later draft.
        for sequence, guide in trying.items():
            if guide in self._started and not self._started[guide].owed and not guide.unanswered:
                guide.ahead[sequence.index] = []
                guide.question += [word for token in sequence.drafts for word in (drafted(sequence.index), token)]
        return any(guide.ahead for guide in trying.values())

    def gather(self) -> list[tuple[Sequence, str]]:
        """Ask for masks, and wait for them as long as is fair. Returns a sequence of each request that has failed."""
        if not (self._queued or self._started):
            return []
        self._start()
        self._wait({worker.fileno(): guide for guide, worker in self._started.items() if self._ask(guide, worker)})
        if not self.shared:
            self._agree_on_failures()
        elif self._queued and len(self._started) >= self._most_workers:
            slowest = max(self._started, key=lambda guide: guide.lag)
            if slowest.lag > _LAG_TO_FAIL:
                self._failed[slowest] = (
                    f"its masks were {_LAG_TO_FAIL} s late, while other requests waited for its place"
                )
        failed, self._failed = self._failed, {}
        words = "The schema or grammar could not be followed: {}. Simplify it."
        return [(next(iter(guide.sequences.values())), words.format(why)) for guide, why in failed.items()]

    def rest(self) -> None:
        """For an engine that has nothing else to do."""
        readable((worker.fileno() for worker in self._started.values() if worker.owed), _IDLE_WAIT)

    def lagging(self) -> list[Sequence]:
        """Those that should leave their seats to others."""
        slow = (guide for guide in self._started if guide.lag > _LAG_TO_YIELD) if self.shared else ()
        return [each for guide in slow for each in guide.sequences.values() if each.held and not each.in_flight]

    def masks(self, drawn: list[Sequence]) -> tuple[Masks, list[int]]:
        """For a step's draws; and the draws that have none, being late or behind a refused draft."""
        ready, late, firsts = [], [], dict[Sequence, int]()
        for draw, sequence in enumerate(drawn):
            if guide := self._guides.get(sequence):
                drafts = draw - firsts.setdefault(sequence, draw)
                if not guide.constraint.grammar or guide.mask(sequence.index, drafts):
                    ready.append((draw, sequence, drafts, guide))
                    continue
                late.append(draw)
                if not drafts:  # Each such draw costs a preemption, so they get ever rarer.
                    guide.trusted_from = 2 * guide.steps + 16
        bits = np.full((len(ready), max((guide.constraint.width for *_, guide in ready), default=0)), 255, np.uint8)
        for mask, (_, sequence, drafts, guide) in zip(bits, ready, strict=True):
            if guide.constraint.grammar:
                mask[:] = np.frombuffer(guide.mask(sequence.index, drafts), np.uint8)
                sequence.held = not self._ahead or guide.steps < guide.trusted_from
            guide.constraint.narrow(mask, sequence, drafts)
        return Masks([draw for draw, *_ in ready], bits), late

    def _start(self) -> None:
        for _ in range(min(len(self._queued), self._most_workers - len(self._started), _STARTS_A_STEP)):
            del self._queued[guide := next(iter(self._queued))]
            assert guide.constraint.grammar
            grammars, source = guide.constraint.grammar
            try:
                self._started[guide] = worker = grammars.take(source)
            except (GrammarError, EngineError) as error:
                self._failed[guide] = str(error)
            else:
                if not worker.owed:
                    guide.take(START, worker.first_mask)

    def _ask(self, guide: _Guide, worker: Worker) -> bool:
        """Returns whether answers are due."""
        if guide.question and not worker.owed:
            worker.ask(guide.question)
            guide.question, guide.steps, guide.late_at = [], guide.steps + 1, 0
            guide.credit = min(_LONGEST_WAIT, guide.credit + _WAIT_A_STEP + _WAIT_A_MASK * worker.owed)
            guide.lag = max(0, guide.lag - _FORGIVEN)
        return bool(worker.owed)

    def _wait(self, due: dict[int, _Guide]) -> None:
        waited, left = 0.0, 1.0
        while due and left > 0:
            left = _LONGEST_WAIT
            if self.shared:  # Nobody waits for a grammar to compile.
                left = max(guide.credit if guide.steps else 0 for guide in due.values()) - waited
            began = time.monotonic()
            news = readable(due, max(0, left))
            waited += time.monotonic() - began
            for descriptor in news:
                if self._hear(due[descriptor]):
                    self._charge(due.pop(descriptor), waited)
        now = time.monotonic()
        for guide in due.values():
            self._charge(guide, waited)
            guide.lag, guide.late_at = guide.lag + now - (guide.late_at or now), now

    def _hear(self, guide: _Guide) -> bool:
        """Returns whether nothing more is due."""
        worker = self._started[guide]
        try:
            for index, mask in worker.answers():
                guide.take(index, mask)
        except GrammarError as error:
            self._failed[guide] = str(error)
            return True
        return not self._ask(guide, worker)

    def _charge(self, guide: _Guide, waited: float) -> None:
        if guide.steps:
            guide.credit = max(0, guide.credit - waited)

    def _agree_on_failures(self) -> None:
        """Under torchrun every rank has workers of its own, and one may pass a limit before the others do."""
        failed = self._failed
        if not self._agree(hash(tuple(place for place, guide in enumerate(self._started) if guide in failed)) >> 2):
            for guide in self._started:
                if not self._agree(guide in failed):
                    failed.setdefault(guide, "it passed a limit on another rank")
        # In an order that does not depend on which answer came first.
        if failed:
            self._failed = {guide: failed[guide] for guide in self._guides.values() if guide in failed}
