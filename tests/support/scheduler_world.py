"""A model of the ranks, which runs a scheduler's plans and checks what each one reads."""

from collections import Counter, deque

from engine import SamplingParams
from engine.config import BLOCK_SIZE
from engine.scheduling.adapters import AdapterRoom
from engine.scheduling.draft_model import DraftModel
from engine.scheduling.plan import Costs, Limits
from engine.scheduling.repeats import Repeats
from engine.scheduling.scheduler import Scheduler
from engine.scheduling.sequence import Sequence
from engine.scheduling.speculation import Speculation


def next_token(history, index):
    return hash((history, index)) % 3


def make_request(tokens, max_tokens, n=1, adapter=None, **fields):
    params = SamplingParams(n=n, **fields)
    shared = {"adapter": adapter, "salt": adapter.digest if adapter else b""}
    sequences = [
        Sequence(list(tokens), params, len(tokens) + max_tokens, index=i, first_seed=i << 32, **shared)
        for i in range(n)
    ]
    sequences[0].forks = sequences[1:]
    return sequences


class Drafter:
    """The draft model's ranks. It can guess only from what its slots hold, and is then wrong now and then."""

    def __init__(self, limits, wrong):
        self.limits, self.wrong, self.slots, self.steps, self.rows = limits, wrong, {}, 0, 0

    def __call__(self, plans):
        steps, self.steps = [[]], self.steps + len(plans)
        for plan in plans:
            assert sum(len(chunk.tokens) for chunk in plan.chunks) <= self.limits.max_num_batched_tokens
            rows = [self.read(chunk, steps[-1]) for chunk in plan.chunks]
            pairs = [(rows[row], draw) for row, draw in zip(plan.draw_rows, plan.draws, strict=True)]
            steps.append([(next_token(row, draw.seed >> 32) + self.wrong(row)) % 3 for row, draw in pairs])
        return steps[1:]

    def read(self, chunk, previous):
        def slots(position):
            return [(table[position // BLOCK_SIZE], position % BLOCK_SIZE) for table in chunk.tables]

        history = self.slots[slots(chunk.start - 1)[-1]][1] if chunk.start else ()
        assert len(history) == chunk.start
        for position in range(chunk.start):
            for group, (slot, window) in enumerate(zip(slots(position), self.limits.windows, strict=True)):
                assert 0 < window <= chunk.start - position or self.slots[slot] == (group, history[: position + 1])
        for position, token in enumerate(chunk.tokens, chunk.start):
            history, self.rows = (*history, previous[~token] if token < 0 else token), self.rows + 1
            self.slots.update({slot: (group, history) for group, slot in enumerate(slots(position))})
        return history


class World:
    """A slot holds the whole history of the token written there, as real KV depends on all of it."""

    def __init__(self, limits, *, prefix_caching=True, drafts=0, wrong=lambda _: False):
        self.drafter = limits.draft and Drafter(limits.draft, wrong)
        self.source = DraftModel(limits, self.drafter, prefix_caching=prefix_caching) if limits.draft else Repeats(1, 4)
        speculation = Speculation(self.source, drafts, limits) if drafts else None
        self.limits, self.scheduler = limits, Scheduler(limits, prefix_caching=prefix_caching, speculation=speculation)
        self.late, self.steps, self.rows = lambda: False, 0, 0
        self.slots, self.previous, self.in_flight = {}, [], deque()
        self.live, self.scored, self.counted = set(), Counter(), {}
        self.adapters, self.loads, self.states = {-1: None}, 0, {}

    def add(self, sequences):
        self.live.update(sequences)
        self.scheduler.add(sequences[0])

    def finish(self, sequence):
        if sequence in self.live:
            self.live.remove(sequence)
            self.scheduler.finish(sequence)

    def step(self):
        while len(self.in_flight) < self.limits.steps_in_flight and (step := self.scheduler.schedule()):
            self.in_flight.append((step, self.run(step)))
            if step.drawn and step.drawn[-1].drafts and self.late():  # As when a draft's mask does not come.
                self.scheduler.take_back(step.drawn[-1])
        assert self.in_flight or not self.live, "stuck"
        if self.in_flight:
            step, tokens = self.in_flight.popleft()
            for sequence, token in zip(step.drawn, tokens, strict=True):
                if sequence in self.live and sequence.in_flight:
                    assert token == next_token(tuple(sequence.tokens), sequence.index)
                    self.scheduler.advance(sequence, token)
                    # Some end early, as on an end token, with a step already planned.
                    if len(sequence.tokens) == sequence.max_length or sequence.tokens[-4:] == [2, 1, 2, 1]:
                        self.finish(sequence)
        self.check_references()

    def drain(self):
        for _ in range(20_000):
            if not self.live and not self.in_flight:
                return
            self.step()
        raise AssertionError("a request never ended")

    def run(self, step):
        plan = step.plan
        assert sum(len(chunk.tokens) for chunk in plan.chunks) <= self.limits.max_num_batched_tokens
        drafted = any(sequence.drafts for sequence in step.drawn)
        most = self.limits.drafted_rows if drafted else self.limits.max_num_seqs
        assert max(len(plan.chunks), len(plan.draws)) <= most
        self.steps, self.rows = self.steps + 1, self.rows + sum(len(chunk.tokens) for chunk in plan.chunks)
        blocks = Counter(block for pair in plan.copies for block in pair)
        for source, target in plan.copies:
            assert blocks[target] == 1
            self.slots.update({(target, i): self.slots.get((source, i)) for i in range(BLOCK_SIZE)})
        owners = {id(sequence.tables): sequence for sequence in self.scheduler.running}
        histories, written = [], set()
        self.adapters.update(plan.loads)
        self.loads += len(plan.loads)
        assert max(self.adapters) < self.limits.adapters.slots
        for chunk in plan.chunks:
            assert self.adapters[chunk.adapter] is owners[id(chunk.tables)].adapter
            fed = [self.previous[~token] if token < 0 else token for token in chunk.tokens]
            owner = owners[id(chunk.tables)]
            histories.append((*(owner.tokens + owner.drafts)[: chunk.start], *fed))
            assert len(histories[-1]) < owner.max_length
            for position in range(chunk.start, len(histories[-1])):
                for group, table in enumerate(chunk.tables):
                    slot = table[position // BLOCK_SIZE], position % BLOCK_SIZE
                    assert slot not in written
                    written.add(slot)
                    self.slots[slot] = group, histories[-1][: position + 1]
                    if self.in_tail(group) and chunk.floor and position < chunk.floor + self.limits.tail.unsettled:
                        # It is not computed, or is computed from a window cut short, so is of use to no other start.
                        self.slots[slot] += ("skipped" if position < chunk.floor else chunk.floor,)
            if chunk.floor and chunk.kept:
                assert chunk.floor + self.limits.tail.lead <= len(histories[-1]) - chunk.kept
        if self.limits.num_states:
            self.move_states(plan.chunks, histories)
        # Whoever shares a block that is being written must find there just what it would have written itself.
        for sequence in self.scheduler.running:
            ran = next((c for c in plan.chunks if c.tables is sequence.tables), None)
            self.check_readable(sequence, ran.start if ran else sequence.computed)
        rows = [h[: len(h) - back] for c, h in zip(plan.chunks, histories, strict=True) for back in range(c.kept)[::-1]]
        for sequence, (row, targets, _) in zip(step.scored, plan.scorings, strict=True):
            for offset, target in enumerate(targets):
                self.scored[sequence] += 1
                assert [*rows[row + offset], target] == sequence.tokens[: self.scored[sequence] + 1]
        tokens = [next_token(rows[row], s.index) for row, s in zip(plan.draw_rows, step.drawn, strict=True)]
        self.previous = tokens or self.previous
        for draw, row, token in zip(plan.draws, plan.draw_rows, tokens, strict=True):
            if draw.params.penalised:
                self.count(draw, rows[row], token)
        return tokens

    def move_states(self, chunks, histories):
        """All of a step's sequences run at once, so none may write a slot that another reads or writes."""
        users = Counter(slot for chunk in chunks for slot in set(chunk.states))
        for chunk, history in zip(chunks, histories, strict=True):
            (source, target), adapter = chunk.states, self.adapters[chunk.adapter]
            assert users[target] == 1
            assert 0 <= target < self.limits.num_states
            assert self.states[source] == (adapter, history[: chunk.start]) if chunk.start else source == -1
            self.states[target] = adapter, history

    def count(self, draw, history, token):
        assert -bool(draw.history) <= draw.penalty_slot < self.limits.max_num_seqs
        assert (tuple(draw.history[0]) if draw.history else self.counted[draw.penalty_slot]) == history
        self.counted[draw.penalty_slot] = (*history, token)

    def in_tail(self, group):
        return self.limits.tail and group in self.limits.tail.groups

    def check_readable(self, sequence, first_query):
        for group, (table, window) in enumerate(zip(sequence.tables, self.limits.windows, strict=True)):
            first = max(0, first_query - window + 1) if window else 0
            first = max(first, sequence.floor) if self.in_tail(group) else first
            for position in range(first, min(sequence.computed, len(sequence.tokens))):
                held = self.slots[table[position // BLOCK_SIZE], position % BLOCK_SIZE]
                assert held[:2] == (group, tuple(sequence.tokens[: position + 1]))
                assert held[2:] in [(), (sequence.floor,)]

    def check_references(self):
        held = Counter(
            block
            for sequence in self.scheduler.running
            for table, released in zip(sequence.tables, sequence.released, strict=True)
            for block in table[released:]
        )
        assert held == self.scheduler.blocks.pool.references
        assert all(len(s.tables[0]) == -(-s.computed // BLOCK_SIZE) for s in self.scheduler.running)
        assert all(0 <= block < self.limits.num_blocks for block in held)
        if states := self.scheduler.blocks.states:
            assert Counter(sequence.state for sequence in self.scheduler.running) == states.pool.references


def limits(blocks, windows=(0,), *, seqs=8, tokens=64, in_flight=1, slots=1, tail=None, states=0):
    room = AdapterRoom(slots, 1, "float32", {})
    return Limits(3, 4096, seqs, tokens, blocks, windows, in_flight, adapters=room, tail=tail, num_states=states)


def drafting(plain, costs, draft_blocks=0, draft_costs=Costs()):  # noqa: B008
    """With blocks for one, a draft model is the source, and otherwise repeats are."""
    draft = plain._replace(vocab_size=100, num_blocks=draft_blocks, windows=(18, 0), costs=draft_costs)
    rows = min(24, plain.max_num_batched_tokens)
    return plain._replace(vocab_size=100, drafted_rows=rows, costs=costs, draft=draft if draft_blocks else None)
