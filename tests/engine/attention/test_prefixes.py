import random
from array import array
from collections import defaultdict

import pytest
import torch
from attention_cases import plan_tensor
from oracle import GREEDY, prompt, rounding_error, worst_error

from engine import SamplingParams
from engine.attention import prefixes
from engine.attention.prefixes import PrefixPlanner
from engine.config import BLOCK_SIZE
from engine.runner.graphs import Graphs
from engine.runner.inputs import make_batch
from engine.scheduling.plan import Chunk


def forest(draw):
    """Two groups' tables, in which sequences take some of an earlier one's blocks, and each sequence's position."""
    blocks, tables, positions = iter(range(10**6)), [], []
    for _ in range(draw.randint(2, 60)):
        positions.append(draw.randrange(2000))
        parent, length = draw.choice(tables or [[[], []]]), positions[-1] // BLOCK_SIZE + 1
        taken = [table[: draw.choice([length, draw.randint(0, length)])] for table in parent]
        tables.append([array("i", [*each, *(next(blocks) for _ in range(length - len(each)))]) for each in taken])
    return tables, positions


@pytest.mark.parametrize("seed", range(40))
def test_a_plan_gives_each_sequence_every_key_once_and_in_order(seed):
    draw = random.Random(seed)
    tables, positions = forest(draw)
    tables, positions = tables * 2, positions * 2  # So that something is shared.
    planner = PrefixPlanner((0, 1), 1, draw.choice([1, 4, 32]), draw.choice([1, 16, 132]))
    plan = planner.plan(tables, positions)
    lines, found = plan.lines, defaultdict(list)
    assert max(map(len, lines)) <= plan.size(len(tables))
    for first, count, start, end in zip(*lines[:4], strict=True):
        assert 0 < count <= planner.band
        assert start % BLOCK_SIZE == end % BLOCK_SIZE == 0
        keys, leader = slice(start // BLOCK_SIZE, end // BLOCK_SIZE), tables[lines.sequences[first]]
        for member in range(first, first + count):
            sequence = lines.sequences[member]
            assert [table[keys] for table in tables[sequence]] == [table[keys] for table in leader]
            found[sequence].append((lines.records[member], start, end))
    for sequence, position in enumerate(positions):
        pieces = sorted(found[sequence])
        assert [record for record, _, _ in pieces] == list(range(*lines.first_records[sequence : sequence + 2]))
        assert [start for _, start, _ in pieces] + [lines.own_starts[sequence]] == [0] + [end for *_, end in pieces]
        assert lines.own_starts[sequence] <= position


def behind(prefix, count, first):
    return [[array("i", [*prefix, first + each])] for each in range(count)]


def test_nested_and_separate_prefixes_are_all_found():
    system, document, other = range(100), range(100, 150), range(200, 230)
    tables = behind([*system, *document], 2, 1000) + behind(system, 1, 2000) + behind(other, 2, 3000)
    tables += behind(range(300, 400), 1, 4000)
    plan = PrefixPlanner((0,), 1, 32, 16).plan(tables, [len(table) * BLOCK_SIZE - 1 for (table,) in tables])
    assert plan.lines.own_starts == [blocks * BLOCK_SIZE for blocks in (150, 150, 100, 30, 30, 0)]


def test_there_is_no_plan_unless_it_saves_enough():
    tables, positions = behind(range(100), 3, 1000), [1610] * 3
    assert PrefixPlanner((0,), 3200, 32, 16).plan(tables, positions)
    assert PrefixPlanner((0,), 3201, 32, 16).plan(tables, positions) is None


def test_a_plan_reaches_the_batch_padded_with_zeros():
    tables = behind(range(100), 3, 1000)
    plan = PrefixPlanner((0,), 1, 32, 16).plan(tables, [1610] * 3)
    batch = make_batch([Chunk([5], 1610, each, 1) for each in tables], None, torch.device("cpu"), rows=8, prefixes=plan)
    assert torch.equal(batch.prefixes, plan_tensor(plan, 8))


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)], indirect=True)
@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_requests_that_share_prefixes_get_the_same_results_in_graphs_of_their_own(
    checkpoint, edited, load, monkeypatch, family
):
    monkeypatch.setattr(prefixes, "WORTH_BYTES", 1)
    llm = load(edited(family, max_position_embeddings=1024), dtype="bfloat16", max_num_seqs=16, num_kv_blocks=2048)
    keys, run = [], Graphs.run
    monkeypatch.setattr(Graphs, "run", lambda self, key, *rest: keys.append(key) or run(self, key, *rest))
    first, second, own = (prompt(length)["prompt_token_ids"] for length in (300, 170, 150))
    prompts = [first + own, first + own[::-1], first, second + own[:9], second, own]
    params = [SamplingParams(**GREEDY | {"temperature": 1}, n=1 + i % 2 * 2, max_tokens=40 - i) for i in range(6)]
    results = llm.generate([{"prompt_token_ids": each} for each in prompts], params)
    model = checkpoint(family)[1]
    assert worst_error(model, results) < 2 * rounding_error(model, results, torch.bfloat16)
    assert any(key.shared for key in keys)

    keys.clear()
    llm.generate([prompt(200, seed) for seed in range(3)], params[0])
    assert keys
    assert not any(key.shared for key in keys)
